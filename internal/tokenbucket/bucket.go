// Package tokenbucket decides when a retry budget allows a retry. It has five rules.
//
//  1. Tokens. An attempt costs one token, and a success earns 1 + Ratio. A retry
//     needs a token, and a first attempt never waits.
//  2. Latency. A slow success or a timeout indicates a queue at the server, and
//     empties the bucket, unless a later attempt has already succeeded quickly.
//  3. Queue. A retry with no token waits in a [RetryQueue], which releases its backlog
//     at a bounded multiple of the rate at which it arrived, and over as long as the
//     outage lasted if the waiters' time limits allow.
//  4. Probe. When nothing has been sent for an interval, one retry needs no token. The
//     interval grows with the time for which the service has been failing. A call that
//     is alone probes early rather than give up.
//  5. Long calls. When attempts have run for some time with no failure, retries need
//     no tokens. Calls such as uploads would otherwise earn theirs too late.
//
// Times are readings of [clock.Now]. The owner's mutex guards every type.
//
// After any change, run the commands in benchmarks/README.md.
package tokenbucket

import (
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/outcome"
)

const (
	// The balance can be negative. Otherwise every success would allow a retry, however
	// many failures preceded it.
	minBalance = -3
	// After this long with no attempt, the bucket is full and the service presumed healthy.
	idleTimeout = time.Minute

	// See getProbeInterval.
	probeFactor                = 3
	minProbeInterval           = 50 * time.Millisecond
	maxSingleCallProbeInterval = 5 * time.Second
	maxProbeInterval           = 10 * time.Second
	// After overloadTimeoutCount timeouts, the interval is maxProbeInterval.
	overloadTimeoutCount = 2

	// maxDrainDuration bounds the time over which the backlog of an outage is spread.
	maxDrainDuration = 20 * time.Second

	// maxBatchStartTime is how long the calls of one batch can take to start. They are not new calls.
	maxBatchStartTime = 250 * time.Millisecond

	// bypassInterval is the failure-free interval after which retries need no tokens.
	bypassInterval = 1500 * time.Millisecond

	// The server may still have a queue for this long after a sign of one, or after a retry.
	overloadCooldown = 30 * time.Second
	retryCooldown    = 8 * time.Second
)

// Settings are the fields of a retry.Budget, with its defaults applied.
type Settings struct{ Ratio, PerSecond, Burst float64 }

// A Bucket is the state of one budget.
type Bucket struct {
	settings Settings
	deficit  float64 // the tokens missing from a full bucket, which holds Burst + 1
	baseline baseline

	lastSend, previousSend                 time.Duration // the starts of the latest two attempts
	lastFirstAttempt, previousFirstAttempt time.Duration
	lastRetry                              time.Duration
	lastSuccessStart                       time.Duration // the latest start of a success that was not slow
	lastFailureStart                       time.Duration // the latest start of a failure
	lastTimeout                            time.Duration // of those that emptied the bucket

	health health
	// drainEnd is the time until which the backlog of an outage may be spread.
	drainEnd time.Duration

	// failureFreeSince is the start of an interval with an attempt and with no failure or
	// slow success. It is clock.Forever if no attempt has started since the last of those.
	failureFreeSince time.Duration
	// overloadedUntil is the end of the cooldown after a sign of a queue at the server.
	overloadedUntil time.Duration
}

// health is what has happened since the last success that was not slow.
type health struct {
	isFailing    bool
	failingSince time.Duration
	timeoutCount int
	slowLatency  time.Duration // of the latest slow success
}

// New returns a full bucket that is first used at now.
func New(settings Settings, now time.Duration) Bucket {
	distantPast := now - 365*24*time.Hour
	return Bucket{
		settings: settings, lastSend: distantPast, lastFirstAttempt: distantPast, lastRetry: distantPast,
		lastSuccessStart: distantPast, lastFailureStart: distantPast, lastTimeout: distantPast,
		failureFreeSince: clock.Forever, overloadedUntil: distantPast, drainEnd: distantPast,
	}
}

// Configure changes the settings, and keeps the number of tokens spent.
func (b *Bucket) Configure(settings Settings) {
	b.settings = settings
	b.addTokens(0) // clamps the balance to its new range
}

// BeginAttempt charges for an attempt that needs no token.
func (b *Bucket) BeginAttempt(now time.Duration) {
	if now-b.lastSend > idleTimeout {
		b.deficit, b.health = 0, health{}
	}
	b.previousFirstAttempt, b.lastFirstAttempt = b.lastFirstAttempt, now
	b.recordSend(now)
}

// BeginRetry charges for a retry that [Bucket.GetRetryDelay] allows.
func (b *Bucket) BeginRetry(now time.Duration) {
	b.lastRetry = now
	b.recordSend(now)
}

func (b *Bucket) recordSend(now time.Duration) {
	b.addTokens(-1)
	b.previousSend, b.lastSend = b.lastSend, now
	b.failureFreeSince = min(b.failureFreeSince, now)
	if now-b.failureFreeSince < bypassInterval { // this attempt may be the end of an outage
		b.drainEnd = max(b.drainEnd, now+min(b.GetFailureDuration(now), maxDrainDuration))
	}
}

// GetRetryDelay returns the time until a retry is allowed, if no attempt begins or
// ends first. It returns 0 if a retry is allowed now.
func (b *Bucket) GetRetryDelay(now time.Duration) time.Duration {
	if b.hasToken() {
		return 0
	}
	allowedAt := min(b.lastSend+b.getProbeInterval(), b.getBypassTime())
	if b.settings.PerSecond*(allowedAt-b.lastRetry).Seconds() > 1 {
		allowedAt = b.lastRetry + time.Duration(float64(time.Second)/b.settings.PerSecond)
	}
	return max(allowedAt-now, 0)
}

// IsExhausted reports whether there is no token and the service is failing. Many
// attempts in flight at a healthy service also leave no token.
func (b *Bucket) IsExhausted() bool { return b.health.isFailing && !b.hasToken() }

// GetFailureDuration returns the time since the service began to fail, or 0 if it is healthy.
func (b *Bucket) GetFailureDuration(now time.Duration) time.Duration {
	if !b.health.isFailing {
		return 0
	}
	return now - b.health.failingSince
}

func (b *Bucket) hasToken() bool { return b.deficit <= b.settings.Burst }

// getProbeInterval returns how long after the latest attempt a retry needs no token.
// A busy client never waits that long, so its first attempts are its only probes.
//
// Probes may overlap unless the server may have a queue. Workers that all wait for a
// token make no first attempts, so only their probes can refill the bucket.
//
// Until a new call starts, the interval is the duration of the failure, so a single
// call keeps a schedule that doubles. After that it grows probeFactor times as fast.
func (b *Bucket) getProbeInterval() time.Duration {
	if b.health.timeoutCount >= overloadTimeoutCount {
		return maxProbeInterval
	}
	// After a slow success one probe stays in flight, so that a fast call can overtake it.
	interval := max(b.baseline.latency/2, b.health.slowLatency, minProbeInterval)
	if b.lastSend < b.overloadedUntil {
		interval = max(interval, probeFactor*b.baseline.latency)
	}
	if b.health.isFailing {
		failureDuration := b.lastSend - b.health.failingSince
		if b.lastFirstAttempt > b.health.failingSince+maxBatchStartTime {
			return min(max(interval, probeFactor*failureDuration), maxProbeInterval)
		}
		interval = max(interval, failureDuration)
	}
	return min(interval, maxSingleCallProbeInterval)
}

// allowsEarlyProbe reports whether a retry may be sent before the probe interval has
// passed. It may not if a new call has started since the latest retry.
func (b *Bucket) allowsEarlyProbe(now time.Duration) bool {
	return b.lastSend == b.lastRetry && now-b.lastSend >= minProbeInterval
}

// getBypassTime returns the time from which retries need no tokens, if nothing fails.
func (b *Bucket) getBypassTime() time.Duration {
	if b.failureFreeSince == clock.Forever {
		return clock.Forever
	}
	return max(b.failureFreeSince+bypassInterval, b.overloadedUntil)
}

// EndAttempt records the outcome of an attempt that ran from start until now. isRetry
// says whether BeginRetry charged for it.
func (b *Bucket) EndAttempt(class outcome.Class, isRetry bool, start, now time.Duration) {
	switch class {
	case outcome.Excluded, outcome.Canceled:
		b.refundAttempt(start)
	case outcome.Success, outcome.ErrorResponse:
		b.recordResponse(start, now)
	case outcome.Progress:
		b.recordSuccess(start)
	case outcome.Throttled, outcome.Failure:
		b.recordFailure(start, now)
	case outcome.Timeout:
		b.recordTimeout(isRetry, start, now)
	}
}

// ChargeFailure records a failure that followed the end of its attempt.
func (b *Bucket) ChargeFailure(now time.Duration) {
	b.addTokens(-1)
	b.recordFailure(now, now)
}

// refundAttempt undoes an attempt that says nothing about the service, so that a
// stream of them, such as a breaker's rejections, does not postpone the probe.
func (b *Bucket) refundAttempt(start time.Duration) {
	b.addTokens(1)
	if start >= b.lastSend {
		if b.lastSend == b.lastFirstAttempt {
			b.lastFirstAttempt = b.previousFirstAttempt
		}
		b.lastSend = b.previousSend
	}
}

func (b *Bucket) recordResponse(start, now time.Duration) {
	latency := now - start
	isSlow := b.baseline.isSlow(latency)
	timeConstant := longTimeConstant
	if now-b.lastRetry > retryCooldown && now-b.lastTimeout > overloadCooldown {
		timeConstant = shortTimeConstant
	}
	b.baseline.addSample(latency, now, timeConstant)

	switch {
	case !isSlow:
		b.recordSuccess(start)
	case b.wasOvertaken(start):
		// The latency is the call's own, so the baseline is too low for calls like it.
		b.baseline.moveToward(latency, 0.5)
		b.recordSuccess(start)
	default:
		b.addTokens(1)
		b.removeAllTokens()
		b.health.slowLatency, b.failureFreeSince = latency, clock.Forever
		if b.health.isFailing {
			b.overloadedUntil = now + overloadCooldown
		}
	}
}

// wasOvertaken reports whether an attempt that began after start has succeeded quickly.
// That cannot happen to an attempt in a server's FIFO queue.
func (b *Bucket) wasOvertaken(start time.Duration) bool { return b.lastSuccessStart > start }

func (b *Bucket) recordSuccess(start time.Duration) {
	b.addTokens(1 + b.settings.Ratio)
	b.lastSuccessStart, b.health = max(b.lastSuccessStart, start), health{}
}

func (b *Bucket) recordTimeout(isRetry bool, start, now time.Duration) {
	// Even a healthy service exceeds a timeout that is shorter than the baseline. A retry
	// still counts as a failure, or nothing would limit the retries of such calls.
	isTooShort := now-start < b.baseline.latency
	if isTooShort && !isRetry {
		b.refundAttempt(start)
		return
	}
	if !isTooShort && !b.wasOvertaken(start) {
		b.removeAllTokens()
		b.health.timeoutCount++
		b.lastTimeout, b.overloadedUntil = now, now+overloadCooldown
	}
	b.recordFailure(start, now)
}

func (b *Bucket) recordFailure(start, now time.Duration) {
	switch {
	case !b.health.isFailing:
		b.health.isFailing, b.health.failingSince = true, now
	case b.failureFreeSince <= now-bypassInterval:
		// The service fails slowly, so a failure-free interval proves nothing.
		b.overloadedUntil = now + overloadCooldown
	}
	b.lastFailureStart = max(b.lastFailureStart, start)
	b.failureFreeSince = clock.Forever
	if b.lastSend > b.lastFailureStart { // a later attempt has not failed
		b.failureFreeSince = now
	}
}

// addTokens keeps the balance from minBalance to Burst + 1: one token for a first
// attempt, and Burst for its retries.
func (b *Bucket) addTokens(count float64) {
	b.deficit = min(max(b.deficit-count, 0), b.settings.Burst+1-minBalance)
}

func (b *Bucket) removeAllTokens() { b.deficit = max(b.deficit, b.settings.Burst+1) }

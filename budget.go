package retry

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/tokenbucket"
)

// A Budget keeps retries from multiplying the load on a failing service. Share one
// among all the policies that call the service. The HTTP and gRPC clients have one
// for each service by default.
//
// It is a token bucket. An attempt costs one token, and a success earns that token
// back plus Ratio. A timeout or an unusually slow success indicates a queue at the
// server, and empties the bucket. So retries continue while about half of all attempts
// succeed, and stop before they cause an overload.
//
// A first attempt never waits. A retry with no token waits in a queue, for as long as
// its run could have continued to retry, or for [Policy.MaxQueueWait]. The run then
// ends with [ErrBudget]. The queue is released gradually when the service recovers.
//
// A retry needs no token if nothing else has been sent recently, so a single call
// continues to retry. Retries also need no tokens once attempts have stopped failing,
// so long calls that fail together are all retried.
//
// At most 10,000 calls wait to retry, in a delay or in the queue. Beyond that, a run
// ends at its next failure, unless it has no limits.
//
// The zero value is ready for use, and safe for concurrent use. After its first
// use, change it only with [Budget.Reconfigure].
type Budget struct {
	// Ratio is the number of retries that each success earns. The default is 1.25.
	Ratio float64
	// PerSecond is the rate of retries that are allowed with no tokens. The default is 0.
	PerSecond float64
	// Burst is the number of retries that a full bucket allows. The default is 3.
	Burst int

	waitingCount atomic.Int32 // the calls between reserveRetry and releaseRetry

	mu            sync.Mutex
	isInitialized bool
	bucket        tokenbucket.Bucket
	queue         tokenbucket.RetryQueue
}

// maxWaiting bounds the goroutines and the memory that one failing service can hold.
const maxWaiting = 10_000

var errBudgetQueueFull = newReasonError(ErrBudget, "the retry budget's queue is full: %d calls are waiting to retry", maxWaiting)

func newNoTokenError(waited time.Duration) error {
	return newReasonError(ErrBudget, "the retry budget had no token after a wait of %v", roundDuration(waited))
}

// Reconfigure gives b the Ratio, PerSecond and Burst of settings. It is safe while b
// is in use. It keeps the tokens spent and the waiting retries.
func (b *Budget) Reconfigure(settings *Budget) {
	resolved := settings.resolveSettings()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.Ratio, b.PerSecond, b.Burst = settings.Ratio, settings.PerSecond, settings.Burst
	b.bucket.Configure(resolved)
	b.queue.Wake()
}

// Wait is for a retry that is made outside [Do], after a failure that no attempt reported,
// such as a truncated stream. It counts that failure, and blocks until b allows a retry. If
// ctx ends first or the queue is full, its error matches [ErrBudget]. If a token is
// available, Wait takes it even after ctx has ended.
func (b *Budget) Wait(ctx context.Context) error {
	start := clock.Now()
	b.chargeFailure(start)
	if !b.reserveRetry() {
		return errBudgetQueueFull
	}
	defer b.releaseRetry()
	if !b.acquireToken(ctx, true, getTimeUntilDeadline(ctx)) {
		return newNoTokenError(clock.Now() - start)
	}
	return nil
}

// resolveSettings returns the fields with their defaults. It panics if one is invalid.
func (b *Budget) resolveSettings() tokenbucket.Settings {
	checkField("Budget.Ratio", b.Ratio)
	checkField("Budget.PerSecond", b.PerSecond)
	checkField("Budget.Burst", b.Burst)
	return tokenbucket.Settings{Ratio: cmp.Or(b.Ratio, 1.25), PerSecond: b.PerSecond, Burst: float64(cmp.Or(b.Burst, 3))}
}

// initialize creates the bucket on first use. The caller holds b.mu.
func (b *Budget) initialize(now time.Duration) {
	if !b.isInitialized {
		b.bucket, b.isInitialized = tokenbucket.New(b.resolveSettings(), now), true
	}
}

func (b *Budget) chargeFailure(now time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.initialize(now)
	b.bucket.ChargeFailure(now)
}

// beginAttempt charges for an attempt, unless acquireToken has. It reports whether
// the budget is delaying retries.
func (b *Budget) beginAttempt(now time.Duration, hasToken bool) (isHoldingRetries bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.initialize(now)
	if !hasToken {
		b.bucket.BeginAttempt(now)
		b.queue.Wake()
	}
	return b.queue.Len() > 0 || b.bucket.IsExhausted()
}

// endAttempt records the outcome of an attempt that ran from start until now. step
// is its retry number in the schedule.
func (b *Budget) endAttempt(class outcome.Class, hadToken bool, step int, start, now time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.bucket.EndAttempt(class, hadToken, start, now)
	if hadToken && step > 1 && class.IsResponse() {
		b.queue.RecordLaterSuccess()
	}
	b.queue.Wake()
}

// getFailureDuration returns the time for which every attempt has failed.
func (b *Budget) getFailureDuration() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.bucket.GetFailureDuration(clock.Now())
}

// reserveRetry counts a call that is waiting to retry, unless maxWaiting already are.
// If it returns true, the caller must call releaseRetry when the wait ends.
func (b *Budget) reserveRetry() bool {
	if b.waitingCount.Add(1) > maxWaiting {
		b.releaseRetry()
		return false
	}
	return true
}

func (b *Budget) releaseRetry() { b.waitingCount.Add(-1) }

// acquireToken waits for a retry's token, for at most maxWait or until ctx ends.
func (b *Budget) acquireToken(ctx context.Context, isFirstRetry bool, maxWait time.Duration) (isGranted bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.queue.Acquire(ctx, &b.mu, &b.bucket, isFirstRetry, maxWait)
}

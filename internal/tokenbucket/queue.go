package tokenbucket

import (
	"context"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/waitqueue"
)

const (
	// releaseSpeedup is how many times as fast a queue is released as it was filled.
	releaseSpeedup = 2
	// maxArrivalInterval bounds the delay that one long pause in arrivals can add.
	maxArrivalInterval = 2 * time.Second
	// drainMargin ends a drain before its waiters' limit, which a late timer would overrun.
	drainMargin = 250 * time.Millisecond
	// maxTimerDelay is how much lateness the drain of a backlog makes up for. Its
	// intervals can be shorter than the resolution of a timer.
	maxTimerDelay = 20 * time.Millisecond
	// timerResolution is how much lateness the replay of arrivals makes up for. Otherwise
	// each interval, however short, would take a whole tick of the timer.
	timerResolution = 2 * time.Millisecond

	// The changes to RetryQueue.laterCredit. Later retries that all fail get one token in
	// five. If half of them succeed, they pay for themselves and keep their precedence.
	firstRetryCredit   = 1
	laterRetryCredit   = -4
	laterSuccessCredit = 8
	maxLaterCredit     = 32
)

// A RetryQueue holds the retries that are waiting for a [Bucket]. First retries and
// later retries are in separate FIFO queues, which share the tokens by deficit round
// robin. The share of later retries grows with their successes. So calls that always
// fail do not delay a call that needs one retry, and where failures are random the
// oldest calls finish first.
//
// Every operation takes constant time. The zero value is empty.
type RetryQueue struct {
	firstRetries, laterRetries pacedQueue
	// laterCredit is positive if laterRetries has precedence for the next token.
	laterCredit int
}

// A pacedQueue replays the intervals between its arrivals, divided by releaseSpeedup.
// That bounds the load of a backlog without an estimate of the call rate. A waiter's
// value is the minimum interval between the previous release and its own.
//
// Calls that arrived together have no intervals to replay, so after an outage the
// backlog is also spread over time. See recordRelease.
type pacedQueue struct {
	waitqueue.Queue[time.Duration]
	lastArrival, lastRelease time.Duration
	lastMaxWait              time.Duration // of the waiter that arrived last
	nextDrainRelease         time.Duration // the earliest time of the next release
}

func (q *pacedQueue) enqueue(now, maxWait time.Duration) *waitqueue.Waiter[time.Duration] {
	var interval time.Duration
	if q.Len() == 0 {
		q.lastRelease, q.nextDrainRelease = now, now
	} else {
		interval = min(now-q.lastArrival, maxArrivalInterval) / releaseSpeedup
	}
	q.lastArrival, q.lastMaxWait = now, maxWait
	return q.Enqueue(interval)
}

// getReleaseDelay returns the time until the front waiter may be released.
func (q *pacedQueue) getReleaseDelay(now time.Duration) time.Duration {
	if q.Len() == 0 {
		return clock.Forever
	}
	return max(q.lastRelease+q.Front().Value-now, q.nextDrainRelease-now, 0)
}

// recordRelease spreads the waiters evenly until bucket.drainEnd, or over less time if
// they would expire. interval and remainingWait are those of the released waiter.
//
// The newest waiter's remaining wait has a share in the limit. Otherwise a group that
// is about to expire would be released at the rate that drains the whole queue.
func (q *pacedQueue) recordRelease(bucket *Bucket, now, interval, remainingWait time.Duration) {
	newestRemainingWait := q.lastMaxWait - (now - q.lastArrival)
	// A waiter's limit may be a deadline, which must leave time for the attempt.
	margin := drainMargin + bucket.baseline.latency
	duration := min(bucket.drainEnd-now, remainingWait/4*3+newestRemainingWait/4-margin)
	q.lastRelease += interval
	if lateness := now - q.lastRelease; lateness < 0 || lateness > timerResolution {
		q.lastRelease = now
	}
	q.nextDrainRelease = max(q.nextDrainRelease, now-maxTimerDelay) + max(duration, 0)/time.Duration(q.Len())
}

// Len returns the number of waiting retries.
func (q *RetryQueue) Len() int { return q.firstRetries.Len() + q.laterRetries.Len() }

// Wake makes the front waiters check the bucket again. Call it when the bucket changes.
func (q *RetryQueue) Wake() {
	q.firstRetries.WakeFront()
	q.laterRetries.WakeFront()
}

// RecordLaterSuccess records the success of a retry that was not its call's first.
// Call Wake afterwards.
func (q *RetryQueue) RecordLaterSuccess() { q.addCredit(laterSuccessCredit) }

// addCredit bounds laterCredit, so that an idle queue does not accumulate precedence.
func (q *RetryQueue) addCredit(credit int) {
	q.laterCredit = min(max(q.laterCredit+credit, laterRetryCredit), maxLaterCredit)
}

// mustYield reports whether the next token is for the front of the other queue. A token
// is kept for a first retry even before its release time. Otherwise the backlog of later
// retries would take each token, and the first retry would then wait for another.
func (q *RetryQueue) mustYield(isFirstRetry bool, now time.Duration) bool {
	if isFirstRetry {
		return q.laterCredit > 0 && q.laterRetries.getReleaseDelay(now) == 0
	}
	return q.laterCredit <= 0 && q.firstRetries.Len() > 0
}

// allowsReleaseAtExpiry reports whether a waiter whose maxWait has passed is released
// out of order: as an early probe, or because the backlog is being spread, which must
// not fail a retry that bucket allows.
func (q *RetryQueue) allowsReleaseAtExpiry(bucket *Bucket, now time.Duration) bool {
	return q.Len() == 1 && bucket.allowsEarlyProbe(now) || now < bucket.drainEnd && bucket.GetRetryDelay(now) == 0
}

// Acquire blocks until bucket allows a retry, and charges for it. It returns false if
// maxWait passes or ctx ends first. The caller holds mu, which guards q and bucket.
// Acquire unlocks mu while it blocks.
func (q *RetryQueue) Acquire(ctx context.Context, mu *sync.Mutex, bucket *Bucket, isFirstRetry bool, maxWait time.Duration) bool {
	start := clock.Now()
	if q.Len() == 0 && bucket.GetRetryDelay(start) == 0 {
		bucket.BeginRetry(start)
		return true
	}

	own, other, credit := &q.firstRetries, &q.laterRetries, firstRetryCredit
	if !isFirstRetry {
		own, other, credit = other, own, laterRetryCredit
	}
	waiter := own.enqueue(start, maxWait)
	defer other.WakeFront()
	defer own.Remove(waiter)
	for now := start; ctx.Err() == nil; now = clock.Now() {
		delay := clock.Forever
		if own.Front() == waiter {
			delay = max(bucket.GetRetryDelay(now), own.getReleaseDelay(now))
		}
		if delay == 0 && q.mustYield(isFirstRetry, now) {
			delay = clock.Forever // the other queue's front is next, and wakes this waiter
		}
		isExpired := now-start >= maxWait
		if delay == 0 || isExpired && q.allowsReleaseAtExpiry(bucket, now) {
			bucket.BeginRetry(now)
			own.recordRelease(bucket, now, waiter.Value, maxWait-(now-start))
			q.addCredit(credit)
			return true
		}
		if isExpired {
			break
		}
		waiter.Wait(ctx, min(delay, maxWait-(now-start)), mu)
	}
	return false
}

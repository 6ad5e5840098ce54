package retry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retry/retry/internal/clock"
)

// This file has the waits before an attempt, and the limits on them. A method that
// returns a reason returns nil if the run continues.

var errRetryLimit = &reasonError{"retry limit reached", ErrExhausted}

// waitForRetry blocks until the next attempt may start. It waits for the delay, for
// a token from the budget, and for admission, in that order.
func (r *run) waitForRetry(ctx context.Context) (reason error) {
	if r.delay, reason = r.computeDelay(ctx); reason != nil {
		return reason
	}
	if reason = r.waitForDelayAndToken(ctx); reason != nil {
		return reason
	}
	// A slow hook or a late timer can overrun the limit.
	if r.MaxElapsed != 0 && r.getRemainingTime(r.MaxElapsed) < 0 && ctx.Err() == nil {
		return r.newMaxElapsedError()
	}
	return r.waitForAdmission(ctx)
}

// computeDelay decides whether there is another attempt, and after what delay.
func (r *run) computeDelay(ctx context.Context) (delay time.Duration, reason error) {
	switch {
	case r.admissionErr != nil:
		return 0, r.admissionErr
	case r.report.IsFinal:
		return 0, errFinal
	case ctx.Err() != nil:
		return 0, getContextError(ctx)
	case r.marks.isRejected && !r.WaitWhenOpen && !r.isUnlimited() && !r.isPollingWithoutCount():
		return 0, ErrOpen
	case r.marks.hasProgress:
		r.step, r.limitStart, r.isLastPollScheduled = 0, clock.Now(), false
	}

	r.step++
	delay, ok := r.Schedule.sampleDelay(r.step)
	if !ok {
		return 0, errRetryLimit
	}
	if r.marks.hasProgress && delay == 0 && r.isTimed { // an untimed run has no positive delay to wait for
		delay = max(r.Schedule.getFirstPositiveDelay()-(clock.Now()-r.attemptStart), 0)
	}

	minDelay := r.marks.getMinDelay()
	if maxRetryAfter := r.getMaxRetryAfter(); minDelay > max(maxRetryAfter, 0) {
		if r.isUnlimited() {
			return max(delay, maxRetryAfter), nil
		}
		// The default MaxRetryAfter doesn't limit a Poll's wait for a breaker.
		isPollCooldown := r.isPollingWithoutCount() && r.MaxRetryAfter == 0 && r.marks.retryAfter <= maxRetryAfter
		if !isPollCooldown {
			return 0, newReasonError(ErrExhausted, "asked to wait %v, more than MaxRetryAfter of %v", minDelay, maxRetryAfter)
		}
	}
	return r.clampToLimits(ctx, delay, minDelay)
}

// isUnlimited reports whether the run has no limits, and so never gives up.
func (r *run) isUnlimited() bool {
	return r.Schedule.retries == unlimited && r.MaxElapsed == 0 && r.SoftMaxElapsed == 0 && !r.hasDeadline
}

func (r *run) isPollingWithoutCount() bool { return r.isPolling && r.Schedule.retries == unlimited }

// clampToLimits applies the time limits to the schedule's delay. minDelay is a
// Retry-After delay or a breaker's cooldown, and may be 0.
func (r *run) clampToLimits(ctx context.Context, delay, minDelay time.Duration) (_ time.Duration, reason error) {
	if r.SoftMaxElapsed != 0 {
		remaining := r.getRemainingTime(r.SoftMaxElapsed)
		if remaining > 0 {
			delay = min(delay, remaining)
		} else if r.step > 1 {
			return 0, newReasonError(ErrExhausted, "the time limit of %v has passed; MaxElapsed sets another", r.SoftMaxElapsed)
		}
	}
	delay = max(delay, minDelay)

	untilDeadline := getTimeUntilDeadline(ctx)
	maxDelay := untilDeadline
	if r.MaxElapsed != 0 {
		maxDelay = min(maxDelay, r.getRemainingTime(r.MaxElapsed))
	}
	if r.isPolling && !r.isLastPollScheduled {
		if lastDelay, ok := r.scheduleLastPoll(delay, maxDelay); ok && lastDelay >= minDelay {
			return lastDelay, nil
		}
	}
	switch jittered := max(delay, addJitter(minDelay)); {
	case jittered <= maxDelay:
		return jittered, nil
	case delay <= maxDelay:
		return delay, nil
	case maxDelay < untilDeadline:
		return 0, r.newMaxElapsedError()
	default:
		return 0, newReasonError(context.DeadlineExceeded, "the next delay of %v would pass the context's deadline", roundDuration(delay))
	}
}

// scheduleLastPoll returns the delay before Poll's last attempt, if the next is the
// last. That attempt gets twice the time that the previous one took.
func (r *run) scheduleLastPoll(delay, maxDelay time.Duration) (lastDelay time.Duration, ok bool) {
	attemptTime := 2 * (clock.Now() - r.attemptStart)
	// Only a deadline interrupts an attempt. MaxElapsed just limits its start.
	if delay <= maxDelay && (!r.hasDeadline || delay <= maxDelay-attemptTime) {
		return 0, false
	}
	r.isLastPollScheduled = true
	lastDelay = maxDelay - max(attemptTime, min(maxDelay/10, time.Second))
	return lastDelay, lastDelay > 0
}

// getRemainingTime returns what remains of a time limit.
func (r *run) getRemainingTime(limit time.Duration) time.Duration {
	return max(limit, -1) - (clock.Now() - r.limitStart)
}

func (r *run) newMaxElapsedError() error {
	return newReasonError(ErrExhausted, "the next attempt would start after MaxElapsed of %v", r.MaxElapsed)
}

// getTimeUntilDeadline returns the longest wait that ends before the deadline of ctx.
func getTimeUntilDeadline(ctx context.Context) time.Duration {
	deadline, ok := ctx.Deadline()
	if !ok {
		return forever
	}
	return max(time.Until(deadline), 0) - 1
}

func (r *run) waitForDelayAndToken(ctx context.Context) (reason error) {
	// The throttle paces the retries of throttled attempts, and its queue has no bound.
	// A result of Poll isn't a failure. A retry after a rejection waits, but needs no token.
	isBudgeted := r.Budget != nil && (r.Throttle == nil || !r.marks.hasRetryAfter)
	needsToken := isBudgeted && r.lastErr != nil && r.rejection == nil
	if needsToken || isBudgeted && r.rejection != nil {
		if r.Budget.reserveRetry() {
			defer r.Budget.releaseRetry()
		} else if !r.isUnlimited() {
			return errBudgetQueueFull
		}
	}
	if r.report.BeforeRetry != nil {
		r.report.BeforeRetry(ctx)
	}
	if r.OnEvent != nil {
		r.emitEvent(ctx, Event{Kind: Retrying, Delay: r.delay, Err: cmp.Or(r.rejection, r.lastErr)})
	}
	if r.delay > 0 && r.sleeper.Sleep(ctx, r.delay, r.Wake) {
		r.Wake = nil // it is closed
	}
	if r.Throttle != nil && r.marks.retryAfter > 0 && r.SoftMaxElapsed != 0 {
		r.limitStart += r.delay // it was a pause of the throttle's queue, so it is time in that queue
	}
	if ctx.Err() != nil || !needsToken {
		return getContextError(ctx)
	}
	return r.waitForToken(ctx)
}

func (r *run) waitForToken(ctx context.Context) (reason error) {
	start := clock.Now()
	maxTokenWait, maxQueueWait := r.getMaxTokenWait(ctx), r.getMaxQueueWait()
	r.hasToken = r.Budget.acquireToken(ctx, r.step == 1, min(maxTokenWait, maxQueueWait))
	r.queueWait = clock.Now() - start
	// An uncontended lock takes a few nanoseconds, which is not a wait.
	if !r.hasToken || r.queueWait >= time.Millisecond {
		r.emitEvent(ctx, Event{Kind: BudgetWaited, Delay: r.queueWait})
	}
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("%w after waiting %v for the retry budget", getContextError(ctx), roundDuration(r.queueWait))
	case !r.hasToken && maxQueueWait < maxTokenWait:
		return fmt.Errorf("%w, which is MaxQueueWait", newNoTokenError(maxQueueWait))
	case !r.hasToken:
		return newNoTokenError(r.queueWait)
	default:
		return nil
	}
}

// minExemptTokenWait covers a probe and the failure-free interval after it. It is short
// because each client in a chain of nested clients adds it to the call.
const minExemptTokenWait = 2500 * time.Millisecond

// getExemptTokenWait returns the wait for a token of a retry that is exempt from
// SoftMaxElapsed. A call that fails at the start of an outage may wait as long as its
// attempt ran, so that long calls survive the restart that interrupted them.
func (r *run) getExemptTokenWait() time.Duration {
	wait := max(minExemptTokenWait, r.marks.retryAfter)
	if r.Budget.getFailureDuration() < minExemptTokenWait {
		wait = max(wait, clock.Now()-r.attemptStart)
	}
	return min(wait, r.SoftMaxElapsed)
}

// getMaxTokenWait returns how long the run could have continued to retry.
func (r *run) getMaxTokenWait(ctx context.Context) time.Duration {
	if r.MaxElapsed == 0 && r.SoftMaxElapsed == 0 && !r.hasDeadline {
		return max(r.Schedule.sumDelaysAfter(r.step), time.Second)
	}
	// The margin before a deadline is for the attempt, or for the caller to use the
	// last result.
	maxWait := getTimeUntilDeadline(ctx)
	maxWait -= min(addSaturating(max(maxWait, 0), clock.Now()-r.limitStart)/20, time.Second)
	switch {
	case r.MaxElapsed != 0:
		return min(maxWait, r.getRemainingTime(r.MaxElapsed))
	case r.SoftMaxElapsed == 0:
		return maxWait
	case r.step == 1 || r.marks.retryAfter > 0:
		// This retry is exempt from the limit, which may have passed. It still gets a wait,
		// so that calls which fail together or share a Retry-After all get a token.
		return min(maxWait, max(r.getRemainingTime(r.SoftMaxElapsed), r.getExemptTokenWait()))
	default:
		return min(maxWait, r.getRemainingTime(r.SoftMaxElapsed))
	}
}

// getMaxQueueWait returns what remains of MaxQueueWait for the next attempt.
func (r *run) getMaxQueueWait() time.Duration {
	if r.MaxQueueWait == 0 {
		return forever
	}
	return max(max(r.MaxQueueWait, 0)-r.queueWait, 0)
}

// waitForAdmission is the last step before every attempt. It waits for the throttle,
// and then for the limiter. An attempt that an open breaker rejects waits for neither.
func (r *run) waitForAdmission(ctx context.Context) (reason error) {
	if ctx.Err() != nil && r.step == 0 {
		return fmt.Errorf("%w before the call started", getContextError(ctx))
	}
	if reason = getContextError(ctx); reason != nil || r.Throttle == nil && r.Limiter == nil {
		return reason
	}
	if r.Breaker != nil {
		if r.earlyRejection = r.Breaker.checkOpen(ctx); r.earlyRejection != nil {
			return nil //nolint:nilerr // the run continues, and beginAttempt returns the rejection
		}
	}
	if r.Throttle != nil {
		reason = r.waitForThrottle(ctx)
	}
	if reason == nil && r.Limiter != nil {
		reason = r.waitForSlot(ctx)
	}
	return reason
}

func (r *run) waitForThrottle(ctx context.Context) (reason error) {
	var waited time.Duration
	r.reservation, waited, reason = r.Throttle.admit(ctx, r.getMaxQueueWait())
	if waited > 0 {
		r.queueWait += waited
		r.limitStart += waited
		r.emitEvent(ctx, Event{Kind: Throttled, Delay: waited})
	}
	return reason
}

// newAdmissionError returns the error of an attempt that left the queue of a Throttle
// or a Limiter without being admitted. queue describes that and its state. Unless ctx
// has ended, isPastDeadline says whether the deadline or MaxQueueWait was the limit.
// maxWait is what remained of MaxQueueWait when the attempt entered the queue.
func newAdmissionError(ctx context.Context, queue string, waited, maxWait time.Duration, isPastDeadline bool) error {
	waited = roundDuration(waited)
	ended := getContextError(ctx)
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return fmt.Errorf("%w after waiting %v for %s", ended, waited, queue)
	case ended != nil || isPastDeadline:
		causes := errors.Join(ErrNotAdmitted, cmp.Or(ended, context.DeadlineExceeded))
		return newReasonError(causes, "%s cannot admit the attempt before the context's deadline; it waited %v", queue, waited)
	default:
		return newReasonError(ErrNotAdmitted, "%s cannot admit the attempt within MaxQueueWait; it waited %v of the %v allowed",
			queue, waited, roundDuration(maxWait))
	}
}

// roundDuration rounds d for a message.
func roundDuration(d time.Duration) time.Duration { return d.Round(time.Millisecond) }

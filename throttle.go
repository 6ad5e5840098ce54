package retry

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/ratelimit"
	"github.com/retry/retry/internal/waitqueue"
)

// A Throttle learns a service's rate limit from its throttling errors, and limits
// all attempts to that rate. It is for workers at an API whose limit they don't know.
// Share one, through [Policy.Throttle], among all the calls under that limit.
//
// A throttling error is one with a Retry-After delay, even of 0; see [After]. Until
// the first, a Throttle delays nothing. From then on, attempts wait in a FIFO queue,
// and a Retry-After delay pauses them all. An attempt that can't be admitted before
// its deadline, or within MaxQueueWait, fails with [ErrNotAdmitted].
//
// Throttling errors lower the rate to what the service was accepting, and successes
// raise it again. When the errors stop, the Throttle stops limiting.
//
// The zero value is ready, and safe for concurrent use. It owns no goroutine.
type Throttle struct {
	mu    sync.Mutex
	rule  ratelimit.Rule
	queue waitqueue.Queue[struct{}]
}

// Rate returns the attempts a second that t allows at present. If t isn't
// limiting, it returns 0 and false.
func (t *Throttle) Rate() (perSecond float64, limiting bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	perSecond = t.updateRate()
	return perSecond, perSecond > 0
}

func (t *Throttle) isLimiting() bool {
	_, isLimiting := t.Rate()
	return isLimiting
}

// admit waits until an attempt may be sent, for at most maxWait.
func (t *Throttle) admit(ctx context.Context, maxWait time.Duration) (_ ratelimit.Reservation, waited time.Duration, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.updateRate() == 0 {
		return ratelimit.Reservation{}, 0, nil
	}
	arrival := time.Now()
	if t.queue.Len() == 0 && !t.rule.GetNextSendTime().After(arrival) {
		return t.rule.Send(arrival, arrival), 0, nil
	}

	w := t.queue.Enqueue(struct{}{})
	defer t.queue.Remove(w)
	for ; t.rule.Rate() > 0; waited = time.Since(arrival) {
		now := arrival.Add(waited)
		untilNext := max(t.rule.GetNextSendTime().Sub(now), 0)
		isFront := t.queue.Front() == w
		isPastDeadline := ctx.Err() != nil || untilNext > getTimeUntilDeadline(ctx) ||
			isFront && untilNext == 0 && t.queue.Len() > 1 && t.wouldMissDeadline(ctx, arrival, now)
		switch remaining := maxWait - waited; {
		case isFront && untilNext == 0 && !isPastDeadline:
			return t.rule.Send(arrival, now), waited, nil
		case isPastDeadline || untilNext > remaining || remaining <= 0:
			state := fmt.Sprintf("the throttle (%.3g attempts a second, next in %v)", t.rule.Rate(), roundDuration(untilNext))
			// The queue is losing calls, so it isn't kept if throttling errors have stopped.
			t.stopIfRecovered()
			return ratelimit.Reservation{}, waited, newAdmissionError(ctx, state, waited, maxWait, isPastDeadline)
		case isFront:
			w.Wait(ctx, untilNext, &t.mu)
		default:
			w.Wait(ctx, remaining, &t.mu)
		}
	}
	return ratelimit.Reservation{}, waited, getContextError(ctx)
}

// wouldMissDeadline reports whether an attempt sent now would probably pass its deadline.
// In a long queue that is true of each one that reaches the front, and sending
// them would mean that none succeeded.
func (t *Throttle) wouldMissDeadline(ctx context.Context, arrival, now time.Time) bool {
	deadline, ok := ctx.Deadline()
	if !ok {
		return false
	}
	// The latency may be unknown, or may be that of a slower kind of call.
	timeout := deadline.Sub(arrival)
	return deadline.Sub(now) < min(cmp.Or(t.rule.Latency()*3/2, timeout/10), timeout/2)
}

// endAttempt records how an admitted attempt ended.
func (t *Throttle) endAttempt(reservation ratelimit.Reservation, class outcome.Class, retryAfter time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case class.IsResponse() || class == outcome.Progress:
		t.rule.RecordAccepted(reservation, time.Now())
	case class == outcome.Throttled:
		t.rule.RecordRejected(reservation, retryAfter, time.Now())
	}
	t.queue.WakeFront()
}

// updateRate returns the rate, or 0 if t isn't limiting. It keeps limiting while
// attempts wait, or they would all be sent at once. t.mu must be held.
func (t *Throttle) updateRate() float64 {
	if t.queue.Len() == 0 {
		t.stopIfRecovered()
	}
	return t.rule.Rate()
}

// stopIfRecovered stops limiting if throttling errors have stopped. t.mu must be held.
func (t *Throttle) stopIfRecovered() {
	if t.rule.Rate() > 0 {
		t.rule.StopIfRecovered(time.Now())
		if t.rule.Rate() == 0 {
			t.queue.WakeFront()
		}
	}
}

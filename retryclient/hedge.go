package retryclient

import (
	"context"
	"sync"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
)

// IsHedgingEnabled reports whether the settings ask for hedging. A protocol whose
// Idempotency is slow to look up needs it before the first attempt only then.
func (c *Call) IsHedgingEnabled() bool { return c.hedgeShare > 0 }

// CanHedge reports whether hedging is enabled, and the request is safe to send twice.
func (c *Call) CanHedge() bool { return c.IsHedgingEnabled() && c.Idempotency != NotIdempotent }

// Hedge makes one attempt that may be sent twice. Call it from the function that Run
// calls. If CanHedge is false, it only calls send once, on the caller's goroutine.
//
// Otherwise it calls send on a new goroutine, and on a second one if the first is
// unusually slow. The first success or Conclusive outcome wins, and the other is canceled.
// If both fail, it returns the more definite failure. The context of the result that it
// returns stays valid. Every other result goes to discard, which may be nil.
//
// A call of send or discard may outlive Hedge, so neither may use memory that the
// protocol's caller can change afterwards.
func (c *Call) Hedge[T any](ctx context.Context, send func(context.Context) (T, Outcome), discard func(T)) (T, Outcome) {
	if !c.CanHedge() {
		return send(ctx)
	}
	h := &hedgeState[T]{send: send, discard: discard, start: clock.Now()}
	winner, err := retry.Hedge(c.service.getHedger(c.hedgeShare), h.sendOnce, func(*hedgeResult[T]) {})(ctx)
	sendCount, isLoserSafe := h.finishSends(winner)

	if sendCount > 1 {
		c.Emit(ctx, retry.Event{Kind: retry.Hedged, Attempt: 1, Delay: h.hedgeDelay, Elapsed: h.hedgeDelay})
		if err == nil && winner.index == 1 {
			c.Emit(ctx, retry.Event{Kind: retry.HedgeWon, Attempt: 2, Elapsed: clock.Now() - h.start})
		}
	}
	if winner == nil { // ctx ended before any result
		winner = &hedgeResult[T]{outcome: Outcome{Err: context.Cause(ctx), Failure: true}}
	}
	o := winner.outcome
	o.Resent = o.Resent || sendCount > 1 && !isLoserSafe
	return winner.value, o
}

// A hedgeState tracks the sends of one hedged attempt.
type hedgeState[T any] struct {
	send    func(context.Context) (T, Outcome)
	discard func(T)
	start   time.Duration

	mu         sync.Mutex
	sendCount  int
	hedgeDelay time.Duration
	results    []*hedgeResult[T]
	isFinished bool
}

type hedgeResult[T any] struct {
	index   int
	value   T
	outcome Outcome
}

// sendOnce is the op of retry.Hedge. Of two errors, that returns a Permanent one first,
// and then one with a Retry-After delay, so those marks rank the failures.
func (h *hedgeState[T]) sendOnce(ctx context.Context) (*hedgeResult[T], error) {
	index, ok := h.beginSend()
	if !ok {
		return nil, context.Canceled
	}
	result := &hedgeResult[T]{index: index}
	result.value, result.outcome = h.send(ctx)
	h.addResult(result)
	switch o := &result.outcome; {
	case o.Err == nil || o.Conclusive:
		return result, nil
	case o.isNotAdmitted(), o.Delivery == NoResponse && !o.isThrottled() && o.RetryBlocker == "":
		return result, o.Err
	case o.Retryable && o.RetryBlocker == "":
		return result, retry.After(o.RetryAfter, o.Err)
	default:
		return result, retry.Permanent(o.Err)
	}
}

// beginSend returns the index of a send, or false if Hedge has already returned.
func (h *hedgeState[T]) beginSend() (index int, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.isFinished {
		return 0, false
	}
	h.sendCount++
	h.hedgeDelay = clock.Now() - h.start
	return h.sendCount - 1, true
}

func (h *hedgeState[T]) addResult(result *hedgeResult[T]) {
	h.mu.Lock()
	isLate := h.isFinished
	if !isLate {
		h.results = append(h.results, result)
	}
	h.mu.Unlock()
	if isLate {
		h.discardResult(result)
	}
}

// finishSends discards every result but winner. It reports whether the other send is known
// to have had no effect.
func (h *hedgeState[T]) finishSends(winner *hedgeResult[T]) (sendCount int, isLoserSafe bool) {
	h.mu.Lock()
	h.isFinished = true
	h.mu.Unlock()
	for _, result := range h.results {
		if result != winner {
			o := &result.outcome
			isLoserSafe = o.Err != nil && !o.mayHaveBeenApplied() && !o.Resent
			h.discardResult(result)
		}
	}
	return h.sendCount, isLoserSafe
}

func (h *hedgeState[T]) discardResult(result *hedgeResult[T]) {
	if h.discard != nil {
		h.discard(result.value)
	}
}

package retry

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/retry/retry/internal/concurrencylimit"
	"github.com/retry/retry/internal/outcome"
)

// A Limiter bounds the attempts in flight, and adapts the bound to what the service can
// take. Share one, through [Policy.Limiter], among all the calls to a service. If Min
// equals Max, it is a fixed bulkhead.
//
// The limit rises while the service keeps up. It falls when failures, throttling errors,
// timeouts or latency rise, but stays low only if lower concurrency improves them.
//
// Attempts over the limit wait in a FIFO queue. One that can no longer finish by its
// deadline, or that has waited MaxQueueWait, fails with [ErrNotAdmitted].
//
// An attempt holds its slot until the op returns, and not during a delay. A call made with
// the attempt's context, on the same Limiter, borrows that slot or takes a free one, so it
// can't deadlock. A hedged attempt starts only if a slot is free.
//
// In an HTTP client with a Resolver, each endpoint has its own limit, and Min and Max apply
// to each.
//
// The zero value is ready, and safe for concurrent use. It owns no goroutine. After the
// first use, change the fields only with [Limiter.Reconfigure].
type Limiter struct {
	// Min is the lowest limit. The default is 1.
	Min int
	// Max is the highest limit. 0 is no bound.
	Max int

	mu          sync.Mutex // guards Min and Max
	state       concurrencylimit.Limiter
	isAnnounced atomic.Bool // a hook has received LimiterStarted
}

// LimiterStats is a snapshot of a [Limiter]. If it has a limit for each endpoint, each
// field is the sum over the endpoints.
type LimiterStats struct {
	// Limit is the number of attempts that may be in flight at present.
	Limit int
	// InFlight is the number of attempts that hold a slot. It may exceed a Limit that
	// has just fallen.
	InFlight int
	// Queued is the number of attempts that are waiting for a slot.
	Queued int
}

// Stats returns the current limit, attempts in flight and queue length.
func (l *Limiter) Stats() LimiterStats { return LimiterStats(l.getState().GetStats()) }

// Reconfigure gives l the Min and Max of settings. It is safe while l is in use. It keeps
// the learned limit, the slots in use and the queue. It panics if settings is invalid.
func (l *Limiter) Reconfigure(settings *Limiter) {
	settings.mu.Lock()
	bounds := concurrencylimit.Bounds{Min: settings.Min, Max: settings.Max}
	settings.mu.Unlock()
	validateBounds(bounds)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Min, l.Max = bounds.Min, bounds.Max
	l.state.SetBounds(bounds)
}

// getState returns the state, which the first call initializes. It panics if a field is invalid.
func (l *Limiter) getState() *concurrencylimit.Limiter {
	if !l.state.IsInitialized() {
		l.mu.Lock()
		defer l.mu.Unlock()
		bounds := concurrencylimit.Bounds{Min: l.Min, Max: l.Max}
		validateBounds(bounds)
		l.state.SetBounds(bounds)
	}
	return &l.state
}

func validateBounds(bounds concurrencylimit.Bounds) {
	checkField("Limiter.Min", bounds.Min)
	checkField("Limiter.Max", bounds.Max)
	if bounds.Max != 0 && bounds.Min > bounds.Max {
		panic(&argumentError{fmt.Sprint("Limiter.Min is ", bounds.Min), fmt.Sprint("it must not exceed Max, which is ", bounds.Max)})
	}
}

// waitForSlot waits for the policy's Limiter. If it returns nil, the attempt must begin.
func (r *run) waitForSlot(ctx context.Context) (reason error) {
	state := r.Limiter.getState()
	if r.OnEvent != nil && !r.Limiter.isAnnounced.Load() && !r.Limiter.isAnnounced.Swap(true) {
		r.emitEvent(ctx, Event{Kind: LimiterStarted})
	}
	if r.deferral != nil {
		r.deferral.Begin(state, r.getMaxQueueWait())
		return nil
	}
	maxWait := r.getMaxQueueWait()
	slot, waited, rejection := state.GetSemaphore(nil).Acquire(ctx, maxWait, nil)
	r.queueWait += waited
	r.limitStart += waited
	if waited > 0 {
		defer func() { // the slot is not yet the run's, so it is released if the hook panics
			if r.slot != slot {
				slot.Release(outcome.Excluded)
			}
		}()
		r.emitEvent(ctx, Event{Kind: LimiterWaited, Delay: waited})
	}
	r.slot = slot
	if rejection != nil {
		return newAdmissionError(ctx, rejection.Error(), waited, maxWait, rejection.IsPastDeadline)
	}
	return nil
}

// endDeferredWait reports the wait of an op that acquires its own slot. If the op got
// none, it ends the attempt as one that was not sent, and returns true.
func (r *run) endDeferredWait(ctx context.Context, err error, report *outcome.Report) (isRejected bool) {
	if report.QueueWait > 0 {
		r.emitEvent(ctx, Event{Kind: LimiterWaited, Delay: report.QueueWait})
	}
	rejection, isRejected := errors.AsType[*concurrencylimit.RejectionError](err)
	if isRejected {
		r.admissionErr = newAdmissionError(ctx, rejection.Error(), report.QueueWait, r.getMaxQueueWait(), rejection.IsPastDeadline)
		r.wasSent, r.report, r.routes = false, *report, nil
		r.reportOutcome(err)
	}
	return isRejected
}

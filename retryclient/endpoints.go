package retryclient

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/balancing"
	"github.com/retry/retry/internal/concurrencylimit"
	"github.com/retry/retry/internal/outcome"
)

// Endpoints is the balancing state of one service's endpoints, which [Call.Route] uses
// as a [retry.Balancer] would. The zero value is ready, and safe for concurrent use.
type Endpoints[E comparable] struct {
	mu      sync.Mutex // makes updating the pool and selecting from it one step
	current []E
	pool    balancing.Pool[E]

	limiterKey concurrencylimit.Key
}

// Stats returns a snapshot of each endpoint of the latest attempt.
func (e *Endpoints[E]) Stats() (stats []retry.EndpointStats[E]) {
	for _, endpointStats := range e.pool.GetStats() {
		stats = append(stats, retry.EndpointStats[E](endpointStats))
	}
	return stats
}

// IsEveryEndpointFailing reports whether there are endpoints, and each is ejected or has
// just failed. The list of endpoints may then be out of date.
func (e *Endpoints[E]) IsEveryEndpointFailing() bool { return e.pool.IsEveryEndpointFailing() }

// selectEndpoint starts an attempt on one of current.
func (e *Endpoints[E]) selectEndpoint(current []E, history *balancing.History) (balancing.Attempt[E], bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.setEndpoints(current)
	return e.pool.Select(history)
}

// setEndpoints reports whether current differs from the previous list. e.mu must be held.
func (e *Endpoints[E]) setEndpoints(current []E) (isChanged bool) {
	if isChanged = !slices.Equal(e.current, current); isChanged {
		e.current = slices.Clone(current)
		e.pool.SetEndpoints(current)
	}
	return isChanged
}

// acquireEndpoint waits until one of current has a free slot, and starts an attempt on it.
func (e *Endpoints[E]) acquireEndpoint(ctx context.Context, deferral *concurrencylimit.Deferral, current []E, history *balancing.History) (attempt balancing.Attempt[E], _ *concurrencylimit.Slot, _ *concurrencylimit.RejectionError) {
	semaphore := deferral.GetSemaphore(&e.limiterKey)
	e.mu.Lock()
	isChanged := e.setEndpoints(current)
	current = e.current
	e.mu.Unlock()
	if isChanged {
		semaphore.SetEndpoints(current)
	}
	slot, rejection := deferral.Acquire(ctx, semaphore, func(hasCapacity func(any) bool) (_ any, ok bool) {
		e.mu.Lock()
		defer e.mu.Unlock()
		// If the list has changed during the wait, the attempt uses an endpoint of both lists.
		isSameList := slices.Equal(e.current, current)
		isListed := func(endpoint E) bool { return isSameList || slices.Contains(current, endpoint) }
		if !isSameList && !e.pool.HasActive(isListed) {
			e.setEndpoints(current)
		}
		if attempt, ok = e.pool.SelectIf(history, func(endpoint E) bool { return isListed(endpoint) && hasCapacity(endpoint) }); !ok {
			return nil, false
		}
		return attempt.Endpoint(), true
	})
	return attempt, slot, rejection
}

// A routeHistory holds the endpoints that one call has used.
type routeHistory struct {
	used     balancing.History
	unusable balancing.History // those that had a Persistent error
	// recordBodyFailure counts an error against the endpoint of the latest success.
	recordBodyFailure atomic.Pointer[func()]
}

var errNoEndpoints = errors.New("retry: Call.Route was given no endpoints")

// Route selects one of current, calls send with it, and records the outcome in
// endpoints. Call it from the function that Run or Hedge calls. Endpoints that were in
// the previous list keep their state.
//
// It avoids the endpoints that this call has used. A Persistent outcome becomes
// Retryable until every endpoint has had one. Ejections and recoveries go to the policy's
// hook, with the text that [retry.Balancer.OnEvent] describes.
//
// If RoutesAttempts is set and the policy has a Limiter, each endpoint has its own limit,
// and Route waits for the first one with a free slot. If the attempt isn't admitted, Route
// doesn't call send, and its Outcome ends the call with [retry.ErrNotAdmitted].
func (c *Call) Route[E comparable](ctx context.Context, endpoints *Endpoints[E], current []E, send func(context.Context, E) Outcome) (o Outcome) {
	if len(current) == 0 {
		return newUnsentOutcome(errNoEndpoints)
	}
	routes := &cmp.Or(c.ResumedCall, c).routes
	var attempt balancing.Attempt[E]
	var slot *concurrencylimit.Slot
	if c.deferral == nil {
		attempt, _ = endpoints.selectEndpoint(current, &routes.used)
	} else {
		var rejection *concurrencylimit.RejectionError
		if attempt, slot, rejection = endpoints.acquireEndpoint(ctx, c.deferral, current, &routes.used); rejection != nil {
			return newUnsentOutcome(rejection)
		}
	}
	result := outcome.Outcome{Class: outcome.Excluded} // if send panics
	defer func() {
		endpoints.pool.Release(&attempt)
		transition, cooldown := endpoints.pool.Record(&attempt, result)
		slot.Release(result.Class) // after an ejection, so that no waiter selects this endpoint
		switch transition {
		case balancing.Ejected:
			c.Emit(ctx, retry.Event{Kind: retry.EndpointEjected, Endpoint: attempt.FormatEndpoint(), Delay: cooldown, Err: o.Err})
		case balancing.Recovered:
			c.Emit(ctx, retry.Event{Kind: retry.EndpointRecovered, Endpoint: attempt.FormatEndpoint()})
		case balancing.Unchanged:
		}
	}()
	if slot == nil {
		o = send(ctx, attempt.Endpoint())
	} else {
		o = c.sendAttempt(slot, func(ctx context.Context) Outcome { return send(ctx, attempt.Endpoint()) })
	}
	if o.Err != nil && o.Persistent {
		attempt.AddTo(&routes.unusable)
		o.Retryable = o.Retryable || endpoints.pool.HasEndpointOutside(&routes.unusable)
	}
	if o.Err == nil && o.HasBody {
		routes.recordBodyFailure.Store(new(func() { endpoints.pool.RecordLateError(&attempt) }))
	}
	result = classifyOutcome(ctx, &o)
	return o
}

// SendUnrouted calls send in place of Route, for an attempt that has no endpoints. It is
// needed only if RoutesAttempts is set, and applies the service's own limit.
func (c *Call) SendUnrouted(ctx context.Context, send func(context.Context) Outcome) Outcome {
	if c.deferral == nil {
		return send(ctx)
	}
	slot, rejection := c.deferral.Acquire(ctx, c.deferral.GetSemaphore(nil), nil)
	if rejection != nil {
		return newUnsentOutcome(rejection)
	}
	defer slot.Release(outcome.Excluded) // if send panics
	o := c.sendAttempt(slot, send)
	slot.Release(classifyOutcome(ctx, &o).Class)
	return o
}

func newUnsentOutcome(err error) Outcome {
	return Outcome{Err: err, Local: true, Delivery: Unprocessed}
}

// isNotAdmitted reports whether Route or SendUnrouted found no slot for the attempt.
func (o *Outcome) isNotAdmitted() bool {
	_, isRejection := o.Err.(*concurrencylimit.RejectionError) //nolint:errorlint // it is never wrapped
	return isRejection
}

package retry

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/balancing"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/outcome"
)

// A Balancer sends each attempt to the endpoint that is most likely to respond well.
// An endpoint is any comparable value, such as a URL, a database handle or a client.
// Call [Balancer.SetEndpoints], and pass the result of [Balancer.RouteOp] to [Do].
//
// Equal endpoints get equal shares. An endpoint gets less if it has more attempts in
// flight, a higher latency or more errors than the others. One that fails several
// times in a row is ejected, and gets one probe at a time until a probe succeeds. If
// every endpoint is ejected, all of them are used. The share of a recovered or new
// endpoint rises gradually.
//
// The zero value has no endpoints, and is safe for concurrent use. Don't change the
// fields after the first call.
type Balancer[E comparable] struct {
	// Name appears in events and errors.
	Name string
	// OnEvent is called when an endpoint is ejected or recovers. It runs on the
	// goroutine of a caller, with no lock held.
	//
	// [Event.Endpoint] is the endpoint's text if it is a string, an integer or a
	// [fmt.Stringer], without a URL's user info and query. Otherwise it is the type and
	// the order in which the endpoint was added, such as "*sql.DB#0". If an endpoint is
	// itself a secret, give its type a String method.
	OnEvent func(context.Context, Event)

	pool    balancing.Pool[E]
	pending pendingErrors[E]
}

// EndpointStats is a snapshot of one endpoint of a [Balancer].
type EndpointStats[E comparable] struct {
	Endpoint E
	// Ejected means that the endpoint gets only probes, unless all are ejected.
	Ejected bool
	// InFlight is the number of attempts that are running.
	InFlight int
	// Latency is the geometric mean of recent successes, or 0 if there has been none.
	Latency time.Duration
	// ErrorRate is the fraction of recent attempts that didn't succeed, from 0 to 1.
	ErrorRate float64
	// Attempts counts all attempts since the endpoint was added. Failures counts those
	// that can eject it, which excludes error responses such as "not found".
	Attempts, Failures uint64
}

// SetEndpoints replaces the endpoints, and ignores duplicates. It may be called at any
// time. Endpoints that remain keep their state, and running attempts are unaffected.
func (b *Balancer[E]) SetEndpoints(endpoints ...E) { b.pool.SetEndpoints(endpoints) }

// Stats returns a snapshot of each endpoint, in the order of SetEndpoints.
func (b *Balancer[E]) Stats() []EndpointStats[E] {
	b.recordPendingErrors()
	var stats []EndpointStats[E]
	for _, endpointStats := range b.pool.GetStats() {
		stats = append(stats, EndpointStats[E](endpointStats))
	}
	return stats
}

// RouteOp returns an Op that selects an endpoint, and calls op with it. Under [Do] or
// [Hedge], an attempt avoids the endpoints that the call has already used. With no
// endpoints, the Op returns an error that may be retried. RouteOp panics if op is nil.
//
// An error counts towards ejection if it would count against a [Breaker]. So a
// [Permanent] error, a cancellation and an error that [Policy.If] declines don't.
// Neither does a timeout that is shorter than the usual latency.
//
// The Op wraps the error of op, so test it with [errors.Is] or [errors.As].
func (b *Balancer[E]) RouteOp[T any](op func(context.Context, E) (T, error)) Op[T] {
	if op == nil {
		panicInvalidArgument("op must be a function", "Balancer.RouteOp", "nil")
	}
	return func(ctx context.Context) (value T, err error) {
		b.recordPendingErrors()
		history := balancing.GetHistory(ctx)
		attempt, ok := b.pool.Select(history)
		if !ok {
			return value, fmt.Errorf("retry: Balancer %q has no endpoints: add them with SetEndpoints", b.Name)
		}
		result := outcome.Outcome{Class: outcome.Excluded} // if op panics
		defer func() {
			b.pool.Release(&attempt)
			if err == nil {
				b.recordOutcome(ctx, &attempt, result, nil)
			} else {
				err = b.wrapError(ctx, attempt, history, err)
			}
		}()
		value, err = op(ctx, attempt.Endpoint())
		if err == nil {
			result = outcome.Outcome{Class: outcome.Success, Health: outcome.Healthy}
			b.pool.ClearHistory(history)
		}
		return value, err
	}
}

// wrapError returns the error of a failed attempt, marked for the enclosing loop.
func (b *Balancer[E]) wrapError(ctx context.Context, attempt balancing.Attempt[E], history *balancing.History, err error) error {
	if history == nil {
		history = new(balancing.History)
		attempt.AddTo(history)
	}
	routed := &routedError{error: err, deriveContext: func(ctx context.Context) context.Context {
		ctx = balancing.WithHistory(ctx)
		balancing.GetHistory(ctx).Merge(history)
		return ctx
	}}
	result := classifyError(ctx, err, new(readMarks(err)), errorFacts{isExpired: deadline.Passed(ctx)}, nil)
	if result.Class == outcome.Canceled {
		b.recordOutcome(ctx, &attempt, result, err)
		return routed
	}
	pending := &pendingError[E]{ctx: ctx, attempt: attempt, err: err, defaultResult: result, addedAt: clock.Now()}
	b.pending.add(pending)
	routed.reclassify = func(result outcome.Outcome) {
		if b.pending.remove(pending) {
			b.recordOutcome(ctx, &pending.attempt, result, err)
		}
	}
	return routed
}

// recordPendingErrors records, by the default rules, the errors that no loop will classify.
func (b *Balancer[E]) recordPendingErrors() {
	for _, pending := range b.pending.takeUnclassified() {
		b.recordOutcome(pending.ctx, &pending.attempt, pending.defaultResult, pending.err)
	}
}

func (b *Balancer[E]) recordOutcome(ctx context.Context, attempt *balancing.Attempt[E], result outcome.Outcome, err error) {
	transition, cooldown := b.pool.Record(attempt, result)
	if transition == balancing.Unchanged || b.OnEvent == nil {
		return
	}
	event := Event{Kind: EndpointRecovered, Name: b.Name, Endpoint: attempt.FormatEndpoint()}
	if transition == balancing.Ejected {
		event.Kind, event.Delay, event.Err = EndpointEjected, cooldown, err
	}
	b.OnEvent(ctx, event)
}

// maxClassificationDelay is how long an error waits for a loop to classify it.
const maxClassificationDelay = 100 * time.Millisecond

// pendingErrors holds failed attempts until the enclosing loop classifies them, since
// only the loop knows the policy's If. An Op can't tell whether it runs under a loop,
// so errors wait only while loops have been classifying them.
type pendingErrors[E comparable] struct {
	count atomic.Int64 // len(queue), for reading without the lock

	mu          sync.Mutex
	queue       []*pendingError[E] // oldest first
	isUnderLoop bool
}

type pendingError[E comparable] struct {
	ctx           context.Context
	attempt       balancing.Attempt[E]
	err           error
	defaultResult outcome.Outcome
	addedAt       time.Duration
}

func (p *pendingErrors[E]) add(pending *pendingError[E]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setQueue(append(p.queue, pending))
}

// remove takes out an error that a loop has classified. It reports false if the
// error has already been recorded.
func (p *pendingErrors[E]) remove(pending *pendingError[E]) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isUnderLoop = true
	index := slices.Index(p.queue, pending)
	if index >= 0 {
		p.setQueue(slices.Delete(p.queue, index, index+1))
	}
	return index >= 0
}

// takeUnclassified removes and returns the errors that no longer wait for a loop.
func (p *pendingErrors[E]) takeUnclassified() []*pendingError[E] {
	if p.count.Load() == 0 {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	queue := p.queue
	if len(queue) == 0 || p.isUnderLoop && clock.Now()-queue[0].addedAt < maxClassificationDelay {
		return nil
	}
	p.isUnderLoop = false
	p.setQueue(nil)
	return queue
}

func (p *pendingErrors[E]) setQueue(queue []*pendingError[E]) {
	p.queue = queue
	p.count.Store(int64(len(queue)))
}

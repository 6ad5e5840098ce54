package concurrencylimit

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/waitqueue"
)

// A Semaphore admits attempts in FIFO order, under one [Rule] or under one for each endpoint.
type Semaphore struct {
	bounds        *atomic.Pointer[Bounds]
	isPerEndpoint bool

	mu            sync.Mutex
	rule          Rule
	endpointRules map[any]*Rule // these replace rule if isPerEndpoint
	inFlight      int
	isUsed        bool
	queue         waitqueue.Queue[struct{}]
	latency       latencyEstimate
}

// A Selector chooses among the endpoints for which hasCapacity is true. It runs with
// the semaphore locked, and the attempt is admitted if it returns true.
type Selector func(hasCapacity func(endpoint any) bool) (endpoint any, ok bool)

// A RejectionError is the error for an attempt that was not admitted.
type RejectionError struct {
	limit, queued int
	// IsPastDeadline says that the cause was the context's deadline, and not maxWait.
	IsPastDeadline bool
}

// Error describes the limiter and its state.
func (r *RejectionError) Error() string {
	return fmt.Sprintf("the limiter (limit %d, %d other attempts queued)", r.limit, r.queued)
}

// Acquire waits for a slot, for at most maxWait. selectEndpoint is nil unless s has
// endpoints. Exactly one of slot and rejection is nil.
//
// If ctx is that of an attempt which holds a slot of s, that slot is lent to one nested
// attempt at a time. So nesting can't deadlock, and can't exceed the limit.
func (s *Semaphore) Acquire(ctx context.Context, maxWait time.Duration, selectEndpoint Selector) (slot *Slot, waited time.Duration, rejection *RejectionError) {
	slot = s.newSlot(ctx)
	arrival := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tryAdmit(slot, arrival, s.queue.Len() == 0, selectEndpoint) {
		return slot, 0, nil
	}
	s.queue.WakeFront() // a limit may have risen with time
	w := s.queue.Enqueue(struct{}{})
	defer s.queue.Remove(w)

	deadline, hasDeadline := ctx.Deadline()
	for now := arrival; ; now = time.Now() {
		waited = now.Sub(arrival)
		untilTooLate := clock.Forever
		if hasDeadline {
			untilTooLate = deadline.Sub(now) - s.getRequiredTime(deadline.Sub(arrival))
		}
		isPastDeadline := ctx.Err() != nil || untilTooLate <= 0
		if !isPastDeadline && s.tryAdmit(slot, now, s.queue.Front() == w, selectEndpoint) {
			return slot, waited, nil
		}
		if isPastDeadline || waited >= maxWait {
			return nil, waited, &RejectionError{s.getLimit(), s.queue.Len() - 1, isPastDeadline}
		}
		s.wait(ctx, w, slot.findLender(), min(untilTooLate, maxWait-waited))
	}
}

// wait blocks until w is at the front of the queue or lender, which may be nil, is available.
func (s *Semaphore) wait(ctx context.Context, w *waitqueue.Waiter[struct{}], lender *Slot, timeout time.Duration) {
	if lender != nil {
		defer lender.removeBorrower(lender.borrowers.PushBack(w))
	}
	w.Wait(ctx, timeout, &s.mu)
}

// tryAdmit gives slot a lent slot, or a free one if isFront. s.mu must be held.
func (s *Semaphore) tryAdmit(slot *Slot, now time.Time, isFront bool, selectEndpoint Selector) bool {
	if lender := slot.findLender(); lender != nil && !lender.isLent {
		if selectEndpoint != nil {
			selectEndpoint(func(any) bool { return true })
		}
		slot.lender, lender.isLent = lender, true
		return true
	}
	if !isFront {
		return false
	}
	if selectEndpoint == nil {
		if !s.updateRule(&s.rule, now).HasCapacity() {
			return false
		}
		slot.rule = &s.rule
	} else {
		endpoint, ok := selectEndpoint(func(endpoint any) bool { return s.updateRule(s.getEndpointRule(endpoint), now).HasCapacity() })
		if !ok {
			return false
		}
		slot.rule = s.getEndpointRule(endpoint)
	}
	slot.ticket, slot.start = slot.rule.Start(), now
	s.inFlight++
	s.isUsed = true
	return true
}

// updateRule gives rule the current bounds and time.
func (s *Semaphore) updateRule(rule *Rule, now time.Time) *Rule {
	rule.SetBounds(*s.bounds.Load())
	rule.Advance(time.Duration(now.UnixNano()))
	return rule
}

func (s *Semaphore) getEndpointRule(endpoint any) *Rule {
	if s.endpointRules[endpoint] == nil {
		s.endpointRules[endpoint] = new(Rule)
	}
	return s.endpointRules[endpoint]
}

// SetEndpoints replaces the endpoints. Those that remain keep their limits.
func (s *Semaphore) SetEndpoints[E comparable](endpoints []E) {
	s.mu.Lock()
	defer s.mu.Unlock()
	rules := make(map[any]*Rule, len(endpoints))
	for endpoint, rule := range s.endpointRules {
		if rule.inFlight > 0 { // in case the endpoint returns before its attempts end
			rules[endpoint] = rule
		}
	}
	for _, endpoint := range endpoints {
		rules[endpoint] = s.getEndpointRule(endpoint)
	}
	s.endpointRules = rules
	s.queue.WakeFront()
}

func (s *Semaphore) wakeFront() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.WakeFront()
}

// getLimit returns the limit, or the sum of the endpoints' limits. s.mu must be held.
func (s *Semaphore) getLimit() (limit int) {
	now := time.Now()
	if !s.isPerEndpoint {
		return s.updateRule(&s.rule, now).GetLimit()
	}
	for _, rule := range s.endpointRules {
		limit += s.updateRule(rule, now).GetLimit()
	}
	return limit
}

func (s *Semaphore) addStats(stats *Stats, skipIfUnused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isUsed || !skipIfUnused {
		stats.Limit += s.getLimit()
		stats.InFlight += s.inFlight
		stats.Queued += s.queue.Len()
	}
}

// A latencyEstimate is a moving mean and mean deviation of latencies, in nanoseconds.
type latencyEstimate struct{ mean, deviation, count float64 }

func (e *latencyEstimate) add(latency time.Duration) {
	const maxCount = 32
	e.count = min(e.count+1, maxCount)
	if e.count > 1 {
		e.deviation += (math.Abs(float64(latency)-e.mean) - e.deviation) / e.count
	}
	e.mean += (float64(latency) - e.mean) / e.count
}

// getRequiredTime returns the time that a queued attempt needs before its deadline.
// timeout is the time that it had on arrival. Within the range of recent latencies that
// is the only sign of whether this is a fast or a slow kind of call.
func (s *Semaphore) getRequiredTime(timeout time.Duration) time.Duration {
	e, margin := s.latency, 1.1
	if !s.bounds.Load().isFixed() {
		margin = maxGrowthRatio // an adaptive limit lets the latency rise this much
	}
	if e.count == 0 {
		return timeout / 10
	}
	shortest, longest := e.mean-2*e.deviation, margin*e.mean+2*e.deviation
	return min(max(timeout/2, time.Duration(shortest)), time.Duration(longest))
}

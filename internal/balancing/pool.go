// Package balancing selects an endpoint for each attempt, and ejects endpoints that fail.
//
// Endpoints are selected in a rotation that is shuffled in every round. The next one
// is compared with two others, and is skipped if one of them has a clearly lower cost:
// fewer attempts in flight, a lower latency or a lower error rate. An endpoint that
// fails several times in a row leaves the rotation until a probe succeeds.
package balancing

import (
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// candidateCount is the number of endpoints that one selection compares.
const candidateCount = 3

// A Pool holds endpoints and their measurements. The zero value is an empty pool, and
// it is safe for concurrent use.
type Pool[E comparable] struct {
	mu      sync.Mutex
	all     []*endpoint[E] // in the order of SetEndpoints
	byValue map[E]*endpoint[E]
	// active holds the endpoints that aren't ejected. Those before cursor have been
	// offered an attempt in this round.
	active []*endpoint[E]
	cursor int

	addedCount     int
	selectionCount uint64

	baseline
}

// A baseline holds the measurements of all the endpoints of a pool together.
type baseline struct {
	logLatency       average  // of all successes
	latencyVariance  variance // of log latencies around their endpoint's mean
	failureRunLength average  // the failures in a row that precede a response
}

type endpoint[E comparable] struct {
	state
	value E
}

// A state is the part of an endpoint that doesn't depend on its type.
type state struct {
	pool        *baseline // identifies the endpoint's pool
	id          int       // from 0, in the order in which endpoints were added
	activeIndex int       // in Pool.active; meaningless if ejected or removed
	isRemoved   bool

	inFlight                   int
	attemptCount, failureCount uint64
	load                       load
	logLatency, errorRate      average
	consecutiveErrors          int // results other than success, whether or not they can eject
	latestSuccessStart         time.Duration
	slowStartEnd               time.Duration
	ejection
}

// An Attempt is one use of an endpoint. Pass it to [Pool.Release] exactly once, and
// then to [Pool.Record] exactly once.
type Attempt[E comparable] struct {
	endpoint       *endpoint[E]
	sequence       uint64 // among the attempts on its endpoint, from 1
	start, latency time.Duration
}

// Endpoint returns the selected endpoint.
func (a *Attempt[E]) Endpoint() E { return a.endpoint.value }

// AddTo makes later selections with history avoid the attempt's endpoint.
func (a *Attempt[E]) AddTo(history *History) {
	history.mu.Lock()
	defer history.mu.Unlock()
	history.add(&a.endpoint.state)
}

// SetEndpoints replaces the endpoints, ignoring duplicates. Endpoints that
// remain keep their state.
func (p *Pool[E]) SetEndpoints(values []E) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock.Now()
	all := make([]*endpoint[E], 0, len(values))
	byValue := make(map[E]*endpoint[E], len(values))
	for _, value := range values {
		if byValue[value] != nil {
			continue
		}
		e := p.byValue[value]
		if e == nil {
			e = p.addEndpoint(value, now)
		}
		all, byValue[value] = append(all, e), e
	}
	for _, e := range p.all {
		if byValue[e.value] == e {
			continue
		}
		if !e.isEjected {
			p.deactivate(e)
		}
		e.isRemoved = true
	}
	p.all, p.byValue = all, byValue
}

func (p *Pool[E]) addEndpoint(value E, now time.Duration) *endpoint[E] {
	e := &endpoint[E]{value: value, pool: &p.baseline, id: p.addedCount, latestSuccessStart: math.MinInt64, slowStartEnd: math.MinInt64}
	p.addedCount++
	if p.selectionCount > 0 {
		e.slowStartEnd = now + horizon
	}
	p.activate(e)
	return e
}

func (p *Pool[E]) activate(e *endpoint[E]) {
	e.activeIndex = len(p.active)
	p.active = append(p.active, e)
}

func (p *Pool[E]) deactivate(e *endpoint[E]) {
	last := len(p.active) - 1
	p.swapActive(e.activeIndex, last)
	p.active = slices.Delete(p.active, last, last+1)
}

func (p *Pool[E]) swapActive(i, j int) {
	p.active[i], p.active[j] = p.active[j], p.active[i]
	p.active[i].activeIndex, p.active[j].activeIndex = i, j
}

// Select starts an attempt, or reports that the pool is empty. It avoids the endpoints
// in history, which may be nil, and adds the selected one to it.
func (p *Pool[E]) Select(history *History) (attempt Attempt[E], ok bool) {
	return p.SelectIf(history, func(E) bool { return true })
}

// SelectIf is Select among the endpoints for which isAvailable returns true. It fails
// rather than select an ejected endpoint because the others are unavailable.
func (p *Pool[E]) SelectIf(history *History, isAvailable func(E) bool) (attempt Attempt[E], ok bool) {
	var used []*state
	if history != nil {
		history.mu.Lock()
		defer history.mu.Unlock()
		used = history.appendUsed(make([]*state, 0, maxHistory), &p.baseline)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.all) == 0 {
		return attempt, false
	}
	now := clock.Now()
	e := p.selectEndpoint(now, used, isAvailable)
	if e == nil {
		return attempt, false
	}
	if history != nil {
		history.add(&e.state)
	}
	e.inFlight++
	e.attemptCount++
	e.load.add(now)
	return Attempt[E]{endpoint: e, sequence: e.attemptCount, start: now}, true
}

func (p *Pool[E]) selectEndpoint(now time.Duration, used []*state, isAvailable func(E) bool) *endpoint[E] {
	candidates := p.active
	if len(candidates) == 0 {
		candidates = p.all
	}
	first := rand.IntN(len(candidates))
	if len(used) == 0 {
		// A probe is considered once a round, so a failing endpoint never exceeds its share.
		p.selectionCount++
		if e := p.all[p.selectionCount%uint64(len(p.all))]; e.isProbeDue(now) && isAvailable(e.value) {
			e.startProbe(now)
			return e
		}
		if len(p.active) > 0 {
			first = p.advanceRotation()
		}
	}
	// If the call has used every candidate, those that it used first become eligible again.
	for ; ; used = used[1:] {
		isEligible := func(e *endpoint[E]) bool { return !slices.Contains(used, &e.state) && isAvailable(e.value) }
		if e := p.compareCandidates(now, candidates, first, isEligible); e != nil || len(used) == 0 {
			return e
		}
	}
}

// advanceRotation returns the index in active of the next endpoint. It performs one
// step of a Fisher-Yates shuffle, so a periodic workload can't align with the rotation.
func (p *Pool[E]) advanceRotation() int {
	if p.cursor >= len(p.active) {
		p.cursor = 0
	}
	index := p.cursor
	p.swapActive(index, index+rand.IntN(len(p.active)-index))
	p.cursor++
	return index
}

// compareCandidates returns candidates[first], unless it isn't eligible or another
// candidate has a clearly lower cost. It returns nil if none is eligible.
func (p *Pool[E]) compareCandidates(now time.Duration, candidates []*endpoint[E], first int, isEligible func(*endpoint[E]) bool) *endpoint[E] {
	var (
		best         *endpoint[E]
		bestEstimate estimate
	)
	tolerance := meanTolerance * rand.ExpFloat64()
	others := len(candidates) - 1
	offset := rand.IntN(max(others, 1))
	for i, compared := 0, 0; i <= others && compared < candidateCount; i++ {
		e := candidates[first]
		if i > 0 {
			e = candidates[(first+1+(offset+i)%others)%len(candidates)]
		}
		if !isEligible(e) {
			continue
		}
		compared++
		estimate := e.computeEstimate(now, p.logLatency.mean)
		if best == nil || compareCost(&bestEstimate, &estimate, p.latencyVariance.getUpperBound()) > tolerance {
			best, bestEstimate = e, estimate
		}
	}
	return best
}

// Release ends an attempt: it no longer counts as in flight, and its latency is fixed.
func (p *Pool[E]) Release(attempt *Attempt[E]) {
	attempt.latency = clock.Now() - attempt.start
	p.mu.Lock()
	defer p.mu.Unlock()
	attempt.endpoint.inFlight--
	attempt.endpoint.load.remove(attempt.start)
}

// Stats is a snapshot of one endpoint. retry.EndpointStats documents the fields.
type Stats[E comparable] struct {
	Endpoint           E
	Ejected            bool
	InFlight           int
	Latency            time.Duration
	ErrorRate          float64
	Attempts, Failures uint64
}

// GetStats returns a snapshot of each endpoint, in the order of SetEndpoints.
func (p *Pool[E]) GetStats() []Stats[E] {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := make([]Stats[E], len(p.all))
	for i, e := range p.all {
		stats[i] = Stats[E]{
			Endpoint: e.value, Ejected: e.isEjected, InFlight: e.inFlight,
			Latency: fromLogLatency(e.logLatency.mean), ErrorRate: e.errorRate.mean,
			Attempts: e.attemptCount, Failures: e.failureCount,
		}
	}
	return stats
}

// HasActive reports whether isMatch returns true for an endpoint that isn't ejected.
func (p *Pool[E]) HasActive(isMatch func(E) bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.active, func(e *endpoint[E]) bool { return isMatch(e.value) })
}

// IsEveryEndpointFailing reports whether there are endpoints, and each is ejected or
// has a failure as its latest result.
func (p *Pool[E]) IsEveryEndpointFailing() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.all) > 0 && !slices.ContainsFunc(p.active, func(e *endpoint[E]) bool { return e.failuresSinceResponse == 0 })
}

package concurrencylimit

import (
	"container/heap"
	"math"
	"math/rand/v2"
	"time"

	"github.com/retry/retry/internal/outcome"
)

// A simulation runs clients against a server as discrete events. Times are seconds.
type simulation struct {
	now    float64
	epoch  float64 // the wall-clock time at which now is 0
	events eventHeap
	rng    *rand.Rand
}

type event struct {
	time float64
	run  func()
}

type eventHeap []event

func (h eventHeap) Len() int           { return len(h) }
func (h eventHeap) Less(i, j int) bool { return h[i].time < h[j].time }
func (h eventHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *eventHeap) Push(e any)        { *h = append(*h, e.(event)) }
func (h *eventHeap) Pop() any {
	*h = (*h)[:len(*h)-1]
	return nil
}

func newSimulation(seed uint64) *simulation {
	rng := rand.New(rand.NewPCG(seed, 1))
	return &simulation{rng: rng, epoch: 1e6 * rng.Float64()}
}

// schedule calls run after delay. A small jitter orders simultaneous events.
func (s *simulation) schedule(delay float64, run func()) {
	s.events = append(s.events, event{s.now + delay*(1+s.rng.Float64()/1000), run})
	heap.Fix(&s.events, len(s.events)-1)
}

func (s *simulation) runUntil(end float64) {
	for len(s.events) > 0 && s.events[0].time <= end {
		next := s.events[0]
		heap.Pop(&s.events)
		s.now = next.time
		next.run()
	}
	s.now = end
}

func toDuration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

// A distribution returns a latency with a mean of about 1.
type distribution func(*rand.Rand) float64

var distributions = map[string]distribution{
	"constant":    func(*rand.Rand) float64 { return 1 },
	"exponential": (*rand.Rand).ExpFloat64,
	"lognormal":   func(rng *rand.Rand) float64 { return math.Exp(1.5*rng.NormFloat64() - 1.125) },
	"pareto":      func(rng *rand.Rand) float64 { return min(math.Pow(1-rng.Float64(), -1/1.3)/4, 500) },
	"10% slow":    newMixedRoutes(0.1, 100),
	"50% slow":    newMixedRoutes(0.5, 100),
}

func newMixedRoutes(slowFraction, ratio float64) distribution {
	fastLatency := 1 / (1 - slowFraction + slowFraction*ratio)
	return func(rng *rand.Rand) float64 {
		if rng.Float64() < slowFraction {
			return fastLatency * ratio
		}
		return fastLatency
	}
}

// A server handles one attempt, and calls respond once.
type server func(respond func(outcome.Class))

// newQueueingServer has *workerCount workers and a FIFO queue with no bound.
func (s *simulation) newQueueingServer(workerCount *int, getLatency func() float64) server {
	var queue []func(outcome.Class)
	var busyCount int
	var dispatch func()
	dispatch = func() {
		for ; busyCount < *workerCount && len(queue) > 0; queue = queue[1:] {
			respond := queue[0]
			busyCount++
			s.schedule(getLatency(), func() {
				busyCount--
				dispatch()
				respond(outcome.Success)
			})
		}
	}
	return func(respond func(outcome.Class)) {
		queue = append(queue, respond)
		dispatch()
	}
}

// newRejectingServer rejects at once when workerCount attempts are active.
func (s *simulation) newRejectingServer(workerCount int, getLatency func() float64) server {
	activeCount := 0
	return func(respond func(outcome.Class)) {
		if activeCount == workerCount {
			s.schedule(getLatency()/10, func() { respond(outcome.Throttled) })
			return
		}
		activeCount++
		s.schedule(getLatency(), func() {
			activeCount--
			respond(outcome.Success)
		})
	}
}

// newUnboundedServer has no limit on its capacity.
func (s *simulation) newUnboundedServer(handle func() (latency float64, class outcome.Class)) server {
	return func(respond func(outcome.Class)) {
		latency, class := handle()
		s.schedule(latency, func() { respond(class) })
	}
}

// measure runs for duration, and returns the sums of the clients' totals during it.
func (s *simulation) measure(duration float64, clients ...*client) (sum totals) {
	for _, c := range clients {
		c.totals = totals{}
	}
	s.runUntil(s.now + duration)
	for _, c := range clients {
		sum = totals{sum.callCount + c.callCount, sum.successCount + c.successCount, sum.queueTime + c.queueTime, sum.serverTime + c.serverTime}
	}
	return sum
}

// A client sends calls through a Rule, one attempt each.
type client struct {
	*simulation
	rule     Rule
	server   server
	timeout  float64 // 0 is none
	isClosed bool    // a closed loop: each call that finishes starts another
	arrivals []float64
	totals
}

type totals struct{ callCount, successCount, queueTime, serverTime float64 }

func (s *simulation) newClient(server server) *client {
	c := &client{simulation: s, server: server}
	c.rule.SetBounds(Bounds{})
	return c
}

func (c *client) startWorkers(workerCount int) {
	c.isClosed = true
	for range workerCount {
		c.startCall()
	}
}

func (c *client) startPoissonArrivals(rate float64) {
	c.schedule(c.rng.ExpFloat64()/rate, func() {
		c.startCall()
		c.startPoissonArrivals(rate)
	})
}

func (c *client) startCall() {
	c.arrivals = append(c.arrivals, c.now)
	c.dispatch()
}

func (c *client) dispatch() {
	c.rule.Advance(toDuration(c.now + c.epoch))
	for len(c.arrivals) > 0 && c.rule.HasCapacity() {
		arrival, start, ticket, isFinished := c.arrivals[0], c.now, c.rule.Start(), false
		c.arrivals = c.arrivals[1:]
		finish := func(class outcome.Class) {
			if isFinished {
				return
			}
			isFinished = true
			c.rule.Advance(toDuration(c.now + c.epoch))
			c.rule.Finish(ticket, class, toDuration(c.now-start))
			c.callCount++
			c.queueTime += start - arrival
			c.serverTime += c.now - start
			if class == outcome.Success {
				c.successCount++
			}
			if c.isClosed {
				c.arrivals = append(c.arrivals, c.now)
			}
			c.dispatch()
		}
		if c.timeout > 0 {
			c.schedule(c.timeout, func() { finish(outcome.Timeout) })
		}
		c.server(finish)
	}
}

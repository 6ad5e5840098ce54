package model

import (
	"context"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"
)

// A Wrap makes a client from the transport that reaches the server.
type Wrap = func(base http.RoundTripper) http.RoundTripper

// A trafficGenerator makes the calls of one run.
type trafficGenerator struct {
	*simulation
	clients []http.RoundTripper

	rngMu       sync.Mutex
	rng         *rand.Rand
	issuedCount int // the calls that workers have begun since time 0
}

func newTrafficGenerator(sim *simulation, wrap Wrap, rng *rand.Rand) *trafficGenerator {
	clients := make([]http.RoundTripper, max(sim.scenario.Callers.Clients, 1))
	for i := range clients {
		clients[i] = sim
		for range max(sim.scenario.Callers.Depth, 1) {
			clients[i] = wrap(clients[i])
		}
	}
	return &trafficGenerator{simulation: sim, clients: clients, rng: rng}
}

// run returns when every call has ended.
func (c *trafficGenerator) run(ctx context.Context) {
	if c.scenario.Callers.Workers > 0 {
		c.runClosedLoop(ctx)
	} else {
		c.runOpenLoop(ctx)
	}
}

// generateArrivals yields the start time of each call of an open loop, in order. A
// single call starts at a random point in each interval of 1/Rate seconds. A group
// starts at the beginning of its interval.
func (c *trafficGenerator) generateArrivals(yield func(time.Duration) bool) {
	callers := c.scenario.Callers
	remainingBatchSize := callers.BatchSize
	for index := 0; ; index++ {
		offset := float64(index) + c.rng.Float64()
		if callers.GroupSize > 0 {
			offset = float64(index - index%callers.GroupSize)
		}
		arrival := Seconds(offset/callers.Rate) - WarmUp
		for ; arrival >= 0 && remainingBatchSize > 0; remainingBatchSize-- {
			if !yield(0) {
				return
			}
		}
		if arrival >= c.scenario.Duration || !yield(arrival) {
			return
		}
	}
}

// runOpenLoop starts each call on time, whether or not earlier calls have ended.
func (c *trafficGenerator) runOpenLoop(ctx context.Context) {
	type job struct {
		call   *call
		client http.RoundTripper
	}
	// An idle goroutine takes the next job, since growing a new one's stack
	// costs as much as the call does.
	jobs := make(chan job)
	var callers sync.WaitGroup
	for arrival := range c.generateArrivals {
		if ctx.Err() != nil {
			break
		}
		time.Sleep(arrival - c.now())
		next := job{c.newCall(arrival >= 0 && arrival < c.scenario.MeasuredDuration), c.clients[c.rng.IntN(len(c.clients))]}
		select {
		case jobs <- next:
		default:
			callers.Go(func() {
				c.send(ctx, next.client, next.call)
				for later := range jobs {
					c.send(ctx, later.client, later.call)
				}
			})
		}
	}
	close(jobs)
	callers.Wait()
}

// runClosedLoop has the workers share a fixed number of jobs, so that every
// client is measured on the same work, whatever its duration.
func (c *trafficGenerator) runClosedLoop(ctx context.Context) {
	var workers sync.WaitGroup
	for i := range c.scenario.Callers.Workers {
		client := c.clients[i%len(c.clients)]
		workers.Go(func() {
			time.Sleep(c.getStartDelay(i))
			for ctx.Err() == nil {
				next, pause := c.takeNextJob()
				if next == nil {
					return
				}
				c.send(ctx, client, next)
				time.Sleep(pause)
			}
		})
	}
	workers.Wait()
}

// getStartDelay returns how long a worker waits before its first call.
func (c *trafficGenerator) getStartDelay(worker int) time.Duration {
	if c.scenario.Callers.Jobs > 0 {
		return WarmUp
	}
	return Seconds(float64(worker) / c.scenario.Callers.Rate)
}

// takeNextJob returns a worker's next call and the pause after it, or nil when all the jobs are taken.
func (c *trafficGenerator) takeNextJob() (next *call, pause time.Duration) {
	c.rngMu.Lock()
	defer c.rngMu.Unlock()
	if c.now() >= 0 {
		c.issuedCount++
	}
	callers := c.scenario.Callers
	if callers.Jobs > 0 {
		if c.issuedCount > callers.Jobs {
			return nil, 0
		}
		return c.newCall(true), 0
	}
	due := Seconds(float64(c.issuedCount-1) / callers.Rate) // with a healthy server
	if due >= c.scenario.Duration {
		return nil, 0
	}
	meanPause := max(float64(callers.Workers)/callers.Rate-c.scenario.Server.MeanLatency().Seconds(), 0)
	return c.newCall(due >= 0 && due < c.scenario.MeasuredDuration), Seconds(meanPause * (0.5 + c.rng.Float64()))
}

func (c *trafficGenerator) newCall(isMeasured bool) *call {
	next := &call{endpoint: defaultEndpoint, isMeasured: isMeasured}
	switch draw := c.rng.Float64(); {
	case draw < c.scenario.Fault.Broken:
		next.endpoint = brokenEndpoint
	case draw >= 1-c.scenario.Server.SlowShare:
		next.endpoint = slowEndpoint
	}
	if timeouts := c.scenario.Callers.Timeouts; len(timeouts) > 0 {
		next.timeout = timeouts[c.rng.IntN(len(timeouts))]
	}
	return next
}

// send makes one call through a client, and records it.
func (c *trafficGenerator) send(ctx context.Context, client http.RoundTripper, next *call) {
	if c.scenario.Bounded {
		// This isn't a deadline, which a client could see and plan for.
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer time.AfterFunc(CallTimeout, cancel).Stop()
	}
	if next.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, next.timeout)
		defer cancel()
	}
	c.beginCall(next)
	req := http.Request{
		Method: http.MethodGet, Header: http.Header{},
		// Each call has a URL of its own, so that a client can't reuse another call's response.
		URL: &url.URL{Scheme: "http", Host: "service.test", Path: next.endpoint, RawQuery: strconv.Itoa(next.id)},
	}
	resp, err := client.RoundTrip(req.WithContext(context.WithValue(ctx, callKey{}, next)))
	if err != nil {
		c.endCall(next, false)
		return
	}
	if resp.Body != nil {
		_ = resp.Body.Close()
	}
	c.endCall(next, resp.StatusCode == http.StatusOK)
}

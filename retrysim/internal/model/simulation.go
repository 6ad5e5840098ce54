package model

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// The paths that calls go to.
const (
	defaultEndpoint = "/"
	slowEndpoint    = "/slow"
	brokenEndpoint  = "/broken"
)

// A call is one request of a caller, with all its attempts. Its times are from
// the start of the fault.
type call struct {
	id         int
	endpoint   string
	isMeasured bool
	timeout    time.Duration // of its context; 0 is none

	start, end  time.Duration
	lastAttempt time.Duration
	attempts    int
	ok          bool
}

// callKey finds the call in the context of an attempt. The URL wouldn't do, since a client may rewrite it.
type callKey struct{}

// A simulation is one run of a scenario: the server, and the record of what happened.
// It is the base transport of every client.
type simulation struct {
	scenario   Scenario
	faultStart time.Time // when the fault begins
	stop       func()    // cancels every call of a scenario that is Bounded

	mu          sync.Mutex
	server      *server
	calls       []*call
	attempts    int
	timeline    timeline
	lastFailure time.Duration // the start of the last first attempt that the fault made fail
}

func newSimulation(scenario Scenario, rng *rand.Rand, stop func()) *simulation {
	return &simulation{scenario: scenario, faultStart: time.Now().Add(WarmUp), stop: stop, server: newServer(scenario, rng)}
}

func (sim *simulation) now() time.Duration { return time.Since(sim.faultStart) }

// beginCall records the start of a call.
func (sim *simulation) beginCall(c *call) {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	c.id, c.start = len(sim.calls), sim.now()
	sim.calls = append(sim.calls, c)
	sim.timeline.getSecond(c.start).Calls++
}

// endCall records the outcome of a call.
func (sim *simulation) endCall(c *call, ok bool) {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	late := sim.scenario.Within > 0 && c.lastAttempt-c.start > sim.scenario.Within
	c.end, c.ok = sim.now(), ok && !late
	if c.ok {
		sim.timeline.getSecond(c.end).Succeeded++
	} else {
		sim.timeline.getSecond(c.end).Failed++
	}
}

// An attempt is one request that reached the server.
type attempt struct {
	plannedResponse
	start time.Duration
	first bool
}

// RoundTrip handles one attempt.
func (sim *simulation) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	a, err := sim.recordArrival(req)
	if err != nil {
		return nil, err
	}
	err = sim.waitForResponse(req.Context(), a.getLatency())
	if a.first && a.isAffectedByFault() && (err != nil || a.status != http.StatusOK) {
		sim.recordFailure(a.start)
	}
	if err != nil {
		return nil, err
	}
	resp := &http.Response{StatusCode: a.status, Header: http.Header{}, Body: http.NoBody, Request: req}
	if a.retryAfter > 0 {
		resp.Header.Set("Retry-After", strconv.Itoa(int(a.retryAfter/time.Second)))
	}
	return resp, nil
}

// recordArrival records an attempt, and plans the server's response.
func (sim *simulation) recordArrival(req *http.Request) (attempt, error) {
	c, ok := req.Context().Value(callKey{}).(*call)
	if !ok {
		return attempt{}, errors.New("retrysim: the client must pass on the context of the request that it was given")
	}
	sim.mu.Lock()
	defer sim.mu.Unlock()
	sim.attempts++
	if sim.isStorm() {
		sim.stop()
		return attempt{}, context.Canceled
	}
	now := sim.now()
	c.attempts++
	c.lastAttempt = now
	a := attempt{plannedResponse: sim.server.planResponse(now, c), start: now, first: c.attempts == 1}
	second := sim.timeline.getSecond(now)
	second.Attempts++
	second.Backlog = max(second.Backlog, sim.server.busyUntil-now)
	return a, nil
}

func (sim *simulation) isStorm() bool {
	return sim.scenario.Bounded && sim.attempts > StormAttempts*sim.scenario.estimateCallCount()
}

// waitForResponse blocks for latency, or returns why the caller stopped waiting.
func (sim *simulation) waitForResponse(ctx context.Context, latency time.Duration) error {
	timeout := sim.scenario.Server.Timeout
	if timeout == 0 || latency <= timeout {
		return sleep(ctx, latency)
	}
	if err := sleep(ctx, timeout); err != nil {
		return err
	}
	return context.DeadlineExceeded
}

func (sim *simulation) recordFailure(start time.Duration) {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	sim.lastFailure = max(sim.lastFailure, start)
}

func sleep(ctx context.Context, d time.Duration) error {
	if ctx.Done() == nil {
		time.Sleep(d) // much cheaper than a timer and a select
		return nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

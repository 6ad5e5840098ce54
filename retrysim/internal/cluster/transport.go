package cluster

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// slowRoute is the path of the calls that Scenario.SlowRouteShare selects.
const slowRoute = "/slow"

// A transport is the base transport of every client. It holds the servers' state.
type transport struct {
	start           time.Time
	seed            uint64
	slowRouteFactor float64
	baseURLs        []string
	indexByHost     map[string]int

	mu            sync.Mutex
	attemptCounts []uint64 // for each call
	servers       []serverState
	responseCount int
}

type serverState struct {
	Server
	activeCount       int
	requestsPerSecond []int
}

func newTransport(scenario Scenario, seed uint64) *transport {
	t := &transport{
		start: time.Now(), seed: seed, slowRouteFactor: scenario.SlowRouteFactor,
		indexByHost: map[string]int{}, attemptCounts: make([]uint64, scenario.CallCount),
	}
	for i, server := range scenario.Servers {
		host := fmt.Sprintf("server-%d.test", i)
		t.indexByHost[host] = i
		t.baseURLs = append(t.baseURLs, "http://"+host)
		t.servers = append(t.servers, serverState{Server: server})
	}
	return t
}

func (t *transport) getElapsed() time.Duration { return time.Since(t.start) }

// RoundTrip sends req to the server that its URL names.
func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	ctx := req.Context()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	index, ok := t.indexByHost[req.URL.Host]
	if !ok {
		return nil, fmt.Errorf("retrysim: no server has host %q; the client must send to one of %v", req.URL.Host, t.baseURLs)
	}
	callIndex, err := strconv.Atoi(req.URL.RawQuery)
	if err != nil || callIndex < 0 || callIndex >= len(t.attemptCounts) {
		return nil, fmt.Errorf("retrysim: query %q is not the index of a call; the client must keep the request's query", req.URL.RawQuery)
	}
	server, rng := &t.servers[index], t.newAttemptRNG(callIndex)
	behavior, latency := t.startRequest(server, req.URL.Path, rng)
	timer := time.NewTimer(latency)
	defer timer.Stop()
	select {
	case <-timer.C:
		return &http.Response{StatusCode: t.finishRequest(server, behavior, rng), Header: http.Header{}, Body: http.NoBody, Request: req}, nil
	case <-ctx.Done():
		t.cancelRequest(server)
		return nil, ctx.Err()
	}
}

// newAttemptRNG returns the random samples of a call's next attempt. They are the same
// for every client, so sampling noise doesn't affect a comparison of two clients.
func (t *transport) newAttemptRNG(callIndex int) *rand.Rand {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.attemptCounts[callIndex]++
	return rand.New(rand.NewPCG(t.seed<<32+t.attemptCounts[callIndex], uint64(callIndex)))
}

// startRequest counts a request as active, and returns how the server handles it.
func (t *transport) startRequest(server *serverState, path string, rng *rand.Rand) (*Behavior, time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := t.getElapsed()
	second := int(now / time.Second)
	for len(server.requestsPerSecond) <= second {
		server.requestsPerSecond = append(server.requestsPerSecond, 0)
	}
	server.requestsPerSecond[second]++
	server.activeCount++

	routeCost := 1.0
	if path == slowRoute {
		routeCost = t.slowRouteFactor
	}
	behavior := server.getBehavior(now)
	return behavior, behavior.computeLatency(server.activeCount, routeCost, rng.NormFloat64())
}

// finishRequest ends an active request, and returns the status of its response.
func (t *transport) finishRequest(server *serverState, behavior *Behavior, rng *rand.Rand) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	isOverloaded := behavior.OverloadStatus != 0 && server.activeCount > behavior.Capacity
	server.activeCount--
	t.responseCount++
	switch {
	case isOverloaded:
		return behavior.OverloadStatus
	case rng.Float64() < behavior.ErrorRate:
		return behavior.ErrorStatus
	default:
		return http.StatusOK
	}
}

func (t *transport) cancelRequest(server *serverState) {
	t.mu.Lock()
	defer t.mu.Unlock()
	server.activeCount--
}

func (t *transport) getCounts() (responseCount int, requestsPerSecond [][]int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, server := range t.servers {
		requestsPerSecond = append(requestsPerSecond, server.requestsPerSecond)
	}
	return t.responseCount, requestsPerSecond
}

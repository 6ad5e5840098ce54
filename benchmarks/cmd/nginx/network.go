package main

import (
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// A timedTransport notes how long each attempt takes.
type timedTransport struct {
	http.Transport

	mu   sync.Mutex
	took []time.Duration
}

func (t *timedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	began := time.Now()
	resp, err := t.Transport.RoundTrip(req)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.took = append(t.took, time.Since(began))
	return resp, err
}

// A replayedNetwork gives the model the latencies that were measured, in order. A
// client whose backoff has no jitter is very sensitive to them, since nothing else
// keeps its workers from all retrying at the same instant.
type replayedNetwork struct {
	server     http.RoundTripper
	roundTrips []time.Duration
	sent       atomic.Int64
}

func (n *replayedNetwork) RoundTrip(req *http.Request) (*http.Response, error) {
	eachWay := n.roundTrips[int(n.sent.Add(1)-1)%len(n.roundTrips)] / 2
	time.Sleep(eachWay)
	resp, err := n.server.RoundTrip(req)
	time.Sleep(eachWay)
	return resp, err
}

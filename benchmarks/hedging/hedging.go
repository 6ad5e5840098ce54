// Package hedging runs HTTP clients that hedge against a service with slow
// responses. It runs on whichever clock its caller has.
package hedging

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
)

// A Result is what the callers and the service saw of one phase.
type Result struct {
	// Latencies has that of every call, in order of length.
	Latencies []time.Duration
	// Extra is the requests beyond one for each call, as a share of the calls.
	Extra float64
}

// Quantile returns the latency that a share q of the calls were below.
func (r Result) Quantile(q float64) time.Duration {
	return r.Latencies[int(q*float64(len(r.Latencies)))]
}

// A Load is a number of calls that arrive at a steady rate.
type Load struct {
	Calls     int
	PerSecond float64
}

// Run sends the load through one new client, once for each of the phases.
func Run(client scenario.Client, load Load, seed uint64, phases ...Shape) ([]Result, error) {
	s := &service{rng: rand.New(rand.NewPCG(seed, 0))}
	transport := client.New(s)
	var results []Result
	for _, shape := range phases {
		s.setShape(shape)
		latencies, err := send(transport, load)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", client.Name, err)
		}
		slices.Sort(latencies)
		results = append(results, Result{latencies, float64(s.getRequestCount())/float64(load.Calls) - 1})
	}
	return results, nil
}

// send makes the calls, and returns how long each took.
func send(transport http.RoundTripper, load Load) ([]time.Duration, error) {
	latencies, errs := make([]time.Duration, load.Calls), make([]error, load.Calls)
	arrivals := time.NewTicker(time.Duration(float64(time.Second) / load.PerSecond))
	defer arrivals.Stop()
	var calls sync.WaitGroup
	for i := range load.Calls {
		<-arrivals.C
		calls.Go(func() {
			began := time.Now()
			errs[i] = get(transport)
			latencies[i] = time.Since(began)
		})
	}
	calls.Wait()
	return latencies, errors.Join(errs...)
}

func get(transport http.RoundTripper) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://service.test/", nil)
	if err != nil {
		return err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// A service responds to every request, after a random latency.
type service struct {
	mu       sync.Mutex
	rng      *rand.Rand
	shape    Shape
	requests int
}

func (s *service) setShape(shape Shape) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shape, s.requests = shape, 0
}

func (s *service) getRequestCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requests
}

func (s *service) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	s.requests++
	latency := s.shape.draw(s.rng)
	s.mu.Unlock()
	select {
	case <-time.After(latency):
		return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody, Request: req}, nil
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
}

package cluster

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A ClientFactory returns a client that sends requests for [Host] to baseURLs,
// through base. A client that is an io.Closer is closed after the last call.
type ClientFactory = func(base http.RoundTripper, baseURLs []string) http.RoundTripper

// A Result holds the measurements of one simulation.
type Result struct {
	// SuccessPercent is the percentage of calls that got status 200 before the cutoff.
	SuccessPercent float64
	// MeanLatency and P99Latency cover all calls. An unfinished call ends at the cutoff.
	MeanLatency, P99Latency time.Duration
	// MeanSuccessLatency covers only the successful calls, so fast failures don't lower it.
	MeanSuccessLatency time.Duration
	// Duration is the time at which the last call ended.
	Duration time.Duration
	// ResponseCount is the number of responses from all servers.
	ResponseCount int
	// RequestsPerSecond[i][s] is the number of requests that server i received in
	// second s. A server's slice ends with its last request.
	RequestsPerSecond [][]int
}

// A callResult is how one call ended.
type callResult struct {
	latency   time.Duration
	succeeded bool
}

// Run simulates the scenario in a new synctest bubble. The seed determines each
// call's client and route and the servers' random samples, but not a client's own
// random choices. Several goroutines may call Run at once.
func (s Scenario) Run(t *testing.T, newClient ClientFactory, seed uint64) (result Result) {
	t.Helper()
	synctest.Test(t, func(*testing.T) { result = s.simulate(newClient, seed) })
	return result
}

func (s Scenario) simulate(newClient ClientFactory, seed uint64) Result {
	servers := newTransport(s, seed)
	clients := make([]http.RoundTripper, max(s.ClientCount, 1))
	for i := range clients {
		clients[i] = newClient(servers, slices.Clone(servers.baseURLs))
		if closer, ok := clients[i].(io.Closer); ok {
			defer closer.Close()
		}
	}

	// The cutoff is a cancellation, because a client could plan for a deadline.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(s.Cutoff, cancel).Stop()

	rng := rand.New(rand.NewPCG(seed, 1))
	calls := make([]callResult, s.CallCount)
	// Idle workers are reused, because growing a new goroutine's stack costs as much as a call.
	jobs := make(chan func())
	var workers sync.WaitGroup
	for i := range calls {
		time.Sleep(time.Duration(float64(i)/s.Rate*float64(time.Second)) - servers.getElapsed())
		client, path := clients[rng.IntN(len(clients))], "/"
		if rng.Float64() < s.SlowRouteShare {
			path = slowRoute
		}
		job := func() { calls[i] = sendCall(ctx, client, s.Method, path, i) }
		select {
		case jobs <- job:
		default:
			workers.Go(func() {
				job()
				for next := range jobs {
					next()
				}
			})
		}
	}
	close(jobs)
	workers.Wait()

	result := summarizeCalls(calls)
	result.Duration = servers.getElapsed()
	result.ResponseCount, result.RequestsPerSecond = servers.getCounts()
	return result
}

func sendCall(ctx context.Context, client http.RoundTripper, method, path string, index int) callResult {
	start := time.Now()
	target := url.URL{Scheme: "http", Host: Host, Path: path, RawQuery: strconv.Itoa(index)}
	req := http.Request{Method: method, Header: http.Header{}, URL: &target}
	resp, err := client.RoundTrip(req.WithContext(ctx))
	if err == nil && resp.Body != nil {
		_ = resp.Body.Close()
	}
	return callResult{latency: time.Since(start), succeeded: err == nil && resp.StatusCode == http.StatusOK}
}

func summarizeCalls(calls []callResult) Result {
	var (
		latencies           []time.Duration
		total, successTotal time.Duration
		successCount        int
	)
	for _, call := range calls {
		latencies = append(latencies, call.latency)
		total += call.latency
		if call.succeeded {
			successTotal += call.latency
			successCount++
		}
	}
	slices.Sort(latencies)
	return Result{
		SuccessPercent:     100 * float64(successCount) / float64(len(calls)),
		MeanLatency:        total / time.Duration(len(calls)),
		P99Latency:         latencies[len(calls)*99/100],
		MeanSuccessLatency: successTotal / time.Duration(max(successCount, 1)),
	}
}

package retrysim

import (
	"net/http"
	"testing"
	"time"

	"github.com/retry/retry/retrysim/internal/cluster"
)

// EndpointHost is the logical host of every request in [RunEndpoints].
const EndpointHost = cluster.Host

// An EndpointResult holds the measurements of [RunEndpoints].
type EndpointResult struct {
	// Success is the fraction of the calls that got status 200, from 0 to 1.
	Success float64
	// MeanLatency and P99Latency cover all calls, including those that failed.
	MeanLatency, P99Latency time.Duration
	// Responses is the number of responses from all servers.
	Responses int
}

// EndpointScenarios returns the names that [RunEndpoints] takes. The scenarios are
// from the simulation in github.com/palantir/dialogue:
//
//   - "uneven": three servers take 600ms, 800ms and 1s.
//   - "fast 503": one of two servers returns 503 at once for 57s.
//   - "fast 400": one of two servers returns 400 quickly for 27s.
//   - "short outage": one of two servers returns 500 at once for 20s.
//   - "slowdown": one of two servers takes 10s in place of 60ms for 7s.
//   - "unresponsive": one of two servers stops responding.
//   - "overload": three servers get several times the load that they can serve, and return 500.
//   - "spike": 1,000 calls arrive together at two servers that each return 429 above 100.
//
// The calls of "overload" are GETs. The others are POSTs that may be resent after 429 or 503.
func EndpointScenarios() []string { return cluster.ListNames() }

// RunEndpoints simulates one of the [EndpointScenarios], in which a service has
// several servers. It calls newClient once for each client. That client must send
// requests for [EndpointHost] through base, to one of baseURLs, with the same path and
// query. If it is an io.Closer, it is closed after the last call.
//
// The seed assigns calls to clients. An unknown scenario fails the test. The rules
// of [Play] for synctest bubbles, contexts and goroutines apply.
func RunEndpoints(t *testing.T, scenario string, newClient func(base http.RoundTripper, baseURLs []string) http.RoundTripper, seed uint64) EndpointResult {
	t.Helper()
	found, err := cluster.FindScenario(scenario)
	if err != nil {
		t.Fatal("retrysim:", err)
	}
	if newClient == nil {
		t.Fatal("retrysim: newClient is nil")
	}
	result := found.Run(t, newClient, seed)
	return EndpointResult{
		Success:     result.SuccessPercent / 100,
		MeanLatency: result.MeanLatency, P99Latency: result.P99Latency,
		Responses: result.ResponseCount,
	}
}

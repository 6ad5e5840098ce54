package overload_test

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim/benchmarks/endpoints"
	"github.com/retry/retry/retrysim/benchmarks/overload"
	"github.com/retry/retry/retrysim/internal/cluster"
)

func TestLimiter_ReachesTargetAtQueueingServer(t *testing.T) {
	t.Parallel()
	defaults := overload.Client{New: func(base http.RoundTripper, attemptTimeout time.Duration) *retryhttp.Transport {
		return &retryhttp.Transport{Base: base, LimitConcurrency: true, Policy: retry.Policy{AttemptTimeout: attemptTimeout}}
	}}
	for seed := range uint64(2) {
		result := overload.Queueing.Run(t, defaults, seed)
		assert.GreaterOrEqual(t, result.SuccessPercent, 100.0)
		assert.LessOrEqual(t, result.Duration.Seconds(), 1.05*500)
		assert.LessOrEqual(t, result.AttemptsPerCall, 1.02)
	}
}

func TestLimiter_ReachesTargetsWithEndpoints(t *testing.T) {
	t.Parallel()
	for name, target := range map[string]struct {
		meanSeconds   float64
		responseCount int
	}{"overload": {160, 11_000}, "spike": {1, 1_150}} {
		scenario, err := cluster.FindScenario(name)
		require.NoError(t, err)
		// The clients' random choices aren't seeded, so the targets are for the median of three runs.
		var meanSeconds []float64
		var responseCounts []int
		for seed := range uint64(3) {
			result := scenario.Run(t, endpoints.LimitedBalancer.New, seed)
			assert.GreaterOrEqual(t, result.SuccessPercent, 100.0, name)
			meanSeconds, responseCounts = append(meanSeconds, result.MeanLatency.Seconds()), append(responseCounts, result.ResponseCount)
		}
		slices.Sort(meanSeconds)
		slices.Sort(responseCounts)
		assert.LessOrEqual(t, meanSeconds[1], target.meanSeconds, name)
		assert.LessOrEqual(t, responseCounts[1], target.responseCount, name)
	}
}

func TestLimiter_FailingEndpointAddsNoLatency(t *testing.T) {
	t.Parallel()
	// The two healthy servers run at 80% of their capacity.
	healthy := cluster.Server{Latency: 100 * time.Millisecond, Capacity: 25, OverloadStatus: http.StatusServiceUnavailable}
	failing := cluster.Server{Latency: time.Millisecond, ErrorRate: 1, ErrorStatus: http.StatusInternalServerError}
	scenario := cluster.Scenario{
		CallCount: 12_000, Rate: 400, ClientCount: 2, Method: http.MethodGet, Cutoff: time.Minute,
		Servers: []cluster.Server{healthy, failing, healthy},
	}
	limited, unlimited := scenario.Run(t, endpoints.LimitedBalancer.New, 1), scenario.Run(t, endpoints.Balancer.New, 1)
	assert.GreaterOrEqual(t, limited.SuccessPercent, 100.0)
	assert.LessOrEqual(t, limited.MeanLatency.Seconds(), 1.1*unlimited.MeanLatency.Seconds())
}

func TestLimiter_AddsLittleLatencyToHealthyService(t *testing.T) {
	for _, scenario := range overload.Healthy {
		t.Run(scenario.Name, func(t *testing.T) {
			t.Parallel()
			scenario.CallCount, scenario.Rate, scenario.WarmUpCount = 10_000, 100, 4_000
			limited, unlimited := scenario.Run(t, overload.Limited, 1), scenario.Run(t, overload.Unlimited, 1)
			assert.LessOrEqual(t, limited.MeanLatency.Seconds(), 1.1*unlimited.MeanLatency.Seconds())
		})
	}
}

func TestPeers_PreventTimeouts(t *testing.T) {
	t.Parallel()
	scenario := overload.Queueing
	scenario.CallCount = 1000
	for _, client := range overload.Clients {
		result := scenario.Run(t, client, 1)
		assert.Equal(t, client.Name == overload.Unlimited.Name, result.AttemptsPerCall > 1, client.Name)
	}
}

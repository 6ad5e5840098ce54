package endpoints_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retrysim/benchmarks/endpoints"
	"github.com/retry/retry/retrysim/internal/cluster"
)

func TestBalancer_ReachesTargets(t *testing.T) {
	for name, target := range map[string]struct {
		successPercent, meanSeconds float64
		responseCount               int
	}{
		"uneven":       {100, 0.75, 13_200},
		"fast 503":     {100, 0.121, 45_120},
		"fast 400":     {95.5, 0.121, 6_000},
		"short outage": {99.2, 2.1, 1_600},
		"slowdown":     {100, 0.14, 4_000},
		"unresponsive": {94.5, math.Inf(1), 2_000},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario, err := cluster.FindScenario(name)
			require.NoError(t, err)
			for seed := range uint64(2) {
				result := scenario.Run(t, endpoints.Balancer.New, seed)
				assert.GreaterOrEqual(t, result.SuccessPercent, target.successPercent)
				assert.LessOrEqual(t, result.MeanLatency.Seconds(), target.meanSeconds)
				assert.LessOrEqual(t, result.ResponseCount, target.responseCount)
			}
		})
	}
}

func TestBalancer_DoesNotLoseToRoundRobin(t *testing.T) {
	// In the last seed, 7% errors on one of two servers must not saturate the other.
	for _, seed := range []uint64{0, 1, 2, 3, 4, 5, 5536} {
		c := endpoints.CompareClients(t, endpoints.GenerateScenario(seed), seed)
		assert.False(t, c.IsLoss(), "%s: success gain %.1f, latency ratio %.2f", c.Scenario.Name, c.GetSuccessGain(), c.GetLatencyRatio())
	}
}

func TestComparison_IsLoss(t *testing.T) {
	roundRobin := cluster.Result{SuccessPercent: 50, MeanLatency: time.Second}
	for name, row := range map[string]struct {
		balancer cluster.Result
		expected bool
	}{
		"equal time per success":       {cluster.Result{SuccessPercent: 100, MeanLatency: 2 * time.Second}, false},
		"more successes, but too slow": {cluster.Result{SuccessPercent: 100, MeanLatency: 3 * time.Second}, true},
		"faster, but fewer successes":  {cluster.Result{SuccessPercent: 48, MeanLatency: time.Millisecond}, true},
	} {
		c := endpoints.Comparison{Balancer: row.balancer, RoundRobin: roundRobin}
		assert.Equal(t, row.expected, c.IsLoss(), name)
	}
}

func TestResty_ResendsAfter503(t *testing.T) {
	scenario, err := cluster.FindScenario("fast 503")
	require.NoError(t, err)
	scenario.CallCount = 2000
	for _, client := range []endpoints.Client{endpoints.RestyRoundRobin, endpoints.RestyWeighted} {
		result := scenario.Run(t, client.New, 1)
		assert.Greater(t, result.SuccessPercent, 99.5, client.Name)
		assert.Greater(t, result.ResponseCount, scenario.CallCount, client.Name)
	}
}

package cluster

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The expected values follow from each scenario's definition: round robin sends
// half of the calls during a phase to the failing server.
func TestCatalog_RoundRobinResults(t *testing.T) {
	for name, expected := range map[string]struct{ successPercent, meanSeconds float64 }{
		"uneven":       {100, 0.8},
		"fast 400":     {77.5, 0.0975},
		"short outage": {87.5, 1.75},
		"unresponsive": {65, 0.65*0.6 + 0.35*23.5},
	} {
		scenario, err := FindScenario(name)
		require.NoError(t, err)
		result := scenario.Run(t, NewRoundRobin, 1)
		assert.InDelta(t, expected.successPercent, result.SuccessPercent, 0.3, name)
		assert.InEpsilon(t, expected.meanSeconds, result.MeanLatency.Seconds(), 0.01, name)
	}
}

func TestScenario_CapacityIsCheckedOnCompletion(t *testing.T) {
	scenario, err := FindScenario("spike")
	require.NoError(t, err)
	result := scenario.Run(t, NewRoundRobin, 1)
	assert.InDelta(t, 20, result.SuccessPercent, 0.01, "only the last 100 requests of each server succeed")
	assert.Equal(t, 1000, result.ResponseCount)
	assert.Equal(t, [][]int{{500}, {500}}, result.RequestsPerSecond)
}

func TestScenario_SlowRoute(t *testing.T) {
	scenario := Scenario{
		CallCount: 1000, Rate: 100, Cutoff: time.Minute, SlowRouteShare: 0.1, SlowRouteFactor: 11,
		Servers: []Server{{Latency: 10 * ms}},
	}
	result := scenario.Run(t, NewRoundRobin, 1)
	assert.InEpsilon(t, 0.02, result.MeanLatency.Seconds(), 0.1)
	assert.Equal(t, 110*ms, result.P99Latency)
}

func TestScenario_LogicalHostIsNotAServer(t *testing.T) {
	scenario := Scenario{CallCount: 10, Rate: 10, Cutoff: time.Minute, Servers: []Server{{Latency: ms}}}
	result := scenario.Run(t, func(base http.RoundTripper, _ []string) http.RoundTripper { return base }, 1)
	assert.Zero(t, result.SuccessPercent)
	assert.Zero(t, result.ResponseCount)
}

func TestBehavior_Ramp(t *testing.T) {
	behavior := Behavior{Latency: 60 * ms, RampLimit: 60}
	for activeCount, expected := range map[int]time.Duration{30: 90 * ms, 60: 120 * ms, 61: 300 * ms} {
		assert.Equal(t, expected, behavior.computeLatency(activeCount, 1, 0))
	}
}

func TestFindScenario_UnknownName(t *testing.T) {
	_, err := FindScenario("meteor")
	assert.ErrorContains(t, err, `unknown scenario "meteor"; the scenarios are uneven, fast 503`)
}

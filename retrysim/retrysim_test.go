package retrysim

import (
	"math"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func noRetries(base http.RoundTripper) http.RoundTripper { return base }

func newClientWithoutBudget(policy retry.Policy) func(http.RoundTripper) http.RoundTripper {
	return func(base http.RoundTripper) http.RoundTripper {
		return &retryhttp.Transport{Base: base, Policy: policy, DisableBudget: true}
	}
}

func TestPlay_FaultIsIndependentOfSize(t *testing.T) {
	// The least and the most success that a plain transport can have.
	expected := map[string][2]float64{
		"flaky": {0.6, 0.8}, "blip": {0, 0}, "outage": {0, 0},
		"overload": {0.55, 0.95}, "restart": {0.8, 0.9}, "rate limit": {0.001, 0.45},
	}
	require.Len(t, Scenarios(), len(expected))
	for _, scenario := range Scenarios() {
		for _, options := range []Options{
			{}, {Rate: 0.1}, {Rate: 1, Clients: 1000}, {Rate: 10, Latency: time.Millisecond}, {Rate: 10, Latency: 10 * time.Second},
		} {
			actual := Play(t, scenario, noRetries, options)
			assert.GreaterOrEqual(t, actual.Success, expected[scenario][0], "%s, %+v", scenario, options)
			assert.LessOrEqual(t, actual.Success, expected[scenario][1], "%s, %+v", scenario, options)
			assert.Less(t, actual.Recovery, 15*time.Second, "%s, %+v", scenario, options)
			assert.Equal(t, scenario == "rate limit", actual.Finish > 0, "%s, %+v", scenario, options)
		}
	}
}

func TestPlay_ResultOfKnownPolicy(t *testing.T) {
	actual := Play(t, "outage", newClientWithoutBudget(retry.Policy{Schedule: retry.Constant(3 * time.Second).Limit(2)}), Options{Rate: 20})
	const wholeRun = 6*time.Second + 60*time.Millisecond
	assert.InDelta(t, 0.1, actual.Success, 0.005, "the calls of the last 6s")
	assert.InDelta(t, 2.95, actual.Attempts, 0.01)
	assert.Equal(t, wholeRun, actual.MedianWait)
	assert.Equal(t, wholeRun, actual.P99Wait)
	assert.Equal(t, wholeRun, actual.FailureWait)
	assert.InDelta(t, 1, actual.Load[0], 0)
	assert.InDelta(t, 3, actual.Load[30], 0.15)
	assert.InDelta(t, 1, actual.Load[70], 0)
	assert.Zero(t, actual.Recovery)
	assert.False(t, actual.Storm)
}

func TestPlay_UnlimitedPolicyTerminates(t *testing.T) {
	slow := Play(t, "overload", newClientWithoutBudget(retry.Policy{Schedule: retry.Constant(10 * time.Second)}), Options{Rate: 5})
	assert.Equal(t, Never, slow.Recovery)
	assert.False(t, slow.Storm)

	noDelay := Play(t, "outage", newClientWithoutBudget(retry.Policy{Schedule: retry.Constant(0)}), Options{Rate: 5})
	assert.True(t, noDelay.Storm)
	assert.Greater(t, slices.Max(noDelay.Load), 100.0)
}

func TestPlay_ClientTimeoutIsFailure(t *testing.T) {
	policy := retry.Policy{Schedule: retry.Steps(), AttemptTimeout: 500 * time.Millisecond}
	shortTimeout := Play(t, "overload", newClientWithoutBudget(policy), Options{Rate: 20})
	plain := Play(t, "overload", noRetries, Options{Rate: 20})
	assert.Greater(t, shortTimeout.Recovery, plain.Recovery+3*time.Second)
}

func TestOptions_ErrorNamesLimit(t *testing.T) {
	for expected, options := range map[string]Options{
		"the rate must be from 0.1 to 2000 calls a second, not 1e+06": {Rate: 1e6},
		"the rate must be from 0.1 to 2000 calls a second, not NaN":   {Rate: math.NaN()},
		"the number of clients must be from 1 to 1000, not -1":        {Clients: -1},
		"the latency must be from 1ms to 10s, not 20ns":               {Latency: 20},
	} {
		_, err := options.buildScenario("flaky")
		require.EqualError(t, err, expected)
	}
	_, err := Options{}.buildScenario("flakey")
	require.EqualError(t, err, `unknown scenario "flakey"; the scenarios are flaky, blip, outage, overload, restart, rate limit`)
}

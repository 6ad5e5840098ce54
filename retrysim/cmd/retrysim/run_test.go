package main

import (
	"encoding/json"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retrysim"
)

func runJSON(t *testing.T, args ...string) (r jsonReport) {
	t.Helper()
	out := executeSuccessfully(t, append([]string{"run", "-json", "-rate", "10"}, args...)...)
	require.NoError(t, json.Unmarshal([]byte(out), &r))
	return r
}

func TestRun_PrintsEveryScenario(t *testing.T) {
	out := executeSuccessfully(t, "run", "-rate", "5", "Constant(1s).Limit(0)")
	for _, name := range retrysim.Scenarios() {
		assert.Regexp(t, "\n"+name+" +yours .*\n +no retries .*\n +default ", out)
	}
	assert.Contains(t, out, "no worse than no retries")
	assert.Contains(t, out, "the servers are models")
}

func TestRun_WarnsOfRegressions(t *testing.T) {
	out := executeSuccessfully(t, "run", "Constant(1s).Limit(4)", "-no-budget", "-rate", "10", "-scenario", "overload")
	assert.Contains(t, out, "with no retry budget")
	assert.Regexp(t, `overload: \S+% of calls succeed, against \S+% with no retries`, out)
	assert.Regexp(t, `overload: the server never recovers. With no retries it recovers in \d+s`, out)
}

func TestRun_StopsRetryStorm(t *testing.T) {
	out := executeSuccessfully(t, "run", "Constant(0)", "-no-budget", "-rate", "5", "-scenario", "outage")
	assert.Regexp(t, `yours +storm +- `, out)
	assert.Contains(t, out, "outage: it causes a retry storm")
}

func TestRun_BudgetIsEnabledByDefault(t *testing.T) {
	const schedule = "Constant(1s).Limit(4)"
	assert.Less(t, runJSON(t, "-scenario", "outage", schedule).Scenarios[0].User.Attempts, 2.0)
	assert.Greater(t, runJSON(t, "-scenario", "outage", "-no-budget", schedule).Scenarios[0].User.Attempts, 4.5)
}

func TestRun_JSONOutput(t *testing.T) {
	r := runJSON(t, "-scenario", "overload", "-no-budget", "-clients", "3", "-latency", "50ms", "-seed", "7", "Constant(1s).Limit(4)")
	comparison := r.Scenarios[0]
	assert.Nil(t, comparison.User.Recovery)
	assert.NotNil(t, comparison.NoRetries.Recovery)
	assert.InDelta(t, 1, comparison.NoRetries.Load[30], 0)
	assert.Len(t, r.Warnings, 2)
	r.Scenarios, r.Warnings = nil, nil
	assert.Equal(t, jsonReport{Policy: "Constant(1s).Limit(4), with no retry budget", Rate: 10, Clients: 3, Latency: 0.05, Seed: 7}, r)
}

func TestRun_SeedAndLatencyFlags(t *testing.T) {
	plain := func(args ...string) jsonResult {
		return runJSON(t, append(args, "-scenario", "flaky", "Steps()")...).Scenarios[0].NoRetries
	}
	first := plain("-seed", "1")
	assert.Equal(t, first, plain("-seed", "1"))
	assert.NotEqual(t, first, plain("-seed", "2"))
	assert.InDelta(t, 0.3, plain("-latency", "300ms").MedianWait, 0)
}

func TestRun_ServiceFromSettingsFile(t *testing.T) {
	path := writeSettingsFile(t, `
services:
  "*":
    schedule: Constant(1s).Limit(2)
  budgeted:
    budget: {burst: 5}
  guarded:
    breaker: {store: redis}
  limited:
    limiter: {max: 50}
`)
	attempts := func(service string, flags ...string) float64 {
		args := append([]string{"-scenario", "outage", "-config", path, "-service", service}, flags...)
		return runJSON(t, args...).Scenarios[0].User.Attempts
	}
	assert.InDelta(t, 3, attempts("*", "-no-budget"), 0.1)
	assert.InDelta(t, 3, attempts("budgeted", "-no-budget"), 0.1)
	assert.Less(t, attempts("budgeted"), 1.5)
	assert.Less(t, attempts("guarded", "-no-budget"), 0.5, "an open breaker sends nothing")

	assert.Contains(t, runJSON(t, "-scenario", "blip", "-config", path, "-service", "limited").Policy, "with its limiter")

	misspelt := execute(t, "run", "-config", path, "-service", "gaurded")
	assert.Equal(t, 1, misspelt.status)
	assert.Contains(t, misspelt.stderr, `no service is named "gaurded"`)
}

func TestPlot_UsesOneScale(t *testing.T) {
	var out outputBuffer
	printPlot(&out, comparison{
		user:          retrysim.Result{Load: []float64{1, 2, 3, 1.5}},
		noRetries:     retrysim.Result{Load: []float64{1, 1, 1, 1}},
		defaultClient: retrysim.Result{Load: []float64{0.01, 0, 1}},
	})
	assert.Contains(t, out.String(), "from 0 to 3.0x the normal load")
	assert.Contains(t, out.String(), `
           │  █
           │ ██▄
     yours │████
           │
           │
no retries │████
           │
           │
   default │▁ █
           └────
            0s
`)
	for line := range strings.Lines(executeSuccessfully(t, "run", "-plot", "-rate", "5", "-scenario", "outage", "Constant(1m)")) {
		if strings.Contains(line, "│") {
			assert.LessOrEqual(t, len([]rune(line)), 80)
		}
	}
}

func TestProgress_PrintsOnlyAfterDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var shown strings.Builder
		p := startProgress(&shown, progressDelay)
		p.setStep("one")
		p.setStep("two")
		time.Sleep(2 * progressDelay)
		p.setStep("three")
		p.stop()
		assert.Equal(t, "two\nthree\n", shown.String())
	})
}

func TestFormatPercent_NeverRoundsUpTo100(t *testing.T) {
	assert.Equal(t, "99.9%", formatPercent(0.99999))
	assert.Equal(t, "100%", formatPercent(1))
}

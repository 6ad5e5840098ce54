// Package throttling holds the scenarios of workers at a rate limit, and the
// figures that a Throttle must reach in them.
package throttling

import (
	"fmt"
	"net/http"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

// Clients are the columns of the tables.
var Clients = []scenario.Client{scenario.Throttled, scenario.Ours, scenario.Retryablehttp}

// A Row is a scenario, with what a Throttle must reach in it, if anything.
type Row struct {
	scenario.Row
	// Ideal is how long the jobs take if the limit is never idle, or 0 if there is no limit.
	Ideal time.Duration
}

const (
	sec         = time.Second
	unavailable = http.StatusServiceUnavailable
	tooMany     = http.StatusTooManyRequests
)

// Rows are the scenarios. The limit is 20 a second, unless the name says otherwise.
var Rows = []Row{
	newTargetRow(model.Workers(50, 2000, 5, tooMany).WithRetryAfter(), 100*sec, 1.1, 108*sec),
	newTargetRow(model.Workers(50, 500, 1, unavailable), 25*sec, 1.2, 31*sec),
	newTargetRow(scenario.WithLatency(model.Workers(200, 2000, 5, tooMany), 2*sec), 102*sec, 1.2, 112*sec),
	newRow(model.Workers(5000, 5000, 5, tooMany).WithRetryAfter().WithName("5,000 calls at once, Retry-After"), 250*sec),
	newRow(newPerMinuteScenario(600, 3000), 240*sec),
	newRow(newPerMinuteScenario(600, 3000).WithRetryAfter(), 240*sec),
	newRow(newChangingScenario(20, 100, 6000), 84*sec),
	newRow(newChangingScenario(20, 100, 6000).WithRetryAfter(), 84*sec),
	newRow(newChangingScenario(100, 10, 4000), 130*sec),
	newRow(newChangingScenario(100, 10, 4000).WithRetryAfter(), 130*sec),
	newRow(model.Workers(50, 3000, 5, tooMany).WithClients(10), 150*sec),
	newRow(model.Workers(50, 3000, 5, tooMany).WithClients(10).WithRetryAfter(), 150*sec),
	newRow(withLimit(0.2, model.Workers(10, 200, 1, tooMany)), 995*sec),
	newRow(withLimit(5000, model.Workers(500, 50000, 100, tooMany)), 10*sec),
	newRow(newFailingScenario("no limit, down for the first 10s", 1, 10*sec), 0),
	newRow(newFailingScenario("no limit, flaky 5%", 0.05, model.Never), 0),
	newRow(newFailingScenario("no limit, flaky 20%", 0.2, model.Never), 0),
	newRow(newFailingScenario("no limit, flaky 50%", 0.5, model.Never), 0),
}

func newTargetRow(d model.Scenario, ideal time.Duration, attempts float64, finish time.Duration) Row {
	target := scenario.Target{Success: 100, Attempts: attempts, Finish: finish}
	return Row{scenario.Row{Scenario: d, Target: target}, ideal}
}

func newRow(d model.Scenario, ideal time.Duration) Row { return Row{scenario.Row{Scenario: d}, ideal} }

func withLimit(perSecond float64, d model.Scenario) model.Scenario {
	d.Callers.Rate = perSecond
	return d.WithName(fmt.Sprintf("%s, %v a second", d.Name, perSecond))
}

func newPerMinuteScenario(quota float64, jobs int) model.Scenario {
	d := withLimit(quota/60, model.Workers(50, jobs, 0, tooMany))
	d.Fault.Kind, d.Fault.Window = model.FixedWindow, time.Minute
	return d.WithName(fmt.Sprintf("%d jobs, %v in each minute", jobs, quota))
}

func newChangingScenario(before, after float64, jobs int) model.Scenario {
	d := withLimit(before, model.Workers(50, jobs, 5, tooMany))
	d.Fault.ChangesAt, d.Fault.LaterShare = 30*sec, after/before
	return d.WithName(fmt.Sprintf("%d jobs, %v a second and after 30s %v", jobs, before, after))
}

// newFailingScenario is 20 workers with 10,000 jobs of 100ms, at a service that fails a
// share of attempts with 503.
func newFailingScenario(name string, share float64, length time.Duration) model.Scenario {
	d := model.Workers(20, 10000, 0, unavailable).WithName(name)
	d.Server.Latency = 100 * time.Millisecond
	d.Fault = model.Fault{Kind: model.Fails, Share: share, Length: length}
	return d
}

// FormatCell returns the percent of jobs that succeeded, the attempts for each, and the time for all.
func FormatCell(r model.Result) string {
	return fmt.Sprintf("%.1f / %.2f in %s", r.Success, r.Attempts, format.Duration(r.Finish))
}

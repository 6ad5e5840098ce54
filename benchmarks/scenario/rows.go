package scenario

import (
	"fmt"
	"net/http"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
)

// A Row is a scenario, with the figures that our default must reach in it.
type Row struct {
	model.Scenario
	Target Target
}

// A Target is the least success and the most of everything else. A zero field asks nothing.
type Target struct {
	Success, Attempts float64
	Recovery, Finish  time.Duration
}

// ListMisses describes each part of the target that a result misses.
func (t Target) ListMisses(got model.Result) (misses []string) {
	if got.Success < t.Success {
		misses = append(misses, fmt.Sprintf("success under %v%%", t.Success))
	}
	if t.Attempts > 0 && got.Attempts > t.Attempts {
		misses = append(misses, fmt.Sprintf("attempts over %v", t.Attempts))
	}
	if t.Recovery > 0 && got.Recovery > t.Recovery {
		misses = append(misses, fmt.Sprintf("recovery over %v", t.Recovery))
	}
	if t.Finish > 0 && got.Finish > t.Finish {
		misses = append(misses, fmt.Sprintf("finish over %v", t.Finish))
	}
	return misses
}

const (
	sec         = time.Second
	unavailable = http.StatusServiceUnavailable
	tooMany     = http.StatusTooManyRequests
)

// Headline are the scenarios that the default is held to.
var Headline = []Row{
	{model.SingleCall(14 * sec), Target{Success: 99}},
	{model.Flaky(0.2), Target{Success: 99.9}},
	{model.Flaky(0.5), Target{Success: 99}},
	{model.Flaky(0.3).WithFaultLatency(sec), Target{Success: 97}},
	{model.Hanging(0.33), Target{Success: 99.5}},
	{model.BrokenEndpoint(), Target{Success: 89.5, Attempts: 2.2}},
	{model.Blip(19 * sec), Target{Success: 99, Attempts: 2.2}},
	{model.Blip(10 * sec).WithClients(100), Target{Success: 99, Attempts: 3.2}},
	{model.Outage(), Target{Success: 30, Attempts: 1.4}},
	{model.Outage().WithClients(100), Target{Success: 30, Attempts: 1.6}},
	{model.Outage().WithRate(1).WithChain(), Target{Success: 30, Attempts: 1.6}},
	{model.Overload(10 * sec), Target{Recovery: 15 * sec}},
	{model.Overload(10 * sec).WithClients(100), Target{Recovery: 15 * sec}},
	{model.Restart(), Target{Success: 92}},
	{model.Restart().WithClients(100), Target{Success: 92}},
	{model.Shedding(), Target{Success: 55}},
	{model.Workers(50, 2000, 5, unavailable), Target{Success: 98, Finish: 115 * sec}},
	{model.Workers(50, 2000, 5, tooMany).WithRetryAfter(), Target{Success: 98, Finish: 115 * sec}},
	{model.Workers(50, 500, 1, unavailable), Target{Success: 98, Finish: 45 * sec}},
	{model.Workers(5, 200, 1, tooMany), Target{Success: 99, Finish: 20 * sec}},
}

// More are further scenarios, which show where the headline figures stop holding.
var More = []Row{
	{Scenario: model.Flaky(0.05)},
	{Scenario: model.Flaky(0.3)},
	{Scenario: model.Flaky(0.4)},
	{Scenario: model.Flaky(0.7)},
	{Scenario: model.Blip(2 * sec)},
	{Scenario: model.Blip(6 * sec)},
	{Scenario: model.Blip(10 * sec)},
	{Scenario: model.Blip(13 * sec)},
	{Scenario: model.Blip(20 * sec)},
	{Scenario: model.Blip(2 * sec).WithFaultLatency(sec)},
	{Scenario: model.Overload(5 * sec)},
	{Scenario: model.Overload(30 * sec)},
	{Scenario: model.Overload(10 * sec).WithRetryAfter()},
	{Scenario: model.Overload(10 * sec).WithClients(300)},
	{Scenario: model.Restart().WithClients(10)},
	{Scenario: model.Restart().WithClients(40)},
	{Scenario: model.Restart().WithClients(300)},
	{Scenario: model.Blip(15 * sec).WithGroups(100)},
	{Scenario: WithLatency(model.Workers(200, 2000, 5, tooMany), 2*sec)},
	{Scenario: model.Batch(200)},
	{Scenario: model.Batch(1000)},
	{Scenario: model.Batch(2000)},
}

// WithLatency returns d with the given server latency.
func WithLatency(d model.Scenario, latency time.Duration) model.Scenario {
	d.Server.Latency = latency
	return d.WithName(fmt.Sprintf("%s, %v calls", d.Name, latency))
}

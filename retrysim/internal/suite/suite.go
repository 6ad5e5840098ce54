// Package suite holds the scenarios that retrysim offers by name, and the limits
// on their size. The package and the command share it.
package suite

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
)

// A Size is the traffic that a scenario runs with.
type Size struct {
	Rate    float64
	Clients int
	Latency time.Duration
}

// The default size, and the limits.
var (
	DefaultSize = Size{Rate: 100, Clients: 1, Latency: 20 * time.Millisecond}
	MinSize     = Size{Rate: 0.1, Clients: 1, Latency: time.Millisecond}
	MaxSize     = Size{Rate: 2000, Clients: 1000, Latency: 10 * time.Second}
)

// Check returns an error that names the limit, if s is past one.
func (s Size) Check() error {
	switch {
	case !(s.Rate >= MinSize.Rate && s.Rate <= MaxSize.Rate): // NaN too
		return fmt.Errorf("the rate must be from %v to %v calls a second, not %v", MinSize.Rate, MaxSize.Rate, s.Rate)
	case s.Clients < MinSize.Clients || s.Clients > MaxSize.Clients:
		return fmt.Errorf("the number of clients must be from %v to %v, not %v", MinSize.Clients, MaxSize.Clients, s.Clients)
	case s.Latency < MinSize.Latency || s.Latency > MaxSize.Latency:
		return fmt.Errorf("the latency must be from %v to %v, not %v", MinSize.Latency, MaxSize.Latency, s.Latency)
	default:
		return nil
	}
}

// An Entry is a scenario that can run at any size.
type Entry struct {
	Name string
	// Description is a one-line summary.
	Description string

	build func(Size) model.Scenario
}

// All are the scenarios, in the order in which they are shown.
var All = []Entry{
	{"flaky", "30% of attempts fail, at random", newStreamBuilder(model.Flaky(0.3))},
	{"blip", "every attempt fails for 10s", newStreamBuilder(model.Blip(10 * time.Second))},
	{"outage", "every attempt fails for 60s", newStreamBuilder(model.Outage())},
	{"overload", "a server with 25% spare capacity stalls for 10s, and its queue fills", newStreamBuilder(model.Overload(10 * time.Second))},
	{"restart", "a server with 25% spare capacity is down for 10s", newStreamBuilder(model.Restart())},
	{"rate limit", "workers share a batch of jobs, and get 429 beyond the rate", buildRateLimit},
}

// ListNames returns the names of All.
func ListNames() (names []string) {
	for _, s := range All {
		names = append(names, s.Name)
	}
	return names
}

// Find returns the scenario with this name.
func Find(name string) (Entry, error) {
	for _, s := range All {
		if s.Name == name {
			return s, nil
		}
	}
	return Entry{}, fmt.Errorf("unknown scenario %q; the scenarios are %s", name, strings.Join(ListNames(), ", "))
}

// BuildScenario returns the scenario at a size that has passed its Check.
func (s Entry) BuildScenario(size Size) model.Scenario {
	scenario := s.build(size)
	scenario.Callers.Clients, scenario.Server.Latency, scenario.Bounded = size.Clients, size.Latency, true
	return scenario
}

// newStreamBuilder resizes a scenario whose calls arrive at a steady rate.
func newStreamBuilder(original model.Scenario) func(Size) model.Scenario {
	return func(size Size) model.Scenario {
		scenario := original.WithRate(size.Rate)
		if scenario.Server.Timeout > 0 {
			// An attempt can queue for just as long, whatever the latency.
			scenario.Server.Timeout += size.Latency - original.Server.Latency
		}
		// Below one call a second, a single job would otherwise fill the queue.
		scenario.Server.Capacity /= min(size.Rate, 1)
		return scenario
	}
}

// buildRateLimit has more workers than the limit can serve, and 30s of work for them.
func buildRateLimit(size Size) model.Scenario {
	const workersPerCall, minWorkers, secondsOfWork = 2.5, 5, 30
	busy := size.Rate * max(size.Latency.Seconds(), 1) // the workers that it takes to reach the limit
	workers := max(int(math.Ceil(workersPerCall*busy)), minWorkers)
	jobs := max(int(secondsOfWork*size.Rate), 2*workers)
	burst := max(int(size.Rate/4), 1)
	scenario := model.Workers(workers, jobs, burst, http.StatusTooManyRequests).WithRetryAfter()
	scenario.Callers.Rate = size.Rate
	return scenario
}

package generated

import (
	"fmt"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/model"
)

// A Comparison is the result of every client in one scenario.
type Comparison struct {
	Seed     uint64
	Scenario model.Scenario
	// Results is indexed by client name.
	Results map[string]model.Result
}

// Compare runs the scenario of a seed with every client. It always runs ours, and
// reads the others' results from cache where it can.
func (g Generator) Compare(t *testing.T, seed uint64, cache *Cache) Comparison {
	t.Helper()
	c := Comparison{Seed: seed, Scenario: g.Generate(seed), Results: map[string]model.Result{}}
	for _, client := range scenario.Clients {
		run := func() model.Result {
			result := c.Scenario.Run(t, client.New, seed)
			result.Waits = nil // too large to keep for thousands of scenarios
			return result
		}
		if client.Name == scenario.Ours.Name {
			c.Results[client.Name] = run()
		} else {
			c.Results[client.Name] = cache.getOrRun(fmt.Sprint(g.Name, " ", seed, " ", client.Name), run)
		}
	}
	return c
}

// Ours is the result of our default.
func (c Comparison) Ours() model.Result { return c.Results[scenario.Ours.Name] }

// NoRetries is the result of a plain transport.
func (c Comparison) NoRetries() model.Result { return c.Results[scenario.NoRetries.Name] }

// BestPeer is the library with the most successes in this scenario.
func (c Comparison) BestPeer() (name string, result model.Result) {
	for _, peer := range scenario.Peers {
		if name == "" || c.Results[peer.Name].Success > result.Success {
			name, result = peer.Name, c.Results[peer.Name]
		}
	}
	return name, result
}

// ComputeRegression returns how many percentage points of success client is behind no retries.
func (c Comparison) ComputeRegression(client string) float64 {
	return c.NoRetries().Success - c.Results[client].Success
}

// ComputePeerGap returns how many percentage points of success client is behind the best peer.
func (c Comparison) ComputePeerGap(client string) float64 {
	_, best := c.BestPeer()
	return best.Success - c.Results[client].Success
}

// PreventsRecovery reports whether the server recovers with no retries, but not with client.
func (c Comparison) PreventsRecovery(client string) bool {
	return c.Results[client].Recovery == model.Never && c.NoRetries().Recovery != model.Never
}

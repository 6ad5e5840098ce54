package endpoints

import (
	"testing"

	"github.com/retry/retry/retrysim/internal/cluster"
)

// A Comparison is the results of Balancer and RoundRobin in one scenario.
type Comparison struct {
	Scenario             cluster.Scenario
	Balancer, RoundRobin cluster.Result
}

// CompareClients runs both clients in scenario, with the random samples of seed.
func CompareClients(t *testing.T, scenario cluster.Scenario, seed uint64) Comparison {
	t.Helper()
	return Comparison{scenario, scenario.Run(t, Balancer.New, seed), scenario.Run(t, RoundRobin.New, seed)}
}

// GetSuccessGain returns the balancer's lead in success, in percentage points.
func (c *Comparison) GetSuccessGain() float64 {
	return c.Balancer.SuccessPercent - c.RoundRobin.SuccessPercent
}

// GetLatencyRatio returns the balancer's time per success as a multiple of round robin's.
func (c *Comparison) GetLatencyRatio() float64 {
	return computeTimePerSuccess(&c.Balancer) / computeTimePerSuccess(&c.RoundRobin)
}

// computeTimePerSuccess returns the total latency of all calls, divided by the number of
// successes. It is the mean latency if every call succeeds. Fast failures would lower
// the mean of all calls, and the mean of the successes would omit calls that never end.
func computeTimePerSuccess(result *cluster.Result) float64 {
	return result.MeanLatency.Seconds() * 100 / result.SuccessPercent
}

// IsLoss reports whether the balancer is more than 1 point behind in success, or takes
// more than 10% more time per success.
func (c *Comparison) IsLoss() bool { return c.GetSuccessGain() < -1 || c.GetLatencyRatio() > 1.1 }

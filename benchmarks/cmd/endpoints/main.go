// Endpoints prints how clients balance calls over several servers, as Markdown tables.
package main

import (
	"flag"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/endpoints"
	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/cluster"
)

var (
	firstSeed      = flag.Uint64("seed", 1, "the first seed")
	runCount       = flag.Int("runs", 3, "runs of each of Dialogue's scenarios; a cell is their mean")
	generatedCount = flag.Int("generated", 0, "compare with round robin in this many generated scenarios instead")
)

// dialogueResults are the published results of palantir/dialogue at commit 6291a1d8,
// for its balanced strategy with limiters.
var dialogueResults = map[string]string{
	"uneven":       "100 / 0.786",
	"fast 503":     "100 / 0.120 / 45040",
	"fast 400":     "93.6",
	"short outage": "99.4 / 4.35",
	"slowdown":     "100 / 0.252",
	"unresponsive": "91.5",
	"overload":     "100 / 179 / 12003",
	"spike":        "100 / 1.58 / 1000",
}

func main() {
	scenario.Main(func(t *testing.T) {
		switch {
		case *runCount < 1 || *generatedCount < 0:
			t.Fatal("-runs must be at least 1, and -generated at least 0")
		case *generatedCount > 0:
			printGenerated(t)
		default:
			printCatalog(t)
		}
	})
}

func printCatalog(t *testing.T) {
	t.Helper()
	clients := []endpoints.Client{
		endpoints.Balancer, endpoints.LimitedBalancer, endpoints.RoundRobin, endpoints.RestyRoundRobin, endpoints.RestyWeighted,
	}
	header := []string{"Success % / mean seconds / responses", "Dialogue, as published"}
	for _, client := range clients {
		header = append(header, client.Name)
	}
	table.Header(header...)
	for _, spec := range cluster.Catalog {
		cells := make([]string, len(clients))
		scenario.RunParallel(len(clients), func(i int) { cells[i] = measureCell(t, spec, clients[i]) })
		table.Row(append([]string{spec.Name, dialogueResults[spec.Name]}, cells...)...)
	}
}

func measureCell(t *testing.T, spec cluster.Scenario, client endpoints.Client) string {
	t.Helper()
	var successPercent, meanSeconds, responseCount float64
	for run := range *runCount {
		result := spec.Run(t, client.New, *firstSeed+uint64(run))
		successPercent += result.SuccessPercent
		meanSeconds += result.MeanLatency.Seconds()
		responseCount += float64(result.ResponseCount)
	}
	n := float64(*runCount)
	seconds := strings.TrimSuffix(fmt.Sprintf("%#.3g", meanSeconds/n), ".")
	return fmt.Sprintf("%.1f / %s / %.0f", successPercent/n, seconds, responseCount/n)
}

func printGenerated(t *testing.T) {
	t.Helper()
	comparisons := make([]endpoints.Comparison, *generatedCount)
	scenario.RunParallel(len(comparisons), func(i int) {
		seed := *firstSeed + uint64(i)
		comparisons[i] = endpoints.CompareClients(t, endpoints.GenerateScenario(seed), seed)
	})

	var (
		losses                                     []endpoints.Comparison
		successGain, logLatency, logSuccessLatency float64
	)
	for _, c := range comparisons {
		successGain += c.GetSuccessGain()
		logLatency += math.Log(c.GetLatencyRatio())
		logSuccessLatency += math.Log(float64(c.Balancer.MeanSuccessLatency) / float64(c.RoundRobin.MeanSuccessLatency))
		if c.IsLoss() {
			losses = append(losses, c)
		}
	}
	n := float64(len(comparisons))
	table.Header("Scenarios", "Mean success gain", "Time per success, relative", "Latency of successes, relative", "Losses")
	table.Row(fmt.Sprint(n), fmt.Sprintf("%+.1f points", successGain/n), fmt.Sprintf("%.2f", math.Exp(logLatency/n)),
		fmt.Sprintf("%.2f", math.Exp(logSuccessLatency/n)), fmt.Sprint(len(losses)))
	if len(losses) > 0 {
		table.Header("Loss", "Success gain", "Time per success, relative", "Mean of 10 repeats with other samples")
	}
	for _, c := range losses {
		table.Row(c.Scenario.Name, fmt.Sprintf("%+.1f points", c.GetSuccessGain()), fmt.Sprintf("%.2f", c.GetLatencyRatio()), repeatComparison(t, c.Scenario))
	}
}

// repeatComparison shows whether a loss is systematic. With a heavy tail, it can depend
// on where a few very slow calls were sent.
func repeatComparison(t *testing.T, spec cluster.Scenario) string {
	t.Helper()
	const repeatCount, firstRepeatSeed = 10, 1 << 30
	var successGain, latencyRatio float64
	for i := range uint64(repeatCount) {
		c := endpoints.CompareClients(t, spec, firstRepeatSeed+i)
		successGain, latencyRatio = successGain+c.GetSuccessGain(), latencyRatio+c.GetLatencyRatio()
	}
	return fmt.Sprintf("%+.1f points, %.2f", successGain/repeatCount, latencyRatio/repeatCount)
}

// Overload compares concurrency limiters, as Markdown tables. A cell is the percent of
// calls that succeeded, the attempts for each, the time for all, and the p99 latency.
package main

import (
	"flag"
	"fmt"
	"math"
	"net/http"
	"slices"
	"testing"

	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/overload"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/cluster"
	"github.com/retry/retry/retrysim/internal/format"
)

var (
	firstSeed      = flag.Uint64("seed", 1, "the seed, or the first seed of -generated")
	generatedCount = flag.Int("generated", 0, "run this many generated scenarios instead")
	isVerbose      = flag.Bool("each", false, "with -generated, also print each scenario")
	usesHAProxy    = flag.Bool("haproxy", false, "run against haproxy on loopback instead, in real time")
)

func main() {
	scenario.Main(func(t *testing.T) {
		switch {
		case *generatedCount < 0 || *generatedCount == 1:
			t.Fatal("-generated must be at least 2")
		case *generatedCount > 0:
			printGenerated(t)
		case *usesHAProxy:
			printHAProxy(t)
		default:
			printHeader("Overloaded")
			printScenarios(t, overload.Overloaded)
			printDialogueScenario(t, "overload")
			printDialogueScenario(t, "spike")
			printHeader("Healthy")
			printScenarios(t, overload.Healthy)
		}
	})
}

func printHeader(title string) {
	cells := []string{title}
	for _, client := range overload.Clients {
		cells = append(cells, client.Name)
	}
	table.Header(cells...)
}

// measureClients returns a result for each of overload.Clients.
func measureClients(measure func(overload.Client) overload.Result) []overload.Result {
	results := make([]overload.Result, len(overload.Clients))
	scenario.RunParallel(len(results), func(i int) { results[i] = measure(overload.Clients[i]) })
	return results
}

func printRow(name string, results []overload.Result) {
	cells := []string{name}
	for _, r := range results {
		cells = append(cells, fmt.Sprintf("%.1f / %.2f / %s / %s", r.SuccessPercent, r.AttemptsPerCall, format.Duration(r.Duration), format.Duration(r.P99Latency)))
	}
	table.Row(cells...)
}

func printScenarios(t *testing.T, scenarios []overload.Scenario) {
	t.Helper()
	for _, s := range scenarios {
		printRow(s.Name, measureClients(func(client overload.Client) overload.Result { return s.Run(t, client, *firstSeed) }))
	}
}

// printDialogueScenario gives every client the same balancer, and a limit for each endpoint.
func printDialogueScenario(t *testing.T, name string) {
	t.Helper()
	s, err := cluster.FindScenario(name)
	if err != nil {
		t.Fatal(err)
	}
	printRow("Dialogue's "+name, measureClients(func(client overload.Client) overload.Result {
		r := s.Run(t, func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
			transport := client.New(base, 0)
			transport.Resolver = retryhttp.NewStaticResolver(cluster.Host, baseURLs...)
			return transport
		}, *firstSeed)
		return overload.Result{
			SuccessPercent: r.SuccessPercent, AttemptsPerCall: float64(r.ResponseCount) / float64(s.CallCount),
			Duration: r.Duration, P99Latency: r.P99Latency,
		}
	}))
}

func printGenerated(t *testing.T) {
	t.Helper()
	if *isVerbose {
		printHeader("Scenario")
	}
	var groups [2][][]overload.Result // overloaded and healthy
	for seed := *firstSeed; seed < *firstSeed+uint64(*generatedCount); seed++ {
		s := overload.GenerateScenario(seed)
		results := measureClients(func(client overload.Client) overload.Result { return s.Run(t, client, seed) })
		groups[seed%2] = append(groups[seed%2], results)
		if *isVerbose {
			printRow(fmt.Sprintf("%+v", s), results)
		}
	}
	getLatency := func(r overload.Result) float64 { return r.MeanLatency.Seconds() }
	getP99 := func(r overload.Result) float64 { return r.P99Latency.Seconds() }
	for i, title := range []string{"overloaded", "healthy"} {
		printHeader(fmt.Sprint(len(groups[i]), " ", title, " scenarios"))
		printMean("Failed calls, %", groups[i], func(r overload.Result) float64 { return 100 - r.SuccessPercent })
		printMean("Attempts for each call", groups[i], func(r overload.Result) float64 { return r.AttemptsPerCall })
		printRatio("Time to finish", groups[i], func(r overload.Result) float64 { return r.Duration.Seconds() })
		printRatio("Mean latency", groups[i], getLatency)
		printRatio("p99 latency", groups[i], getP99)
	}
}

func printMean(name string, runs [][]overload.Result, getValue func(overload.Result) float64) {
	cells := []string{name}
	for i := range overload.Clients {
		sum := 0.0
		for _, results := range runs {
			sum += getValue(results[i])
		}
		cells = append(cells, fmt.Sprintf("%.2f", sum/float64(len(runs))))
	}
	table.Row(cells...)
}

// printRatio prints the geometric mean and the maximum of each client's value, as a
// multiple of the value with no limiter.
func printRatio(name string, runs [][]overload.Result, getValue func(overload.Result) float64) {
	reference := slices.IndexFunc(overload.Clients, func(c overload.Client) bool { return c.Name == overload.Unlimited.Name })
	cells := []string{name + ", relative (worst)"}
	for i := range overload.Clients {
		var logSum, worst float64
		for _, results := range runs {
			ratio := getValue(results[i]) / getValue(results[reference])
			logSum, worst = logSum+math.Log(ratio), max(worst, ratio)
		}
		cells = append(cells, fmt.Sprintf("%.2f (%.2f)", math.Exp(logSum/float64(len(runs))), worst))
	}
	table.Row(cells...)
}

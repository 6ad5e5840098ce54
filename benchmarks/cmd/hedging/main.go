// Hedging prints what hedging does to tail latency and to load, as Markdown tables.
package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/retry/retry/retrysim/benchmarks/hedging"
	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
)

var (
	calls = flag.Int("calls", 10000, "calls in each phase")
	rate  = flag.Float64("rate", 250, "calls a second")
	seed  = flag.Uint64("seed", 1, "for the latencies")
	live  = flag.Bool("live", false, "run the first table alone, in real time and with hedgedhttp, which takes 80s")
)

func main() {
	scenario.Main(func(t *testing.T) {
		if *calls < 1 || !(*rate > 0 && *rate <= 1e6) {
			t.Fatal("-calls must be at least 1, and -rate above 0 and at most 1e6")
		}
		if *live {
			printSlowdown(t, append(slices.Clone(hedging.Clients), hedging.Hedgedhttp))
			return
		}
		synctest.Test(t, func(t *testing.T) {
			printSlowdown(t, hedging.Clients)
			printOtherShapes(t, hedging.Clients)
		})
	})
}

// runAll runs the clients side by side, and returns their results by phase.
func runAll(t *testing.T, clients []scenario.Client, phases ...hedging.Shape) [][]hedging.Result {
	t.Helper()
	load := hedging.Load{Calls: *calls, PerSecond: *rate}
	results, errs := make([][]hedging.Result, len(clients)), make([]error, len(clients))
	var runs sync.WaitGroup
	for i, client := range clients {
		runs.Go(func() { results[i], errs[i] = hedging.Run(client, load, *seed, phases...) })
	}
	runs.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	return results
}

func printSlowdown(t *testing.T, clients []scenario.Client) {
	t.Helper()
	table.Header(hedging.Baseline.Name, "Median", "p99", "p99.9", "Extra requests", "Extra once all take 200ms")
	for i, phases := range runAll(t, clients, hedging.Baseline, hedging.Slowed) {
		baseline, slowed := phases[0], phases[1]
		table.Row(clients[i].Name,
			format.Duration(baseline.Quantile(0.5)), format.Duration(baseline.Quantile(0.99)), format.Duration(baseline.Quantile(0.999)),
			extra(baseline), extra(slowed))
	}
}

func printOtherShapes(t *testing.T, clients []scenario.Client) {
	t.Helper()
	header := []string{"p99 / extra requests"}
	for _, client := range clients {
		header = append(header, client.Name)
	}
	table.Header(header...)
	for _, shape := range hedging.Others {
		cells := []string{shape.Name}
		for _, phases := range runAll(t, clients, shape) {
			result := phases[0]
			cells = append(cells, format.Duration(result.Quantile(0.99))+" / "+extra(result))
		}
		table.Row(cells...)
	}
}

func extra(r hedging.Result) string { return fmt.Sprintf("%.1f%%", 100*r.Extra) }

// Generated runs scenarios that are drawn at random, and prints how often and where
// our default is behind no retries and the best peer of each scenario.
package main

import (
	"flag"
	"fmt"
	"math"
	"regexp"
	"slices"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/generated"
	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
)

var (
	generatorName = flag.String("generator", generated.Faults.Name, "faults or traffic")
	maxRate       = flag.Float64("max-rate", math.Inf(1), "run only the scenarios with at most this many calls a second")
	from          = flag.Uint64("from", 1, "the first seed")
	to            = flag.Uint64("to", 200, "the last seed")
	pattern       = flag.String("match", "", "run only the scenarios whose descriptions match this regular expression")
	cachePath     = flag.String("peers", "", "a `file` that caches the other clients' results between runs")
	worstCount    = flag.Int("worst", 10, "how many of the worst scenarios to describe")
	shownSeed     = flag.Uint64("show", 0, "print the scenario of this `seed` second by second, and nothing else")
	client        = flag.String("client", scenario.Ours.Name, "the client that -show prints")
)

func main() {
	scenario.Main(func(t *testing.T) {
		index := slices.IndexFunc(generated.Generators, func(g generated.Generator) bool { return g.Name == *generatorName })
		if index < 0 {
			t.Fatalf("unknown -generator %q; expected faults or traffic", *generatorName)
		}
		generator := generated.Generators[index]
		if *shownSeed != 0 {
			printScenario(t, generator.Compare(t, *shownSeed, new(generated.Cache)))
			return
		}
		comparisons := runAll(t, generator, selectSeeds(t, generator))
		printClients(comparisons)
		printGroups(comparisons, "Kind", getKind)
		printGroups(comparisons, "Each client calls", describeClientRate)
		printWorst(comparisons, "Behind no retries", generated.Comparison.ComputeRegression)
		printWorst(comparisons, "Behind the best peer", generated.Comparison.ComputePeerGap)
	})
}

func selectSeeds(t *testing.T, generator generated.Generator) (seeds []uint64) {
	t.Helper()
	matcher, err := regexp.Compile(*pattern)
	if err != nil {
		t.Fatal(err)
	}
	for seed := *from; seed <= *to; seed++ {
		if spec := generator.Generate(seed); spec.Callers.Rate <= *maxRate && matcher.MatchString(generated.Describe(spec)) {
			seeds = append(seeds, seed)
		}
	}
	if len(seeds) == 0 {
		t.Fatal("no scenario matches -from, -to, -max-rate and -match")
	}
	return seeds
}

func runAll(t *testing.T, generator generated.Generator, seeds []uint64) []generated.Comparison {
	t.Helper()
	cache, err := generated.LoadCache(*cachePath)
	if err != nil {
		t.Fatal(err)
	}
	comparisons := make([]generated.Comparison, len(seeds))
	scenario.RunParallel(len(seeds), func(i int) { comparisons[i] = generator.Compare(t, seeds[i], cache) })
	if *cachePath != "" {
		if err := cache.Save(*cachePath); err != nil {
			t.Fatal(err)
		}
	}
	return comparisons
}

func printScenario(t *testing.T, c generated.Comparison) {
	t.Helper()
	shown, ok := c.Results[*client]
	if !ok {
		t.Fatalf("no client is named %q", *client)
	}
	fmt.Printf("Seed %d: %s\nCalls are measured for %s.\n", c.Seed, generated.Describe(c.Scenario), format.Duration(c.Scenario.MeasuredDuration))
	table.Header("Client", "Success % / attempts", "Recovery", "Peak load", "Wait, p99", "Last call ends")
	for _, each := range scenario.Clients {
		r := c.Results[each.Name]
		table.Row(each.Name, formatOutcome(r), format.Duration(r.Recovery), format.Load(r.Peak), format.Duration(r.P99Wait), format.Duration(r.Finish))
	}
	table.Timeline(*client, shown.Timeline)
}

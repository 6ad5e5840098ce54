package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/retry/retry/retrysim/benchmarks/generated"
	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

// The margins are in percentage points of success. A difference below smallMargin is
// within the noise of a scenario that has 300 calls.
const smallMargin, largeMargin = 5, 20

// A measure is how far a client is behind in one scenario.
type measure = func(c generated.Comparison, client string) float64

type sample []generated.Comparison

func formatOutcome(r model.Result) string { return fmt.Sprintf("%.1f / %.2f", r.Success, r.Attempts) }

// formatMean returns the mean success and attempts of the results that pick chooses.
func (s sample) formatMean(pick func(generated.Comparison) model.Result) string {
	var mean model.Result
	for _, c := range s {
		mean.Success += pick(c).Success / float64(len(s))
		mean.Attempts += pick(c).Attempts / float64(len(s))
	}
	return formatOutcome(mean)
}

// formatShare returns the percentage of the scenarios for which holds is true.
func (s sample) formatShare(holds func(generated.Comparison) bool) string {
	n := 0.0
	for _, c := range s {
		if holds(c) {
			n++
		}
	}
	return fmt.Sprintf("%.1f%%", 100*n/float64(len(s)))
}

func (s sample) formatLosses(behind measure, client string) string {
	by := func(points float64) string {
		return s.formatShare(func(c generated.Comparison) bool { return behind(c, client) > points })
	}
	return by(smallMargin) + " / " + by(largeMargin)
}

func (s sample) formatPeaks(client string) string {
	var peaks []float64
	for _, c := range s {
		peaks = append(peaks, c.Results[client].Peak)
	}
	slices.Sort(peaks)
	return format.Load(peaks[len(peaks)/2]) + " / " + format.Load(peaks[len(peaks)*95/100])
}

var summaryTitles = []string{
	fmt.Sprintf("Behind no retries by %d / %d points", smallMargin, largeMargin),
	fmt.Sprintf("Behind the best peer by %d / %d", smallMargin, largeMargin),
	"Prevents recovery",
	"Peak load, median / p95",
}

// formatSummary returns the cells under summaryTitles.
func (s sample) formatSummary(client string) []string {
	return []string{
		s.formatLosses(generated.Comparison.ComputeRegression, client),
		s.formatLosses(generated.Comparison.ComputePeerGap, client),
		s.formatShare(func(c generated.Comparison) bool { return c.PreventsRecovery(client) }),
		s.formatPeaks(client),
	}
}

func getBestPeerResult(c generated.Comparison) model.Result {
	_, result := c.BestPeer()
	return result
}

func printClients(comparisons sample) {
	table.Header(append([]string{fmt.Sprint(len(comparisons), " scenarios"), "Mean success % / attempts"}, summaryTitles...)...)
	for _, client := range scenario.Clients {
		mean := comparisons.formatMean(func(c generated.Comparison) model.Result { return c.Results[client.Name] })
		table.Row(append([]string{client.Name, mean}, comparisons.formatSummary(client.Name)...)...)
	}
	table.Row("the best peer of each scenario", comparisons.formatMean(getBestPeerResult), "", "", "", "")
}

func getKind(spec model.Scenario) string { return spec.Name }

func describeClientRate(spec model.Scenario) string {
	switch rate := spec.Callers.Rate / float64(spec.Callers.Clients); {
	case rate >= 1:
		return "at least once a second"
	case rate >= 0.2:
		return "every 1 to 5s"
	default:
		return "less often"
	}
}

func printGroups(comparisons sample, title string, groupOf func(model.Scenario) string) {
	groups := map[string]sample{}
	for _, c := range comparisons {
		groups[groupOf(c.Scenario)] = append(groups[groupOf(c.Scenario)], c)
	}
	table.Header(append([]string{title, "Scenarios", "retry", "No retries", "Best peer"}, summaryTitles...)...)
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		s := groups[name]
		cells := []string{name, strconv.Itoa(len(s)), s.formatMean(generated.Comparison.Ours), s.formatMean(generated.Comparison.NoRetries), s.formatMean(getBestPeerResult)}
		table.Row(append(cells, s.formatSummary(scenario.Ours.Name)...)...)
	}
}

func printWorst(comparisons sample, title string, behind measure) {
	ours := scenario.Ours.Name
	worstFirst := slices.SortedFunc(slices.Values(comparisons), func(a, b generated.Comparison) int {
		return cmp.Compare(behind(b, ours), behind(a, ours))
	})
	table.Header(title, "Seed", "retry", "No retries", "Best peer", "Scenario")
	for _, c := range worstFirst[:min(max(*worstCount, 0), len(comparisons))] {
		if behind(c, ours) <= 0 {
			return
		}
		peer, best := c.BestPeer()
		table.Row(fmt.Sprintf("%.1f", behind(c, ours)), strconv.FormatUint(c.Seed, 10),
			formatOutcome(c.Ours()), formatOutcome(c.NoRetries()), formatOutcome(best)+" "+peer, generated.Describe(c.Scenario))
	}
}

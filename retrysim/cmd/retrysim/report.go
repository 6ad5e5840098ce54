package main

import (
	"fmt"
	"math"
	"time"

	"github.com/retry/retry/retrysim"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

func printReport(out *outputBuffer, r report, withPlots bool) {
	out.printf("Yours:   %s\n", r.policy)
	out.printf("Traffic: %s a second from %s, with a latency of %v\n\n",
		formatCount(r.size.Rate, "call", "calls"), formatCount(r.size.Clients, "client", "clients"), r.size.Latency)
	printTable(out, r)
	if withPlots {
		for _, t := range r.comparisons {
			printPlot(out, t)
		}
	}

	warnings := r.listWarnings()
	if len(warnings) == 0 {
		out.printf("\nYour policy does no worse than no retries in any of these scenarios.\n")
	} else {
		out.printf("\nYour policy does worse than no retries:\n")
	}
	for _, warning := range warnings {
		out.printf("  - %s\n", warning)
	}
	out.printf("\n%s", modelDisclaimer)
}

func printTable(out *outputBuffer, r report) {
	rows := [][]string{
		{"", "", "Calls that", "Attempts", "Wait,", "Wait for", "Peak", ""},
		{"Scenario", "Policy", "succeed", "per call", "p99", "a failure", "load", "Afterwards"},
	}
	for _, t := range r.comparisons {
		spec := t.scenario.BuildScenario(r.size)
		rows = append(rows, make([]string, len(rows[0])))
		name := t.scenario.Name
		for _, each := range t.listResults() {
			rows = append(rows, append([]string{name, each.label}, formatCells(spec, each.Result)...))
			name = ""
		}
	}
	out.printColumns(rows)
}

func formatCells(spec model.Scenario, r retrysim.Result) []string {
	// A second is too short a measure when it has less than one call.
	peak := format.Load(model.Peak(r.Load, int(math.Ceil(1/spec.Callers.Rate))))
	if r.Storm {
		return []string{"storm", "-", "-", "-", peak, "-"}
	}
	failureWait := "-"
	if r.Success < 1 {
		failureWait = format.Duration(r.FailureWait)
	}
	ending := "-"
	switch {
	case r.Finish > 0:
		ending = "batch takes " + format.Duration(r.Finish)
	case spec.Fault.Length != model.Never:
		ending = formatRecovery(r.Recovery)
	}
	return []string{formatPercent(r.Success), fmt.Sprintf("%.2f", r.Attempts), format.Duration(r.P99Wait), failureWait, peak, ending}
}

// formatRecovery describes the server after the fault has ended.
func formatRecovery(d time.Duration) string {
	switch d {
	case 0:
		return "recovers at once"
	case retrysim.Never:
		return "never recovers"
	default:
		return "recovers in " + format.Duration(d)
	}
}

// formatPercent never rounds up to 100%, which would hide the calls that failed.
func formatPercent(share float64) string {
	if share == 1 {
		return "100%"
	}
	return fmt.Sprintf("%.1f%%", min(100*share, 99.9))
}

// listWarnings says where the user's policy does worse than no retries.
func (r report) listWarnings() (warnings []string) {
	for _, t := range r.comparisons {
		for _, regression := range t.listRegressions() {
			warnings = append(warnings, t.scenario.Name+": "+regression)
		}
	}
	return warnings
}

func (t comparison) listRegressions() (regressions []string) {
	// Smaller differences come and go with the seed.
	const successMargin, recoveryMargin = 0.03, 5 * time.Second
	user, none := t.user, t.noRetries
	if user.Storm {
		return []string{fmt.Sprintf("it causes a retry storm, so the simulation was stopped at %d attempts for each call.", model.StormAttempts)}
	}
	if user.Success < none.Success-successMargin {
		regressions = append(regressions, fmt.Sprintf("%s of calls succeed, against %s with no retries.", formatPercent(user.Success), formatPercent(none.Success)))
	}
	if user.Recovery-none.Recovery > recoveryMargin {
		regressions = append(regressions, fmt.Sprintf("the server %s. With no retries it %s.", formatRecovery(user.Recovery), formatRecovery(none.Recovery)))
	}
	return regressions
}

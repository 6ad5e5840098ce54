// Scenarios prints what each client does to a failing service, as Markdown tables.
package main

import (
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

var (
	pattern    = flag.String("rows", "", "run only the scenarios whose names match this regular expression")
	more       = flag.Bool("more", false, "add the scenarios that have no target")
	rate       = flag.Float64("rate", 0, "calls a second, in place of each scenario's own")
	seed       = flag.Uint64("seed", 1, "for the arrivals and the server")
	ours       = flag.Bool("ours", false, "run our default alone, and print all its figures in one table")
	trace      = flag.Bool("trace", false, "print our default's scenarios second by second")
	contention = flag.Bool("contention", false, "print the contention model, and nothing else")
)

func main() {
	scenario.Main(func(t *testing.T) {
		rows := selectRows(t)
		switch {
		case *contention:
			printContention()
		case *trace:
			for i, results := range runAll(t, rows, scenario.Ours) {
				table.Timeline(rows[i].Name, results[0].Timeline)
			}
		case *ours:
			printOurs(rows, runAll(t, rows, scenario.Ours))
		default:
			printComparison(rows, runAll(t, rows, scenario.Clients...))
		}
	})
}

func selectRows(t *testing.T) (rows []scenario.Row) {
	t.Helper()
	matcher, err := regexp.Compile(*pattern)
	if err != nil {
		t.Fatal(err)
	}
	all := scenario.Headline
	if *more || *pattern != "" {
		all = slices.Concat(all, scenario.More)
	}
	for _, row := range all {
		if *rate > 0 && row.Callers.Jobs == 0 {
			row.Scenario = row.WithRate(*rate)
		}
		if matcher.MatchString(row.Name) {
			rows = append(rows, row)
		}
	}
	return rows
}

// runAll returns the results by row, and then by client.
func runAll(t *testing.T, rows []scenario.Row, clients ...scenario.Client) [][]model.Result {
	t.Helper()
	results := make([][]model.Result, len(rows))
	scenario.RunParallel(len(rows), func(i int) {
		for _, client := range clients {
			results[i] = append(results[i], rows[i].Run(t, client.New, *seed))
		}
	})
	return results
}

// A figure is one way to read a result.
type figure struct {
	title string
	cell  func(model.Scenario, model.Result) string
}

var figures = []figure{
	{"Success % / attempts", outcome},
	{"Wait, median / p99", func(_ model.Scenario, r model.Result) string {
		return format.Duration(r.MedianWait) + " / " + format.Duration(r.P99Wait)
	}},
	{"Wait for a failure", func(_ model.Scenario, r model.Result) string {
		if r.FailureWait == 0 {
			return ""
		}
		return format.Duration(r.FailureWait)
	}},
	{"Peak load after the fault", func(_ model.Scenario, r model.Result) string {
		if r.Peak == 0 {
			return ""
		}
		return format.Load(r.Peak)
	}},
}

func outcome(spec model.Scenario, r model.Result) string {
	cell := fmt.Sprintf("%.1f / %.2f", r.Success, r.Attempts)
	switch {
	case spec.Callers.Jobs > 1:
		return cell + " in " + format.Duration(r.Finish)
	case r.Recovery == model.Never:
		return cell + ", never recovers"
	case r.Recovery > 0:
		return cell + ", recovers in " + format.Duration(r.Recovery)
	default:
		return cell
	}
}

func printComparison(rows []scenario.Row, results [][]model.Result) {
	for _, f := range figures {
		header := []string{f.title}
		for _, client := range scenario.Clients {
			header = append(header, client.Name)
		}
		table.Header(header...)
		for i, row := range rows {
			var cells []string
			for _, result := range results[i] {
				cells = append(cells, f.cell(row.Scenario, result))
			}
			if strings.Join(cells, "") != "" {
				table.Row(append([]string{row.Name}, cells...)...)
			}
		}
	}
}

func printOurs(rows []scenario.Row, results [][]model.Result) {
	header := []string{"Scenario"}
	for _, f := range figures {
		header = append(header, f.title)
	}
	table.Header(append(header, "Misses")...)
	for i, row := range rows {
		cells, result := []string{row.Name}, results[i][0]
		for _, f := range figures {
			cells = append(cells, f.cell(row.Scenario, result))
		}
		table.Row(append(cells, strings.Join(row.Target.ListMisses(result), ", "))...)
	}
}

func printContention() {
	table.Header("Writes / ms", "10 clients", "50", "100", "190")
	for _, b := range scenario.Backoffs {
		cells := []string{b.Name}
		for _, clients := range []int{10, 50, 100, 190} {
			writes, done := scenario.Contention(b.Schedule, clients, scenario.Trials(clients))
			cells = append(cells, fmt.Sprintf("%.0f / %d", writes, done.Milliseconds()))
		}
		table.Row(cells...)
	}
}

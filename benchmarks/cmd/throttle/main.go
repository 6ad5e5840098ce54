// Throttle prints how workers fare at a rate limit that they don't know, as a
// Markdown table. A cell is the percent of jobs that succeeded, the attempts for
// each, and the time for all.
package main

import (
	"flag"
	"fmt"
	"math"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/benchmarks/throttling"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

var (
	seed = flag.Uint64("seed", 1, "for the server")
	aws  = flag.Bool("aws", false, "compare with AWS's adaptive mode instead, in real time, which takes a few minutes")
)

func main() {
	scenario.Main(func(t *testing.T) {
		if *aws {
			printBesideAWS()
		} else {
			printRows(t)
		}
	})
}

func printRows(t *testing.T) {
	t.Helper()
	rows := throttling.Rows
	results := make([][]model.Result, len(rows))
	scenario.RunParallel(len(rows), func(i int) {
		for _, client := range throttling.Clients {
			results[i] = append(results[i], rows[i].Run(t, client.New, *seed))
		}
	})

	header := []string{"Scenario", "Ideal"}
	for _, client := range throttling.Clients {
		header = append(header, client.Name)
	}
	table.Header(append(header, "Misses")...)
	for i, row := range rows {
		cells := []string{row.Name, ""}
		if row.Ideal > 0 {
			cells[1] = format.Duration(row.Ideal)
		}
		for _, result := range results[i] {
			cells = append(cells, throttling.FormatCell(result))
		}
		table.Row(append(cells, strings.Join(row.Target.ListMisses(results[i][0]), ", "))...)
	}
}

// printBesideAWS uses only 429, since adaptive mode doesn't slow down for a bare 503.
func printBesideAWS() {
	specs := []model.Scenario{
		model.Workers(50, 2000, 5, http.StatusTooManyRequests),
		model.Workers(50, 2000, 5, http.StatusTooManyRequests).WithRetryAfter(),
		model.Workers(50, 500, 1, http.StatusTooManyRequests),
		model.Workers(10, 1000, 20, http.StatusTooManyRequests),
	}
	clients := []scenario.Client{scenario.Throttled, scenario.AWSAdaptive}
	cells := make([][]string, len(specs))
	var runs sync.WaitGroup
	for i, spec := range specs {
		cells[i] = make([]string, len(clients))
		for j, client := range clients {
			runs.Go(func() {
				result := spec.RunInRealTime(client.New, *seed)
				rejections := math.Round((result.Attempts - result.Success/100) * float64(spec.Callers.Jobs))
				cells[i][j] = fmt.Sprintf("%s, %v rejections", throttling.FormatCell(result), rejections)
			})
		}
	}
	runs.Wait()

	table.Header("In real time", clients[0].Name, clients[1].Name)
	for i, spec := range specs {
		table.Row(append([]string{spec.Name}, cells[i]...)...)
	}
}

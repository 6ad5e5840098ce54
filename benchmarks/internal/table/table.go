// Package table prints Markdown tables.
package table

import (
	"fmt"
	"strings"

	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

// Header starts a table.
func Header(cells ...string) {
	fmt.Println()
	Row(cells...)
	fmt.Println(strings.Repeat("|---", len(cells)) + "|")
}

// Row prints one line of a table.
func Row(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }

// Timeline prints a scenario second by second.
func Timeline(title string, seconds []model.Second) {
	Header(title, "Calls", "Attempts", "Succeeded", "Failed", "Still waiting", "Server's backlog")
	waiting := 0.0
	for i, s := range seconds {
		waiting = max(waiting+s.Calls-s.Succeeded-s.Failed, 0)
		cells := []string{fmt.Sprintf("%4.0fs", float64(i)-model.WarmUp.Seconds())}
		for _, count := range []float64{s.Calls, s.Attempts, s.Succeeded, s.Failed, waiting} {
			cells = append(cells, fmt.Sprintf("%7.1f", count))
		}
		Row(append(cells, format.Duration(s.Backlog))...)
	}
}

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/retry/retry/retrysim/internal/format"
)

const (
	plotWidth  = 60
	plotHeight = 3
	tickEvery  = 10 // columns
)

// bars are the heights that one character can show.
var bars = []rune(" ▁▂▃▄▅▆▇█")

// printPlot draws the load under each policy, all to one scale.
func printPlot(out *outputBuffer, t comparison) {
	var seconds int
	var top float64
	for _, r := range t.listResults() {
		seconds, top = max(seconds, len(r.Load)), max(top, slices.Max(r.Load))
	}
	secondsInColumn := (seconds + plotWidth - 1) / plotWidth
	columns := (seconds + secondsInColumn - 1) / secondsInColumn

	out.printf("\nLoad over time, from 0 to %s the normal load\n%s: %s\n", format.Load(top), t.scenario.Name, t.scenario.Description)
	for _, r := range t.listResults() {
		for row := plotHeight - 1; row >= 0; row-- {
			margin := ""
			if row == 0 {
				margin = r.label
			}
			out.printf("%10s │%s\n", margin, formatBarRow(r.Load, secondsInColumn, top, row))
		}
	}
	var ticks strings.Builder
	for column := 0; column < columns; column += tickEvery {
		fmt.Fprintf(&ticks, "%-*s", tickEvery, fmt.Sprint(column*secondsInColumn, "s"))
	}
	out.printf("%10s └%s\n", "", strings.Repeat("─", columns))
	out.printf("%10s  %s\n", "", strings.TrimSpace(ticks.String()))
}

// formatBarRow draws one row of a bar chart, counted from the bottom. Each bar is the
// highest load in its seconds.
func formatBarRow(load []float64, secondsInColumn int, top float64, row int) string {
	steps := len(bars) - 1
	var line []rune
	for column := range slices.Chunk(load, secondsInColumn) {
		height := int(math.Round(slices.Max(column) / top * float64(plotHeight*steps)))
		if slices.Max(column) > 0 {
			height = max(height, 1)
		}
		line = append(line, bars[min(max(height-row*steps, 0), steps)])
	}
	return strings.TrimRight(string(line), " ")
}

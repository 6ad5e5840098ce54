package main

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

// An outputBuffer holds the program's output.
type outputBuffer struct{ strings.Builder }

func (p *outputBuffer) printf(format string, args ...any) { _, _ = fmt.Fprintf(p, format, args...) }

// printColumns prints rows of equal length in aligned columns.
func (p *outputBuffer) printColumns(rows [][]string) {
	var aligned strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush() // a Builder doesn't fail
	for line := range strings.Lines(aligned.String()) {
		p.printf("%s\n", strings.TrimRight(line, " \n"))
	}
}

// formatCount returns a number with its noun.
func formatCount[N int | float64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

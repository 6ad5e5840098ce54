package retryconfig_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryconfig"
)

// formatServices returns a file with n services, whose settings come from entry.
func formatServices(n int, entry func(i int) string) string {
	var text strings.Builder
	text.WriteString("services:\n")
	for i := range n {
		fmt.Fprintf(&text, "  s%d: %s\n", i, entry(i))
	}
	return text.String()
}

func formatDependsOn(numbers ...int) string {
	var names []string
	for _, n := range numbers {
		if n >= 0 {
			names = append(names, fmt.Sprint("s", n))
		}
	}
	return "{breaker: {depends_on: [" + strings.Join(names, ",") + "]}}"
}

func TestDependsOn_RejectsQuadraticGraph(t *testing.T) {
	for name, text := range map[string]string{
		"a chain":           formatServices(20_000, func(i int) string { return formatDependsOn(i - 1) }),
		"a chain backwards": formatServices(2000, func(i int) string { return formatDependsOn(i + 1) }) + "  s2000: {}",
		"a lattice":         formatServices(1000, func(i int) string { return formatDependsOn(i-1, i-2, i-3, i-4) }),
		"many that inherit a chain": formatServices(5000, func(i int) string {
			if i < 500 {
				return formatDependsOn(i - 1)
			}
			return "{}"
		}) + `  "*": ` + formatDependsOn(499),
	} {
		t.Run(name, func(t *testing.T) {
			_, err := retryconfig.Load(strings.NewReader(text))
			require.ErrorContains(t, err, "breaker.depends_on: the chains of dependencies are too long")
		})
	}
}

func TestDependsOn_AcceptsChainOfThousand(t *testing.T) {
	f := parseFile(t, formatServices(1000, func(i int) string { return formatDependsOn(i - 1) }))
	_, _, listed := f.Service("s999")
	assert.True(t, listed)
}

func TestDependsOn_AbbreviatesLongCycle(t *testing.T) {
	_, err := retryconfig.Load(strings.NewReader(formatServices(10_000, func(i int) string { return formatDependsOn((i + 1) % 10_000) })))
	require.ErrorContains(t, err, `there is a cycle: ["s0" "s1" "s2" "s3" "s4" "..." "s9996" "s9997" "s9998" "s9999" "s0"]`)
}

func TestAlias_CostIsIndependentOfScheduleLength(t *testing.T) {
	long := "Steps(1s)" + strings.Repeat(".Then(Steps(1s))", 25) + strings.Repeat(".Cap(9s)", 300)
	for name, alias := range map[string]string{
		"of the text":    "{schedule: *text, breaker: {cooldown: *text}}",
		"of the service": "*service",
		"by a merge":     "{<<: *service}",
	} {
		t.Run(name, func(t *testing.T) {
			countAllocations := func(schedule string, aliases int) float64 {
				text := formatServices(1+aliases, func(i int) string {
					if i == 0 {
						return fmt.Sprintf("&service {schedule: &text %q}", schedule)
					}
					return alias
				})
				return testing.AllocsPerRun(1, func() { parseFile(t, text) })
			}
			countAliasAllocations := func(schedule string) float64 { return countAllocations(schedule, 500) - countAllocations(schedule, 0) }
			assert.Less(t, countAliasAllocations(long), 2*countAliasAllocations("Steps(1s)"))
		})
	}
}

func TestAlias_RejectsExponentialExpansion(t *testing.T) {
	text := "services:\n  s0: &s0 {max_elapsed: 1s}\n"
	for i := range 20 {
		text += fmt.Sprintf("  s%d: &s%[1]d {<<: [%s]}\n", i+1, strings.Repeat(fmt.Sprintf("*s%d,", i), 9))
	}
	_, err := retryconfig.Load(strings.NewReader(text))
	require.ErrorContains(t, err, "aliases expanded")
}

func TestInheritance_RejectsOversizedExpansion(t *testing.T) {
	text := formatServices(1000, func(int) string { return "{}" }) + `  "*": {schedule: [` + strings.Repeat("1s,", 10_000) + "]}"
	_, err := retryconfig.Load(strings.NewReader(text))
	require.ErrorContains(t, err, `service "*": copied to each of 1001 services`)
}

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

type outcome struct {
	status         int
	stdout, stderr string
}

func execute(t *testing.T, args ...string) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	status := app{t: t, stdout: &stdout, stderr: &stderr, progressDelay: time.Hour}.main(args)
	return outcome{status, stdout.String(), stderr.String()}
}

// executeSuccessfully returns the output of a command that must work.
func executeSuccessfully(t *testing.T, args ...string) string {
	t.Helper()
	actual := execute(t, args...)
	require.Zero(t, actual.status, actual.stderr)
	require.Empty(t, actual.stderr)
	return actual.stdout
}

func writeSettingsFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "services.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestHelp_HasModelDisclaimer(t *testing.T) {
	for _, args := range [][]string{{"help"}, {"--help"}, {"run", "-h"}, {"help", "run"}} {
		help := executeSuccessfully(t, args...)
		assert.Contains(t, help, "the servers are models", args)
		assert.NotContains(t, help, "-test.", args)
	}
}

func TestCommand_InvalidUsageExitsWith2(t *testing.T) {
	const s = "Constant(1s)"
	for expected, args := range map[string][]string{
		"Usage:":                               {},
		`unknown command "play"`:               {"play"},
		"explain takes one schedule in quotes": {"explain", "Constant(1s)", ".Limit(3)"},
		"run takes one schedule in quotes":     {"run", " "},
		"check takes the path":                 {"check"},
		"not defined: -test.v":                 {"run", "-test.v", s},
		"from 0.1 to 2000 calls a second":      {"run", s, "-rate", "1e9"},
		"calls a second, not 0":                {"run", s, "-rate", "0"},
		"from 1 to 1000, not 5000":             {"run", "-clients", "5000", s},
		"from 1ms to 10s, not 1h":              {"run", "-latency", "1h", s},
		`unknown scenario "storm"`:             {"run", "-scenario", "storm", s},
		"-service needs -config":               {"run", "-service", "a"},
		"-config needs -service":               {"run", "-config", "a.yaml"},
		"not both":                             {"run", "-config", "a.yaml", "-service", "a", s},
		"-plot doesn't go with -json":          {"run", "-json", "-plot", s},
	} {
		actual := execute(t, args...)
		assert.Equal(t, 2, actual.status, args)
		assert.Contains(t, actual.stderr, expected)
		assert.Empty(t, actual.stdout, args)
	}
}

func TestCommand_InvalidSchedulePrintsParseError(t *testing.T) {
	const text = "Exponential(2).Jitter(20)"
	_, expected := retry.ParseSchedule(text)
	require.Error(t, expected)
	for _, command := range []string{"explain", "run"} {
		assert.Equal(t, outcome{status: 1, stderr: expected.Error() + "\n"}, execute(t, command, text))
	}
}

func TestCheck_PrintsInheritedSettingsWithoutStore(t *testing.T) {
	out := executeSuccessfully(t, "check", writeSettingsFile(t, `
services:
  "*":
    max_elapsed: 7s
    max_queue_wait: 250ms
  payments:
    breaker:
      store: redis
`))
	_, payments, found := strings.Cut(out, `"payments":`)
	require.True(t, found, out)
	assert.Contains(t, payments, "max_elapsed: 7s")
	assert.Contains(t, payments, "max_queue_wait: 250ms")
	assert.Contains(t, payments, `store: "redis"`)
}

func TestCheck_ReportsEveryInvalidFile(t *testing.T) {
	good := writeSettingsFile(t, "services: {}")
	bad := writeSettingsFile(t, "services:\n  payments:\n    max_elapsed: soon\n")
	missing := filepath.Join(t.TempDir(), "missing.yaml")
	actual := execute(t, "check", bad, good, missing)
	assert.Equal(t, 1, actual.status)
	assert.Contains(t, actual.stdout, "is valid")
	assert.Contains(t, actual.stderr, bad+": ")
	assert.Contains(t, actual.stderr, "line 3")
	assert.Contains(t, actual.stderr, missing)
}

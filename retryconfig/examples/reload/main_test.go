//go:build unix

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets the test run this binary as the program.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_RELOAD_EXAMPLE") != "" {
		main()
	}
	m.Run()
}

func TestSIGHUP_AppliesValidFileAndKeepsBreakerState(t *testing.T) {
	failingServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer failingServer.Close()
	path := filepath.Join(t.TempDir(), "retry.yaml")
	writeSettings := func(extraServices string) {
		text := fmt.Sprintf("services:\n  %s: {breaker: {trip: Consecutive(1), cooldown: 1h}}\n  %s", failingServer.URL, extraServices)
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	}
	writeSettings("")

	ctx, stop := context.WithTimeout(t.Context(), 2*time.Minute)
	program := exec.CommandContext(ctx, os.Args[0], "-settings", path, "-listen", "127.0.0.1:0", failingServer.URL)
	program.Env = append(os.Environ(), "RUN_RELOAD_EXAMPLE=1")
	stderr, err := program.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, program.Start())
	defer func() {
		stop()
		_ = program.Wait()
	}()
	output := bufio.NewScanner(stderr)

	url := waitForLine(t, output, "is serving ")
	require.Eventually(t, func() bool { return getStates(t, url)[failingServer.URL] == "open" }, time.Minute, 50*time.Millisecond)

	writeSettings("db: {max_elapsed: soon}")
	require.NoError(t, program.Process.Signal(syscall.SIGHUP))
	assert.Contains(t, waitForLine(t, output, "keeping the old settings"), "line 3")
	assert.Equal(t, map[string]string{failingServer.URL: "open"}, getStates(t, url))

	writeSettings("db: {max_elapsed: 1s}")
	require.NoError(t, program.Process.Signal(syscall.SIGHUP))
	waitForLine(t, output, "reloaded the settings")
	assert.Equal(t, map[string]string{failingServer.URL: "open", "db": "closed"}, getStates(t, url))
}

// waitForLine reads up to a line that has text in it, and returns the rest of that line.
func waitForLine(t *testing.T, output *bufio.Scanner, text string) string {
	t.Helper()
	for output.Scan() {
		if _, rest, found := strings.Cut(output.Text(), text); found {
			return rest
		}
	}
	require.FailNow(t, "the program ended", "without printing %q", text)
	return ""
}

func getStates(t *testing.T, url string) map[string]string {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	var stats map[string]struct{ State string }
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&stats))
	states := map[string]string{}
	for name, s := range stats {
		states[name] = s.State
	}
	return states
}

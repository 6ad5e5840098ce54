//go:build integration && unix

package stores

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

// firstRelease is the commit that wrote only version 1 of the record.
const firstRelease = "16f2e26"

// buildRelease builds this package's tests as they were at the first release.
// That program takes the same settings, and a subset of the commands.
func buildRelease(t *testing.T) (program string) {
	t.Helper()
	source, err := exec.CommandContext(t.Context(), "git", "-C", "../..", "archive", firstRelease).Output()
	if err != nil && os.Getenv("CI") != "true" {
		t.Skipf("this needs git, and commit %s: %v", firstRelease, err)
	}
	require.NoError(t, err)

	dir := t.TempDir()
	program = filepath.Join(dir, "release.test")
	unpack := exec.CommandContext(t.Context(), "tar", "-x")
	unpack.Stdin = bytes.NewReader(source)
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-o", program, "./store/fleettest")
	for _, cmd := range []*exec.Cmd{unpack, build} {
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOWORK="+filepath.Join(dir, "go.work"))
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, string(output))
	}
	return program
}

func getStoredRecord(t *testing.T, s settings) string {
	t.Helper()
	record, err := openStore(s.Kind, s.Addr).Get(t.Context(), sharedstate.Key(s.Name))
	require.NoError(t, err)
	return string(record)
}

func TestSharedBreaker_RollingDeploy(t *testing.T) {
	program := buildRelease(t)
	runMixedVersions := func(name string, test func(t *testing.T, current, released settings)) {
		t.Run(name, func(t *testing.T) {
			runOnEachStore(t, func(t *testing.T, b backend) {
				released := b.settings
				released.program = program
				test(t, b.settings, released)
			})
		})
	}

	runMixedVersions("the counts of both add up", func(t *testing.T, current, released settings) {
		released.Trip = retry.Failures(1e6, time.Hour)
		current.Trip = retry.Consecutive(1e6).Or(released.Trip)
		instances := append(current.startInstances(t, 1), released.startInstances(t, 1)...)
		sendCommand(t, instances, "fail 400 times")
		sendCommand(t, instances, "sync")
		assert.Equal(t, 800, readSharedStats(t, released).Failures)
		assert.Equal(t, 400, readSharedStats(t, current).Failures)
		assert.Contains(t, getStoredRecord(t, current), "retry/1 ")
	})

	runMixedVersions("each obeys the other's opening", func(t *testing.T, current, released settings) {
		for _, pair := range [][2]settings{{current, released}, {released, current}} {
			opener := pair[0].startInstances(t, 1)
			sendCommand(t, opener, "fail until open")
			sendCommand(t, opener, "sync")
			assert.InDelta(t, 60, time.Until(readSharedStats(t, current).OpenUntil).Minutes(), 5)
			assert.False(t, pair[1].isOneShotAdmitted(t))
			runOperatorCommand(t, current, (*retry.Breaker).Reset)
		}
	})

	runMixedVersions("OpenFor and Reset reach both", func(t *testing.T, current, released settings) {
		instances := append(current.startBusyInstances(t, 1), released.startInstances(t, 1)...)
		sendCommand(t, instances[1:], "keep busy")
		runOperatorCommand(t, current, func(b *retry.Breaker) { b.OpenFor(time.Hour) })
		waitForLine(t, instances, "rejecting", time.Minute)
		runOperatorCommand(t, current, (*retry.Breaker).Reset)
		waitForLine(t, instances, "closed", time.Minute)
	})

	runMixedVersions("an unhealthy instance stays open while the release writes", func(t *testing.T, current, released settings) {
		current.startBusyInstances(t, 1)
		unhealthy := current.startInstances(t, 1)
		sendCommand(t, unhealthy, "fail until open")
		sendCommand(t, unhealthy, "sync")
		waitForSharedState(t, current, retry.Closed)
		assert.True(t, released.isOneShotAdmitted(t))
		sendCommand(t, unhealthy, "sync")
		assert.Zero(t, unhealthy[0].countLines("closed"))
	})

	runMixedVersions("the release doesn't modify version 2, and its counts carry over", func(t *testing.T, current, released settings) {
		current.Trip = retry.RateOfLast(1, 100)
		old, upgraded := released.startInstances(t, 1), current.startInstances(t, 1)
		for _, m := range [][]*instance{old, upgraded} {
			sendCommand(t, m, "fail once")
			sendCommand(t, m, "sync")
		}
		record := getStoredRecord(t, current)
		require.Contains(t, record, "retry/2 ")

		sendCommand(t, old, "fail until open")
		waitForLine(t, old, "store failed", time.Minute)
		old[0].exit()
		assert.Equal(t, record, getStoredRecord(t, current))
		assert.Equal(t, retry.Stats{Calls: 1, Failures: 1}, readSharedStats(t, current))
		assert.Equal(t, retry.Stats{Calls: 1, Failures: 1}, readSharedStats(t, released))
	})
}

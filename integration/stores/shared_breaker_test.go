//go:build integration && unix

package stores

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

// readSharedStats returns what a process that joins now would find.
func readSharedStats(t *testing.T, s settings) retry.Stats {
	t.Helper()
	b := s.newBreaker()
	require.NoError(t, b.Sync(t.Context()))
	return b.Stats()
}

// waitForSharedState waits until a process that joins would find this state.
func waitForSharedState(t *testing.T, s settings, expected retry.State) {
	t.Helper()
	b := s.newBreaker()
	require.Eventually(t, func() bool { return b.Sync(t.Context()) == nil && b.State() == expected }, time.Minute, 20*time.Millisecond)
}

// runOperatorCommand gives the shared breaker an operator's command.
func runOperatorCommand(t *testing.T, s settings, command func(*retry.Breaker)) {
	t.Helper()
	b := s.newBreaker()
	require.NoError(t, b.Sync(t.Context()))
	command(b)
	require.NoError(t, b.Sync(t.Context()))
}

// disableTrip returns s with a trip that is never met, so that an instance can open
// only by following the shared state.
func disableTrip(s settings) settings {
	s.Trip = retry.Consecutive(1e9)
	return s
}

func TestSharedBreaker_RejectsSixthOneShotProgram(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		// A program that the machine stalls past its wait for the store correctly
		// continues on local state, and reports it. Such a run shows nothing, so it is repeated.
		for range 5 {
			b.Name += "'"
			var programs []*instance
			for range 6 {
				program := b.startInstances(t, 1)
				sendCommand(t, program, "fail once")
				program[0].exit()
				programs = append(programs, program...)
			}
			if countLines(programs, "store failed") == 0 {
				assert.Equal(t, 5, countLines(programs[:5], errService.Error()))
				assert.Zero(t, programs[5].countLines(errService.Error()))
				assert.Equal(t, 1, programs[5].countLines("open"))
				return
			}
		}
		t.Fatal("the store failed in every run")
	})
}

func TestSharedBreaker_IgnoresUnhealthyInstanceAndSharesOutage(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		b.Cooldown = 6 * time.Second
		healthy, unhealthy := append(b.startBusyInstances(t, 1), disableTrip(b.settings).startBusyInstances(t, 5)...), b.startBusyInstances(t, 1)
		instances := slices.Concat(healthy, unhealthy)

		sendCommand(t, unhealthy, "lose the service")
		waitForLine(t, unhealthy, "rejecting", time.Minute)
		sendCommand(t, unhealthy, "sync")
		waitForSharedState(t, b.settings, retry.Closed)
		sendCommand(t, instances, "sync")
		assert.True(t, b.isOneShotAdmitted(t))
		assert.Zero(t, countLines(healthy, "rejecting"))
		assert.Zero(t, countLines(unhealthy, "closed"))

		sendCommand(t, healthy, "hang probes")
		sendCommand(t, healthy[1:], "lose the service")
		sendCommand(t, healthy[:1], "lose the service")
		waitForLine(t, healthy, "rejecting", 3*time.Second)
		assert.False(t, b.isOneShotAdmitted(t))

		waitForLine(t, healthy, "half-open", time.Minute)
		time.Sleep(probeTimeout / 2)
		sendCommand(t, instances, "find the service")
		sendCommand(t, healthy, "answer probes")
		// Only an instance that got no response from the store in time may probe without a lease.
		assert.GreaterOrEqual(t, countLines(instances, "probing"), probes)
		assert.LessOrEqual(t, countLines(instances, "probing"), probes+countLines(instances, "store failed"))

		survivors := slices.DeleteFunc(instances, func(m *instance) bool { return m.countLines("probing") > 0 && m.cmd.Process.Kill() == nil })
		waitForLine(t, survivors, "closed", time.Minute)
	})
}

func TestSharedBreaker_OnlyOpenForOpensHealthyInstances(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		healthy, strict := b.startBusyInstances(t, 2), b.settings
		strict.Trip, strict.Mode = retry.Consecutive(1), retry.ObserveOnly
		observer := strict.startInstances(t, 1)
		sendCommand(t, observer, "fail once")
		sendCommand(t, slices.Concat(observer, healthy), "sync")
		assert.Equal(t, 1, countLines(observer, "open"))
		assert.Equal(t, retry.Stats{}, readSharedStats(t, b.settings))
		assert.Zero(t, countLines(healthy, "rejecting"))

		runOperatorCommand(t, b.settings, func(b *retry.Breaker) { b.OpenFor(time.Hour) })
		waitForLine(t, healthy, "rejecting", time.Minute)
		assert.False(t, b.isOneShotAdmitted(t))
		runOperatorCommand(t, b.settings, (*retry.Breaker).Reset)
		waitForLine(t, healthy, "closed", time.Minute)
	})
}

func TestSharedBreaker_OneShotProgramsShareCountWindow(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		b.Trip = retry.Consecutive(9).Or(retry.RateOfLast(0.5, 3))
		for _, expected := range []bool{true, true, true, false} {
			assert.Equal(t, expected, b.isOneShotAdmitted(t))
		}
	})
}

func TestSharedBreaker_CountsExactlyOnceWithLostReplies(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		b.Trip = retry.Failures(1e6, time.Hour)
		unreliable, writes := addLossyProxy(t, b.settings)
		instances := append(b.startInstances(t, 2), unreliable.startInstances(t, 2)...)
		sendCommand(t, instances, "fail 400 times")
		sendCommand(t, instances, "sync")
		assert.Equal(t, 1600, readSharedStats(t, b.settings).Failures)
		assert.True(t, writes == nil || writes.Load() > 3, "no reply was dropped")
	})
}

func TestSharedBreaker_ContinuesWhileStoreIsUnavailable(t *testing.T) {
	for _, fault := range []string{"killed", "unresponsive"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			runOnEachStore(t, func(t *testing.T, b backend) {
				instances := append(b.startBusyInstances(t, 1), disableTrip(b.settings).startBusyInstances(t, 2)...)
				restore := b.faults[fault]()
				sendCommand(t, instances, "lose the service")
				waitForLine(t, instances[:1], "rejecting", time.Minute)
				waitForLine(t, instances[:1], "store failed", time.Minute)
				time.Sleep(1500 * time.Millisecond)
				assert.Zero(t, countLines(instances[1:], "rejecting"))
				restore() // a killed store comes back empty
				waitForLine(t, instances, "rejecting", time.Minute)
				assert.Zero(t, countLines(instances, "a call failed"))
			})
		})
	}
}

func TestSharedBreaker_RestoresStateAfterStoreRestart(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		instances := b.startInstances(t, 2)
		sendCommand(t, instances, "lose the service")
		sendCommand(t, instances, "keep busy")
		sendCommand(t, instances, "fail until open")
		sendCommand(t, instances, "sync")
		before := readSharedStats(t, b.settings)
		b.faults["killed"]()()
		sendCommand(t, instances, "sync")
		after := readSharedStats(t, b.settings)
		assert.Equal(t, retry.Open, after.State)
		assert.WithinDuration(t, before.OpenUntil, after.OpenUntil, time.Second)
	})
}

func TestSharedBreaker_ClockSkewDoesNotExtendCooldown(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		b.Cooldown = 30 * time.Second
		opener := b.startInstances(t, 1)
		sendCommand(t, opener, "fail until open")
		sendCommand(t, opener, "sync")
		opener[0].exit()

		store := openStore(b.Kind, b.Addr)
		old, err := store.Get(t.Context(), sharedstate.Key(b.Name))
		require.NoError(t, err)
		r, err := sharedstate.Decode(old)
		require.NoError(t, err)
		r.Clock, r.Epoch, r.Last, r.Until = r.Clock+time.Minute, r.Epoch+time.Minute, r.Last+time.Minute, r.Until+time.Minute
		ahead, err := r.Encode()
		require.NoError(t, err)
		swapped, err := store.CompareAndSwap(t.Context(), sharedstate.Key(b.Name), old, ahead, time.Hour)
		require.True(t, swapped, err)

		assert.InDelta(t, 25, time.Until(readSharedStats(t, b.settings).OpenUntil).Seconds(), 5)
	})
}

func TestSharedBreaker_RecordSizeIsBounded(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, b backend) {
		b.Trip = retry.Rate(0.5, 10, time.Hour)
		breaker := b.newBreaker()
		succeed := breaker.Guard(func(context.Context) error { return nil })
		for range 1_000_000 {
			_ = succeed(context.Background())
		}
		require.NoError(t, breaker.Sync(t.Context()))
		assert.Equal(t, 1_000_000, readSharedStats(t, b.settings).Calls)
		record, err := breaker.Store.Get(t.Context(), sharedstate.Key(b.Name))
		require.NoError(t, err)
		assert.Less(t, len(record), 1200)
	})
}

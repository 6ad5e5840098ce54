package circuit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/circuit"
)

func TestState_FailedProbeUsesNextCooldown(t *testing.T) {
	config := newConfig(consecutive)
	s, _, _ := forkState(config, "fffff")
	require.False(t, s.AcquireLease(config, baseTime+10*sec-1, 1))
	require.True(t, s.AcquireLease(config, baseTime+10*sec, 1))
	s.RecordProbe(config, baseTime+11*sec, true)
	assert.Equal(t, baseTime+31*sec, s.Until)
	assert.Empty(t, s.Leases)
}

func TestState_ForgetAfterStartsAtLastLeaseExpiry(t *testing.T) {
	config := newConfig(consecutive)
	config.ForgetAfter = time.Minute
	s, _, _ := forkState(config, "fffff")
	require.True(t, s.AcquireLease(config, baseTime+10*sec, 1))
	s.Advance(config, baseTime+75*sec-1)
	require.False(t, s.HoldsLease(1) || s.IsClosed())
	s.Advance(config, baseTime+75*sec)
	assert.True(t, s.IsClosed())
}

func TestCountDeferred_EqualsSequentialCounts(t *testing.T) {
	config := newConfig(consecutive, sliding, fixed, exact, long)
	for _, successes := range []int64{1, 5, 6, 7, 2500} {
		_, deferred, direct := forkState(config, "fsfs")
		require.Greater(t, deferred.DeferUntil(config), baseTime)
		deferred.CountDeferred(successes)
		for range successes {
			direct.Count(config, baseTime, false)
		}
		countCalls(config, &deferred, baseTime, "fs")
		countCalls(config, &direct, baseTime, "fs")
		for i := range config.Rules {
			assert.Equal(t, direct.Counters[i].Buckets, deferred.Counters[i].Buckets)
		}
	}
}

func TestDeferUntil_ZeroWhenSuccessAffectsTrip(t *testing.T) {
	for name, rule := range map[string]circuit.Rule{
		"it resets consecutive failures": consecutive,
		"it reaches MinCalls":            {MinFailures: 1, MinCalls: 3, Rate: 0.5, Window: sliding.Window},
		"it helps fill the window":       {MinFailures: 1, MinCalls: 4, Rate: 0.5, Window: circuit.Window{Last: 4}},
	} {
		config := newConfig(rule)
		s, _, _ := forkState(config, "ff")
		assert.Zero(t, s.DeferUntil(config), name)
	}
}

func TestCloneForConfig_KeepsCommonWindowsWithoutAliasing(t *testing.T) {
	before, after := newConfig(consecutive, exact), newConfig(exact, sliding)
	s, unchanged, _ := forkState(before, "ff")
	clone := s.CloneForConfig(after)
	countCalls(after, &clone, baseTime, "f")
	assert.EqualValues(t, 3, clone.Counters[0].Total().Failures)
	assert.EqualValues(t, 1, clone.Counters[1].Total().Failures)
	assert.Equal(t, unchanged, s)
}

func TestAdd_Saturates(t *testing.T) {
	assert.Equal(t, circuit.Forever, circuit.Add(baseTime, circuit.Forever))
}

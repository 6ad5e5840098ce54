package circuit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/circuit"
)

const (
	sec      = time.Second
	baseTime = 1_800_000_000 * sec
)

var (
	consecutive = circuit.Rule{MinFailures: 5}
	sliding     = circuit.Rule{MinFailures: 5, Span: 10 * sec}
	fixed       = circuit.Rule{MinFailures: 5, Span: 10 * sec, Fixed: true}
	exact       = circuit.Rule{MinFailures: 5, Last: 6}
	long        = circuit.Rule{MinFailures: 5, Last: 2000}
)

func newConfig(rules ...circuit.Rule) *circuit.Config {
	return &circuit.Config{
		Rules: rules, Probes: 2, MaxLeases: 2, ProbeTimeout: 5 * sec,
		Cooldown: func(opening int) time.Duration { return time.Duration(opening) * 10 * sec },
	}
}

// countCalls counts calls at one moment: f for a failure, and s for a success.
func countCalls(c *circuit.Config, s *circuit.State, now circuit.Time, calls string) {
	s.Advance(c, now)
	for _, call := range calls {
		s.Count(c, now, call == 'f')
	}
}

// forkState returns a state that has seen calls at baseTime, and two copies of it.
func forkState(c *circuit.Config, calls string) (base, local, stored circuit.State) {
	base = circuit.New(c)
	countCalls(c, &base, baseTime, calls)
	return base, base.Clone(), base.Clone()
}

func TestMerge_AddsOnlyCountsSinceBase(t *testing.T) {
	for name, c := range map[string]struct {
		rule                circuit.Rule
		base, stored, local string
		expected            circuit.Count
	}{
		"consecutive failures add up":                  {consecutive, "f", "f", "ff", circuit.Count{Calls: 4, Failures: 4}},
		"a local success resets consecutive failures":  {consecutive, "", "fff", "sf", circuit.Count{Calls: 1, Failures: 1}},
		"a stored success resets consecutive failures": {consecutive, "fff", "s", "f", circuit.Count{Calls: 1, Failures: 1}},
		"a sliding window":                             {sliding, "fs", "sf", "ssf", circuit.Count{Calls: 7, Failures: 3}},
		"a fixed window":                               {fixed, "fs", "sf", "ssf", circuit.Count{Calls: 7, Failures: 3}},
		"local calls push out the oldest":              {exact, "ff", "sfs", "ssf", circuit.Count{Calls: 6, Failures: 2}},
		"local calls fill the whole window":            {exact, "f", "fff", "ffsssssf", circuit.Count{Calls: 6, Failures: 1}},
		"a long window of calls":                       {long, "fs", "sf", "ssf", circuit.Count{Calls: 7, Failures: 3}},
	} {
		t.Run(name, func(t *testing.T) {
			config := newConfig(c.rule)
			base, local, stored := forkState(config, c.base)
			countCalls(config, &stored, baseTime+sec, c.stored)
			unchanged := local.Clone()
			require.False(t, stored.Merge(config, baseTime+sec, &base, &unchanged, circuit.StoredWins))
			countCalls(config, &local, baseTime+2*sec, c.local)
			require.True(t, stored.Merge(config, baseTime+3*sec, &base, &local, circuit.StoredWins))
			assert.Equal(t, c.expected, stored.Counters[0].Total())
		})
	}
}

func TestMerge_OpensWhenSumMeetsAnyRule(t *testing.T) {
	config := newConfig(consecutive, sliding)
	base, local, stored := forkState(config, "")
	countCalls(config, &stored, baseTime, "fsff")
	countCalls(config, &local, baseTime, "fsf")
	stored.Merge(config, baseTime+sec, &base, &local, circuit.StoredWins)
	assert.Equal(t, baseTime+11*sec, stored.Until)
}

func TestMerge_DropsCountsBeforeMissedTransition(t *testing.T) {
	config := newConfig(sliding)
	base, local, stored := forkState(config, "")
	countCalls(config, &local, baseTime, "ff")
	stored.Reset(baseTime + sec)
	assert.False(t, stored.Merge(config, baseTime+2*sec, &base, &local, circuit.StoredWins))
}

func TestMerge_ResolvesConflictByPrecedence(t *testing.T) {
	config := newConfig(consecutive)
	type change = func(*circuit.State, circuit.Time)
	noOp := func(*circuit.State, circuit.Time) {}
	tripBreaker := func(s *circuit.State, now circuit.Time) { countCalls(config, s, now, "fffff") }
	reset := (*circuit.State).Reset
	openFor := func(s *circuit.State, now circuit.Time) { s.OpenFor(now, time.Hour) }
	const earlier, later = baseTime + sec, baseTime + 3*sec
	for name, c := range map[string]struct {
		stored, local change
		localAt       circuit.Time
		precedence    circuit.Precedence
		localWins     bool
	}{
		"a change with no conflict wins":      {noOp, tripBreaker, earlier, circuit.StoredWins, true},
		"an ordinary change loses":            {reset, tripBreaker, later, circuit.StoredWins, false},
		"a later one made offline wins":       {reset, tripBreaker, later, circuit.LaterWins, true},
		"an earlier one doesn't":              {reset, tripBreaker, earlier, circuit.LaterWins, false},
		"of two openings the stored wins":     {tripBreaker, tripBreaker, later, circuit.LaterWins, false},
		"a command wins, even if earlier":     {tripBreaker, reset, earlier, circuit.LocalWins, true},
		"OpenFor outlasts a later recovery":   {openFor, reset, later, circuit.LaterWins, false},
		"OpenFor outlasts an earlier command": {openFor, reset, earlier, circuit.LocalWins, false},
		"OpenFor loses to a later command":    {openFor, reset, later, circuit.LocalWins, true},
	} {
		t.Run(name, func(t *testing.T) {
			base, local, stored := forkState(config, "")
			c.stored(&stored, baseTime+2*sec)
			c.local(&local, c.localAt)
			expected, epoch := stored.Until, stored.Epoch
			if c.localWins {
				expected = local.Until
			}
			require.Equal(t, c.localWins, stored.Merge(config, later, &base, &local, c.precedence))
			assert.Equal(t, expected, stored.Until)
			assert.Equal(t, c.localWins, stored.Epoch > epoch)
		})
	}
}

func TestMerge_LimitsLeasesAndSumsProbes(t *testing.T) {
	config, now := newConfig(consecutive), baseTime+10*sec
	base, local, stored := forkState(config, "fffff")
	require.True(t, stored.AcquireLease(config, now, 1))
	require.True(t, local.AcquireLease(config, now, 3) && local.AcquireLease(config, now, 5))
	stored.Merge(config, now, &base, &local, circuit.StoredWins)
	require.True(t, stored.HoldsLease(3))
	require.False(t, stored.HoldsLease(5), "only two probes are allowed")

	base, local = stored.Clone(), stored.Clone()
	stored.ReleaseLease(now, 1)
	stored.RecordProbe(config, now, false)
	local.ReleaseLease(now, 3)
	local.RecordProbe(config, now, false)
	require.False(t, stored.IsClosed() || local.IsClosed())
	stored.Merge(config, now, &base, &local, circuit.StoredWins)
	assert.True(t, stored.IsClosed())
}

package retry_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestForService_KeepsUserSettings(t *testing.T) {
	own, shared := &retry.Budget{Burst: 1}, new(retry.Budget)
	full := retry.Policy{Name: "mine", Schedule: retry.Constant(sec), Budget: own, AttemptTimeout: sec}
	assert.Equal(t, full, full.ForService("db", shared))

	defaults := retry.Policy{}.ForService("db", shared)
	assert.Equal(t, "db", defaults.Name)
	assert.Same(t, shared, defaults.Budget)
	assert.Equal(t, "Exponential(2).Cap(6s).Jitter(0.2).Limit(9)", defaults.Schedule.String())
	assert.Equal(t, 20*sec, defaults.SoftMaxElapsed)
	assert.Zero(t, defaults.MaxElapsed)
	assert.Equal(t, defaults, defaults.ForService("other", nil))
}

func TestPolicyNext_StopsOnlyForADeadLetter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Steps(sec, 2*sec), If: func(err error) bool { return !errors.Is(err, errors.ErrUnsupported) }}
		const stop = 0
		for _, c := range []struct {
			attempt  int
			err      error
			expected time.Duration
		}{
			{1, errBoom, sec}, {2, errBoom, 2 * sec}, {3, errBoom, stop}, {9, retry.Progress(errBoom), sec},
			{1, nil, stop}, {1, retry.Permanent(errBoom), stop}, {1, errors.ErrUnsupported, stop},
			{1, retry.After(time.Minute, errBoom), time.Minute}, {3, retry.After(time.Minute, errBoom), stop},
			{1, retry.After(time.Hour, errBoom), time.Hour}, {3, retry.After(time.Hour, errBoom), time.Hour},
			{1, retry.ErrOpen, sec}, {1, newRejection(time.Hour), time.Hour}, {9, newRejection(5 * sec), 5 * sec},
			{1, retry.ErrBudget, sec}, {9, retry.ErrBudget, 2 * sec},
		} {
			d, ok := p.Next(c.attempt, c.err)
			assert.Equal(t, c.expected != stop, ok, c)
			assert.True(t, c.expected <= d && d <= c.expected+c.expected/10, c)
		}
		_, ok := retry.Policy{MaxElapsed: -1}.Next(1, errBoom)
		assert.False(t, ok)
		d, _ := retry.Policy{Schedule: retry.Steps(0, sec)}.Next(5, retry.Progress(errBoom))
		assert.Equal(t, sec, d)
	})
}

func TestPolicyNext_KeepsARejectedSingleAttemptJob(t *testing.T) {
	once := retry.Policy{MaxElapsed: -1}
	for _, err := range []error{retry.ErrOpen, retry.ErrBudget, retry.After(time.Hour, errBoom)} {
		wait, ok := once.Next(1, err)
		assert.True(t, ok, err)
		assert.GreaterOrEqual(t, wait, sec, err)
	}
	_, ok := once.Next(1, errBoom)
	assert.False(t, ok)
}

func TestPolicyBreaker_GuardsEachAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Constant(ms).Limit(9), Breaker: &retry.Breaker{Name: "db", Trip: retry.Consecutive(3), Cooldown: retry.Constant(time.Minute)}}
		_, err := retry.Do(t.Context(), p, newFakeOp(errBoom).op)
		requireGaveUp(t, err, retry.ErrOpen, 3)
		require.ErrorIs(t, err, errBoom)
		_, err = retry.Do(t.Context(), p, newUnreachableOp(t))
		requireGaveUp(t, err, retry.ErrOpen, 0)

		p.WaitWhenOpen = true
		_, err = retry.Do(t.Context(), p, newFakeOp(nil).op)
		require.NoError(t, err)
		assert.Equal(t, retry.Closed, p.Breaker.State())
	})
}

func TestPolicyBreaker_CountsWhatIfAccepts(t *testing.T) {
	isBoom := func(err error) bool { return errors.Is(err, errBoom) }
	waitForTimeout := func(ctx context.Context) (int, error) { <-ctx.Done(); return 0, errBoom }
	for name, c := range map[string]struct {
		isFailure func(error) bool
		op        retry.Op[int]
		expected  retry.State
	}{
		"accepted by If":                {nil, newConstantOp(0, errBoom), retry.Open},
		"declined by If":                {nil, newConstantOp(0, io.EOF), retry.Closed},
		"Permanent":                     {nil, newConstantOp(0, retry.Permanent(errBoom)), retry.Closed},
		"AttemptTimeout":                {nil, waitForTimeout, retry.Open},
		"IsFailure accepts what If not": {func(error) bool { return true }, newConstantOp(0, io.EOF), retry.Open},
		"IsFailure declines":            {func(error) bool { return false }, newConstantOp(0, errBoom), retry.Closed},
	} {
		runInBubble(t, name, func(t *testing.T) {
			breaker := &retry.Breaker{Trip: retry.Consecutive(1), IsFailure: c.isFailure}
			_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Steps(), If: isBoom, AttemptTimeout: sec, Breaker: breaker}, c.op)
			require.Error(t, err)
			assert.Equal(t, c.expected, breaker.State())
		})
	}
}

func TestPolicyBreaker_CountsAPanicAsAFailure(t *testing.T) {
	p := retry.Policy{Breaker: &retry.Breaker{Trip: retry.Consecutive(1)}}
	assert.Equal(t, "bug", capturePanic(func() { _ = retry.Run(t.Context(), p, func(context.Context) error { panic("bug") }) }))
	assert.Equal(t, retry.Open, p.Breaker.State())
}

func TestPolicyBreaker_UsesThePolicysHookIfItHasNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var policyEvents, ownEvents eventRecorder
		for _, breaker := range []*retry.Breaker{{Name: "none"}, {Name: "own", OnEvent: ownEvents.hook}} {
			breaker.Trip = retry.Consecutive(2)
			p := retry.Policy{Schedule: retry.Constant(ms), Breaker: breaker, OnEvent: policyEvents.hook}
			_, err := retry.Do(t.Context(), p, newFakeOp(errBoom, errBoom, nil).op)
			require.NoError(t, err)
		}
		for _, events := range []*eventRecorder{&policyEvents, &ownEvents} {
			assert.Equal(t, []retry.State{retry.Open, retry.HalfOpen, retry.Closed}, events.listStates())
			assert.Len(t, events.filterByKind(retry.BreakerStarted), 1)
			assert.Len(t, events.filterByKind(retry.Rejected), 1)
		}
	})
}

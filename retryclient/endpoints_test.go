package retryclient_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// runRoutedCall runs one call of a new client over current.
func runRoutedCall(t *testing.T, endpoints *retryclient.Endpoints[string], current []string, send func(context.Context, string) retryclient.Outcome) error {
	t.Helper()
	call, err := new(retryclient.Services).NewCall(new(retryclient.Config), "users", nil)
	require.NoError(t, err)
	return call.Run(t.Context(), func(ctx context.Context) retryclient.Outcome { return call.Route(ctx, endpoints, current, send) })
}

func TestRoute_PersistentErrorVisitsEachEndpointOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var endpoints retryclient.Endpoints[string]
		var visited []string
		errExpired := errors.New("certificate has expired")
		err := runRoutedCall(t, &endpoints, []string{"a", "b", "c", "a"}, func(_ context.Context, endpoint string) retryclient.Outcome {
			assert.False(t, endpoints.IsEveryEndpointFailing())
			visited = append(visited, endpoint)
			return retryclient.Outcome{Err: errExpired, Failure: true, Persistent: true, Delivery: retryclient.Unprocessed}
		})
		require.ErrorIs(t, err, errExpired)
		assert.ElementsMatch(t, []string{"a", "b", "c"}, visited)
		assert.True(t, endpoints.IsEveryEndpointFailing())
	})
}

func TestRoute_PanicReleasesAttempt(t *testing.T) {
	var endpoints retryclient.Endpoints[string]
	assert.Panics(t, func() {
		_ = runRoutedCall(t, &endpoints, []string{"a"}, func(context.Context, string) retryclient.Outcome { panic("boom") })
	})
	assert.Zero(t, endpoints.Stats()[0].InFlight)
}

func TestRoute_NoEndpoints(t *testing.T) {
	assert.ErrorContains(t, runRoutedCall(t, new(retryclient.Endpoints[string]), nil, nil), "no endpoints")
}

func TestCall_LoopInHookKeepsItsOwnLimiter(t *testing.T) {
	call := newTestClient(retryclient.Config{LimitConcurrency: true}).newCall(t, retryclient.ReadOnly)
	call.RoutesAttempts = true
	reportLimiter := new(retry.Limiter)
	var inFlight []int
	call.Policy.OnEvent = func(ctx context.Context, _ retry.Event) {
		assert.NoError(t, retry.Run(ctx, retry.Policy{Limiter: reportLimiter}, func(context.Context) error {
			inFlight = append(inFlight, reportLimiter.Stats().InFlight)
			return nil
		}))
	}
	require.NoError(t, call.Run(t.Context(), func(ctx context.Context) retryclient.Outcome {
		return call.SendUnrouted(ctx, func(context.Context) retryclient.Outcome { return retryclient.Outcome{} })
	}))
	assert.Equal(t, []int{1}, inFlight, "during LimiterStarted")
}

func TestCall_NestedLoopKeepsItsOwnLimiter(t *testing.T) {
	call := newTestClient(retryclient.Config{LimitConcurrency: true}).newCall(t, retryclient.ReadOnly)
	call.RoutesAttempts = true
	lookupLimiter := new(retry.Limiter)
	var inFlight [][2]int // of the call's limiter and of lookupLimiter
	recordInFlight := func(context.Context) error {
		inFlight = append(inFlight, [2]int{call.Policy.Limiter.Stats().InFlight, lookupLimiter.Stats().InFlight})
		return nil
	}
	require.NoError(t, call.Run(t.Context(), func(ctx context.Context) retryclient.Outcome {
		require.NoError(t, retry.Run(ctx, retry.Policy{Limiter: lookupLimiter}, recordInFlight))
		return call.SendUnrouted(ctx, func(ctx context.Context) retryclient.Outcome {
			return retryclient.Outcome{Err: recordInFlight(ctx)}
		})
	}))
	assert.Equal(t, [][2]int{{0, 1}, {1, 0}}, inFlight)
}

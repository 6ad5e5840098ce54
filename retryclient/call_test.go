package retryclient_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

var errService = errors.New("service error")

// A testClient is a client whose attempts end with the outcomes that a test lists.
type testClient struct {
	retryclient.Config
	services retryclient.Services
	events   []retry.Event
}

func newTestClient(config retryclient.Config) *testClient {
	c := &testClient{Config: config}
	c.Policy.OnEvent = func(_ context.Context, e retry.Event) { c.events = append(c.events, e) }
	return c
}

func (c *testClient) newCall(t *testing.T, idempotency retryclient.Idempotency) *retryclient.Call {
	t.Helper()
	call, err := c.services.NewCall(&c.Config, "service", nil)
	require.NoError(t, err)
	call.Idempotency = idempotency
	return call
}

// runCall gives the attempts these outcomes in order, and repeats the last.
func (c *testClient) runCall(t *testing.T, idempotency retryclient.Idempotency, outcomes ...retryclient.Outcome) (*retryclient.Call, error) {
	t.Helper()
	call := c.newCall(t, idempotency)
	return call, call.Run(t.Context(), func(context.Context) retryclient.Outcome {
		return outcomes[min(call.NextAttempt(), len(outcomes))-1]
	})
}

func (c *testClient) countEvents(kind retry.EventKind) (count int) {
	for _, e := range c.events {
		if e.Kind == kind {
			count++
		}
	}
	return count
}

func newFailure(delivery retryclient.Delivery) retryclient.Outcome {
	return retryclient.Outcome{Err: errService, Failure: true, Retryable: true, Delivery: delivery}
}

func TestCall_ResendsOnlyWhatIsSafe(t *testing.T) {
	type outcomes = []retryclient.Outcome
	var (
		success     retryclient.Outcome
		lost        = newFailure(retryclient.NoResponse)
		serverError = newFailure(retryclient.ServerError)
		unprocessed = newFailure(retryclient.Unprocessed)
		notFound    = retryclient.Outcome{Err: errService, Delivery: retryclient.Declined}
		conflict    = retryclient.Outcome{Err: errService, Delivery: retryclient.Declined, Conflict: true}
		inProgress  = retryclient.Outcome{Err: errService, Delivery: retryclient.Declined, InProgress: true}
		local       = retryclient.Outcome{Err: errService, Delivery: retryclient.Unprocessed, Local: true, Retryable: true}
		blocked     = retryclient.Outcome{Err: errService, Delivery: retryclient.Unprocessed, Retryable: true, RetryBlocker: "the body was consumed"}
		resent      = retryclient.Outcome{Err: errService, Delivery: retryclient.Unprocessed, Retryable: true, Resent: true}
	)
	for name, c := range map[string]struct {
		idempotency               retryclient.Idempotency
		outcomes                  outcomes
		attempts                  int
		message                   string
		isUnknown, hasOwnConflict bool
	}{
		"a read is retried":                 {retryclient.ReadOnly, outcomes{lost, serverError, success}, 3, "", false, false},
		"a read is exhausted":               {retryclient.ReadOnly, outcomes{lost}, 10, "gave up after 10 attempts", false, false},
		"an idempotent write is retried":    {retryclient.Idempotent, outcomes{lost, success}, 2, "", false, false},
		"an idempotent write is exhausted":  {retryclient.Idempotent, outcomes{lost, unprocessed}, 10, "may or may not", true, false},
		"an unprocessed write is retried":   {retryclient.NotIdempotent, outcomes{unprocessed, success}, 2, "", false, false},
		"an unprocessed write is exhausted": {retryclient.NotIdempotent, outcomes{unprocessed}, 10, "gave up", false, false},
		"a lost write":                      {retryclient.NotIdempotent, outcomes{lost}, 1, "not retried: the request is not idempotent", true, false},
		"a failed write":                    {retryclient.NotIdempotent, outcomes{serverError}, 1, "may or may not", true, false},
		"a write that was resent below":     {retryclient.NotIdempotent, outcomes{resent}, 1, "may or may not", true, false},
		"a definite error":                  {retryclient.NotIdempotent, outcomes{notFound}, 1, "service error", false, false},
		"a local error":                     {retryclient.ReadOnly, outcomes{local}, 1, "service error", false, false},
		"a blocked retry":                   {retryclient.ReadOnly, outcomes{blocked}, 1, "not retried: the body was consumed", false, false},
		"a real conflict":                   {retryclient.Idempotent, outcomes{unprocessed, conflict}, 2, "service error", false, false},
		"a conflict with itself":            {retryclient.Idempotent, outcomes{serverError, conflict}, 2, "may have caused this conflict", true, true},
		"a read cannot conflict":            {retryclient.ReadOnly, outcomes{lost, conflict}, 2, "service error", false, false},
		"still running":                     {retryclient.Idempotent, outcomes{lost, inProgress, inProgress, success}, 4, "", false, false},
		"not running after a response":      {retryclient.Idempotent, outcomes{serverError, inProgress}, 2, "service error", true, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				call, err := newTestClient(retryclient.Config{}).runCall(t, c.idempotency, c.outcomes...)
				assert.Equal(t, c.attempts, call.AttemptCount())
				assert.Equal(t, c.isUnknown, errors.Is(err, retry.ErrOutcomeUnknown))
				assert.Equal(t, c.hasOwnConflict, call.HasOwnConflict())
				assert.False(t, retry.IsPermanent(err), "the decision must not reach an outer loop")
				if c.message == "" {
					require.NoError(t, err)
					return
				}
				require.ErrorIs(t, err, errService)
				require.ErrorContains(t, err, c.message)
			})
		})
	}
}

func TestCall_FailedWritesDoNotRefillTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := newTestClient(retryclient.Config{Policy: retry.Policy{MaxQueueWait: -1, Schedule: retry.Constant(0).Limit(9)}})
		for range 50 {
			_, _ = client.runCall(t, retryclient.NotIdempotent, newFailure(retryclient.ServerError))
		}
		call, err := client.runCall(t, retryclient.ReadOnly, newFailure(retryclient.ServerError))
		require.ErrorIs(t, err, retry.ErrBudget)
		assert.Equal(t, 1, call.AttemptCount())
	})
}

func TestCall_CountsAgainstTheBreaker(t *testing.T) {
	for name, c := range map[string]struct {
		outcome  retryclient.Outcome
		failures int // after one earlier failure
	}{
		"a failure":             {retryclient.Outcome{Err: errService, Failure: true}, 2},
		"a success":             {retryclient.Outcome{}, 0},
		"a definite error":      {retryclient.Outcome{Err: errService, Delivery: retryclient.Declined}, 0},
		"throttling":            {retryclient.Outcome{Err: errService, Throttled: true}, 0},
		"a local error":         {retryclient.Outcome{Err: errService, Local: true, Failure: true}, 1},
		"a timeout, no failure": {retryclient.Outcome{Err: errService, Timeout: true}, 1},
		"ten attempts":          {newFailure(retryclient.NoResponse), 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := newTestClient(retryclient.Config{Breakers: new(retry.Group)})
				_, _ = client.runCall(t, retryclient.ReadOnly, retryclient.Outcome{Err: errService, Failure: true})
				_, _ = client.runCall(t, retryclient.ReadOnly, c.outcome)
				assert.Equal(t, c.failures, client.Breakers.Get("service").Stats().Failures)
			})
		})
	}
}

func TestCall_SlowCanceledAttemptIsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := &retry.Breaker{Trip: retry.Consecutive(1), SlowCall: time.Second}
		client := newTestClient(retryclient.Config{Policy: retry.Policy{Breaker: breaker}})
		for _, c := range []struct {
			after    time.Duration
			expected retry.State
		}{{time.Millisecond, retry.Closed}, {2 * time.Second, retry.Open}} {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(c.after, cancel)
			err := client.newCall(t, retryclient.NotIdempotent).Run(ctx, func(ctx context.Context) retryclient.Outcome {
				<-ctx.Done()
				return retryclient.Outcome{Err: ctx.Err(), Local: true}
			})
			require.ErrorIs(t, err, context.Canceled)
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.Equal(t, c.expected, breaker.State())
		}
	})
}

func TestCall_AppliesAttemptTimeoutAndRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := newTestClient(retryclient.Config{Policy: retry.Policy{Schedule: retry.Constant(0).Limit(1), AttemptTimeout: time.Second}})
		start, releaseCount := time.Now(), 0
		err := client.newCall(t, retryclient.ReadOnly).Run(t.Context(), func(ctx context.Context) retryclient.Outcome {
			<-ctx.Done()
			return retryclient.Outcome{Err: errService, Retryable: true, RetryAfter: 10 * time.Second, BeforeRetry: func(context.Context) { releaseCount++ }}
		})
		require.ErrorIs(t, err, retry.ErrExhausted)
		assert.InDelta(t, 12.5, time.Since(start).Seconds(), 0.5)
		assert.Equal(t, 1, releaseCount, "the last response is not released")
	})
}

func TestCall_PolicyIfDeclines(t *testing.T) {
	client := newTestClient(retryclient.Config{Policy: retry.Policy{If: func(error) bool { return false }}})
	call, err := client.runCall(t, retryclient.ReadOnly, newFailure(retryclient.NoResponse))
	assert.Same(t, errService, err)
	assert.Equal(t, 1, call.AttemptCount())
}

func TestEndBody_FailedBodiesOpenTheBreaker(t *testing.T) {
	client := newTestClient(retryclient.Config{Breakers: new(retry.Group)})
	breaker := client.Breakers.Get("service")
	readBodies := func(count int, bodyErr error) {
		for range count {
			call, err := client.runCall(t, retryclient.ReadOnly, retryclient.Outcome{HasBody: true})
			require.NoError(t, err)
			call.EndBody(t.Context(), retryclient.Outcome{Err: bodyErr, Failure: true})
		}
	}
	readBodies(9, errService)
	readBodies(1, nil)
	assert.Zero(t, breaker.Stats().Failures)
	readBodies(10, errService)
	assert.Equal(t, retry.Open, breaker.State())
	assert.Equal(t, 19, client.countEvents(retry.BodyFailed))
}

func TestNewCall_RejectsAnInvalidHedge(t *testing.T) {
	var services retryclient.Services
	for _, share := range []float64{5, -1, math.NaN()} {
		_, err := services.NewCall(&retryclient.Config{Hedge: share}, "service", nil)
		require.ErrorContains(t, err, fmt.Sprint("Hedge is ", share))
	}
	_, err := services.NewCall(new(retryclient.Config), "service", &retry.Policy{Client: retry.ClientPolicy{Hedge: 5}})
	require.ErrorContains(t, err, "Policy.Client.Hedge is 5")
}

func TestNewCall_InheritsTheHook(t *testing.T) {
	client := newTestClient(retryclient.Config{PolicyFor: func(string) retry.Policy { return retry.Policy{MaxElapsed: time.Hour} }})
	for _, override := range []*retry.Policy{nil, {Name: "own"}} {
		call, err := client.services.NewCall(&client.Config, "service", override)
		require.NoError(t, err)
		assert.Equal(t, override == nil, call.Policy.MaxElapsed == time.Hour)
		call.Emit(t.Context(), retry.Event{Kind: retry.Resumed})
	}
	assert.Equal(t, []retry.Event{{Kind: retry.Resumed, Name: "service"}, {Kind: retry.Resumed, Name: "own"}}, client.events)
}

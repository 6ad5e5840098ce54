package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestDo_AttemptsAndLimits(t *testing.T) {
	runInBubble(t, "returns the value that succeeds", func(t *testing.T) {
		n, err := retry.Do(t.Context(), retry.Schedule{}, newFakeOp(errBoom, errBoom, nil).op)
		require.NoError(t, err)
		assert.Equal(t, 3, n)
	})
	runInBubble(t, "two attempts make one wait", func(t *testing.T) {
		work := newFakeOp(errBoom)
		n, err := retry.With(retry.Policy{Name: "db", Schedule: retry.Steps(2 * sec)}, work.op)(t.Context())
		requireGaveUp(t, err, retry.ErrExhausted, 2)
		require.ErrorIs(t, err, errBoom)
		require.EqualError(t, err, `retry: "db" gave up after 2 attempts (retry limit reached): boom`)
		assert.Equal(t, 2, n, "the last value")
		assert.Equal(t, 2*sec, work.elapsed())
	})
	runInBubble(t, "a wait past the deadline is not begun", func(t *testing.T) {
		work := newFakeOp(errBoom)
		_, err := retry.Do(newTimeoutContext(t, sec), retry.Constant(time.Hour), work.op)
		requireGaveUp(t, err, context.DeadlineExceeded, 1)
		require.ErrorIs(t, err, errBoom)
		assert.Zero(t, work.elapsed())
	})
	runInBubble(t, "MaxElapsed lifts the default limit", func(t *testing.T) {
		work := newFakeOp(errBoom)
		_, err := retry.Do(t.Context(), retry.Policy{MaxElapsed: time.Minute}, work.op)
		require.ErrorIs(t, err, retry.ErrExhausted)
		require.ErrorContains(t, err, "MaxElapsed")
		assert.InDelta(t, 55, work.elapsed().Seconds(), 5)
	})
	runInBubble(t, "a negative MaxElapsed has passed", func(t *testing.T) {
		for _, limit := range []time.Duration{-1, math.MinInt64} {
			work := newFakeOp(errBoom)
			work.takes = sec
			_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(0), MaxElapsed: limit}, work.op)
			requireGaveUp(t, err, retry.ErrExhausted, 1)
		}
	})
	runInBubble(t, "a slow hook can't push an attempt past MaxElapsed", func(t *testing.T) {
		slowHook := func(context.Context, retry.Event) { time.Sleep(time.Minute) }
		_, err := retry.Do(t.Context(), retry.Policy{MaxElapsed: sec, OnEvent: slowHook}, newFakeOp(errBoom).op)
		requireGaveUp(t, err, retry.ErrExhausted, 1)
	})
	runInBubble(t, "an attempt's own timeout is retried", func(t *testing.T) {
		err := retry.Run(t.Context(), retry.Policy{AttemptTimeout: sec}, func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		})
		requireGaveUp(t, err, retry.ErrExhausted, 5)
	})
	runInBubble(t, "If declines for its own loop only", func(t *testing.T) {
		work := newFakeOp(errBoom)
		inner := retry.With(retry.Policy{If: func(error) bool { return false }}, work.op)
		_, err := inner(t.Context())
		assert.Same(t, errBoom, err)
		_, err = retry.Do(t.Context(), retry.Schedule{}, inner)
		requireGaveUp(t, err, retry.ErrExhausted, 5)
	})
	runInBubble(t, "Wake ends each delay, and once if closed", func(t *testing.T) {
		wake, work := make(chan struct{}), newFakeOp(errBoom)
		go func() {
			time.Sleep(sec)
			wake <- struct{}{}
			time.Sleep(sec)
			close(wake)
		}()
		_, _ = retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(10 * sec).Limit(4), Wake: wake}, work.op)
		assert.Equal(t, toDurations(0, 1, 2, 12, 22), work.calls)
	})
}

func TestDo_StopsOnCancellation(t *testing.T) {
	errShutdown := errors.New("shutting down")
	for name, c := range map[string]struct {
		delay    time.Duration
		attempts int
	}{"before": {0, 0}, "in the op": {0, 1}, "in the hook": {0, 1}, "in the wait": {time.Hour, 1}} {
		runInBubble(t, name, func(t *testing.T) {
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			cancelAt := func(moment string) {
				if moment == name {
					cancel(errShutdown)
				}
			}
			cancelAt("before")
			time.AfterFunc(sec, func() { cancelAt("in the wait") })
			p := retry.Policy{Schedule: retry.Constant(c.delay)}
			if name == "in the hook" {
				p.OnEvent = func(context.Context, retry.Event) { cancelAt(name) }
			}
			calls := 0
			err := retry.Run(ctx, p, func(context.Context) error { calls++; cancelAt("in the op"); return errBoom })
			requireGaveUp(t, err, context.Canceled, c.attempts)
			require.ErrorIs(t, err, errShutdown)
			assert.Equal(t, c.attempts, calls)
		})
	}
}

func (throttledError) Error() string { return "throttled" }

func TestPoll_LastAttemptAndPendingResults(t *testing.T) {
	doubling := retry.Exponential(2).From(sec)
	for name, limit := range map[string][2]time.Duration{"deadline": {time.Minute, 0}, "MaxElapsed": {time.Hour, time.Minute}} {
		for _, readyAt := range []time.Duration{35 * sec, time.Hour} {
			runInBubble(t, fmt.Sprint("polls once more before the ", name, ", ready at ", readyAt), func(t *testing.T) {
				work := newFakeOp(nil)
				n, err := retry.Poll(newTimeoutContext(t, limit[0]), retry.Policy{Schedule: doubling, MaxElapsed: limit[1]}, work.op,
					func(int) bool { return work.elapsed() >= readyAt })
				assert.Equal(t, readyAt < time.Minute, err == nil, err)
				assert.Equal(t, 7, n)
				assert.InDelta(t, 59, work.elapsed().Seconds(), 0.01)
			})
		}
	}
	runInBubble(t, "the last attempt has time to finish", func(t *testing.T) {
		for _, delay := range []time.Duration{time.Hour, 56 * sec} {
			work := newFakeOp(nil)
			work.takes = 3 * sec
			_, _ = retry.Poll(newTimeoutContext(t, time.Minute), retry.Constant(delay), work.op, func(int) bool { return false })
			assert.Len(t, work.calls, 2)
			assert.Less(t, work.elapsed(), time.Minute)
		}
	})
	runInBubble(t, "the last attempt obeys a Retry-After delay", func(t *testing.T) {
		_, err := retry.Poll(newTimeoutContext(t, time.Minute), doubling, newFakeOp(retry.After(90*sec, errBoom)).op, func(int) bool { return true })
		requireGaveUp(t, err, context.DeadlineExceeded, 1)
	})
	runInBubble(t, "not done is no error to If or Budget", func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Constant(0).Limit(9), If: func(error) bool { return false }, Budget: &retry.Budget{Burst: 1}}
		work := newFakeOp(nil)
		_, err := retry.Poll(t.Context(), p, work.op, func(int) bool { return false })
		require.NoError(t, requireGaveUp(t, err, retry.ErrExhausted, 10).Last)
		assert.Zero(t, work.elapsed())
	})
}

func TestPoll_OutlastsInnerBudgetAndBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		spent := &retry.Error{Attempts: 1, Reason: retry.ErrBudget, Last: errBoom}
		work := newFakeOp(spent, newRejection(time.Minute), spent, nil)
		_, err := retry.Poll(t.Context(), retry.Policy{MaxElapsed: 10 * time.Minute}, work.op, func(int) bool { return true })
		require.NoError(t, err)
	})
}

// A contextBody can be read for as long as its context lasts.
type contextBody struct{ ctx context.Context }

func (b contextBody) Read(p []byte) (int, error) { return len(p), b.ctx.Err() }

func (contextBody) Close() error { return nil }

func TestAttemptTimeout_ResponseOutlivesIt(t *testing.T) {
	for name, last := range map[string]error{"a success": nil, "a failure": retry.Permanent(errBoom)} {
		runInBubble(t, name, func(t *testing.T) {
			var contexts []context.Context
			work := newFakeOp(errBoom, last)
			resp, err := retry.Do(t.Context(), retry.Policy{AttemptTimeout: sec}, func(ctx context.Context) (*http.Response, error) {
				contexts = append(contexts, ctx)
				_, err := work.op(ctx)
				return &http.Response{Body: contextBody{ctx}}, err
			})
			require.Equal(t, last, err)
			require.Error(t, contexts[0].Err(), "the result that was dropped")
			if last == nil {
				time.Sleep(time.Hour)
			}
			_, err = resp.Body.Read(make([]byte, 1))
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
			require.Error(t, contexts[1].Err())
		})
	}
}

func TestDo_EmptyBudgetStopsHedging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		hedger := &retry.Hedger{Extra: 0.5, OnEvent: events.hook}
		p := retry.Policy{Schedule: retry.Steps(), Budget: new(retry.Budget)}
		makeCalls := func(n int, takes time.Duration, result error) {
			op := retry.Hedge(hedger, func(ctx context.Context) (int, error) {
				select {
				case <-time.After(takes):
				case <-ctx.Done():
				}
				return 0, result
			}, nil)
			for range n {
				_, _ = retry.Do(t.Context(), p, op)
			}
		}
		makeCalls(50, 10*ms, nil)
		makeCalls(50, ms, errBoom)
		makeCalls(1, sec, errBoom)
		assert.Empty(t, events.filterByKind(retry.Hedged))

		makeCalls(50, 10*ms, nil)
		makeCalls(1, sec, nil)
		assert.Len(t, events.filterByKind(retry.Hedged), 1)
	})
}

func TestPoll_WaitsForALongCooldown(t *testing.T) {
	tenMinutes := retry.Policy{Schedule: retry.Constant(sec), MaxElapsed: 10 * time.Minute}
	runPoll := func(t *testing.T, p retry.Policy, first error) error {
		t.Helper()
		_, err := retry.Poll(t.Context(), p, newFakeOp(first, nil).op, func(int) bool { return true })
		return err
	}
	newOpenError := func(d time.Duration) error {
		breaker := new(retry.Breaker)
		breaker.OpenFor(d)
		return callBreaker(breaker, nil)
	}
	runInBubble(t, "past the default MaxRetryAfter", func(t *testing.T) {
		require.NoError(t, runPoll(t, tenMinutes, newOpenError(5*time.Minute)))
	})
	runInBubble(t, "not past its time limit", func(t *testing.T) {
		requireGaveUp(t, runPoll(t, tenMinutes, newOpenError(time.Hour)), retry.ErrExhausted, 0)
	})
	runInBubble(t, "not past a MaxRetryAfter that the user set", func(t *testing.T) {
		strict := tenMinutes
		strict.MaxRetryAfter = 2 * time.Minute
		requireGaveUp(t, runPoll(t, strict, newOpenError(5*time.Minute)), retry.ErrExhausted, 0)
	})
	runInBubble(t, "not for a server", func(t *testing.T) {
		requireGaveUp(t, runPoll(t, tenMinutes, retry.After(5*time.Minute, errBoom)), retry.ErrExhausted, 1)
	})
}

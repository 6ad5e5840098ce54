package retry_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// runAsClient runs work as the HTTP and gRPC clients would, under p.
func runAsClient(ctx context.Context, p retry.Policy, work *fakeOp) error {
	_, err := retry.Do(ctx, p.ForService("db", new(retry.Budget)), work.op)
	return err
}

func TestForService_DefaultTimeLimit(t *testing.T) {
	runInBubble(t, "ten attempts really last 20s", func(t *testing.T) {
		for range 200 {
			work := newFakeOp(errBoom)
			requireGaveUp(t, runAsClient(t.Context(), retry.Policy{}, work), retry.ErrExhausted, 10)
			require.InDelta(t, 19.7, work.elapsed().Seconds(), 0.3001)
		}
	})
	runInBubble(t, "it never forbids the first retry", func(t *testing.T) {
		for _, takes := range toDurations(19.95, 21, 30, 3600) {
			work := newFakeOp(errBoom)
			work.takes = takes
			requireGaveUp(t, runAsClient(t.Context(), retry.Policy{}, work), retry.ErrExhausted, 2)
		}
	})
	runInBubble(t, "it allows three attempts that time out", func(t *testing.T) {
		for _, timeout := range toDurations(7, 30, 600) {
			work := newFakeOp(context.DeadlineExceeded)
			work.takes = timeout
			requireGaveUp(t, runAsClient(t.Context(), retry.Policy{AttemptTimeout: timeout}, work), retry.ErrExhausted, 3)
		}
	})
	runInBubble(t, "a Retry-After delay is obeyed past it", func(t *testing.T) {
		work := newFakeOp(errBoom, errBoom, retry.After(30*sec, errBoom), nil)
		require.NoError(t, runAsClient(t.Context(), retry.Policy{}, work))
		assert.Greater(t, work.elapsed(), 30*sec)
	})
	runInBubble(t, "a later Retry-After delay is obeyed too", func(t *testing.T) {
		require.NoError(t, runAsClient(t.Context(), retry.Policy{}, newFakeOp(retry.After(sec, errBoom), retry.After(30*sec, errBoom), nil)))
	})
	runInBubble(t, "no retry is scheduled after it, with any MaxRetryAfter", func(t *testing.T) {
		for retryAfter, attempts := range map[time.Duration]int{6 * sec: 5, 15 * sec: 3, 25 * sec: 2} {
			for _, p := range []retry.Policy{{}, {MaxRetryAfter: 30 * sec}, {MaxRetryAfter: time.Hour}} {
				requireGaveUp(t, runAsClient(t.Context(), p, newFakeOp(retry.After(retryAfter, errBoom))), retry.ErrExhausted, attempts)
			}
		}
	})
	runInBubble(t, "time in a throttle's queue doesn't count", func(t *testing.T) {
		p := newThrottledPolicy()
		runAttemptWith(t, p, retry.After(time.Minute, errBoom))
		require.NoError(t, runAsClient(t.Context(), retry.Policy{Throttle: p.Throttle}, newFakeOp(errBoom, errBoom, errBoom, nil)))
		pause := retry.After(time.Minute, errBoom)
		require.NoError(t, runAsClient(t.Context(), retry.Policy{Throttle: p.Throttle}, newFakeOp(pause, pause, errBoom, nil)))
	})
}

func TestMaxElapsed_AlwaysHolds(t *testing.T) {
	replaced := retry.Policy{}.ForService("db", nil)
	replaced.MaxElapsed = 15 * sec
	sameAsDefault := retry.Policy{}.ForService("db", nil)
	sameAsDefault.MaxElapsed = 20 * sec
	for name, p := range map[string]retry.Policy{
		"20s, after ForService":    sameAsDefault,
		"equal to the default":     {MaxElapsed: 20 * sec},
		"beside an AttemptTimeout": {MaxElapsed: 20 * sec, AttemptTimeout: time.Minute},
		"beside a MaxRetryAfter":   {MaxElapsed: 20 * sec, MaxRetryAfter: time.Hour},
		"after ForService":         replaced,
	} {
		runInBubble(t, name, func(t *testing.T) {
			slow := newFakeOp(errBoom)
			slow.takes = 21 * sec
			requireGaveUp(t, runAsClient(t.Context(), p, slow), retry.ErrExhausted, 1)
			requireGaveUp(t, runAsClient(t.Context(), p, newFakeOp(retry.After(30*sec, errBoom))), retry.ErrExhausted, 1)
		})
	}
	runInBubble(t, "a deadline", func(t *testing.T) {
		work := newFakeOp(retry.After(30*sec, errBoom))
		requireGaveUp(t, runAsClient(newTimeoutContext(t, 25*sec), retry.Policy{}, work), context.DeadlineExceeded, 1)
		assert.Zero(t, work.elapsed())
	})
}

func TestMaxElapsed_ReplacesTheDefaultLimit(t *testing.T) {
	fields, err := retry.Backoff{Initial: 5 * sec, Max: 30 * sec}.Schedule()
	require.NoError(t, err)
	withMaxElapsed := func(s retry.Schedule) retry.Policy { return retry.Policy{Schedule: s, MaxElapsed: 5 * time.Minute} }
	for name, p := range map[string]retry.Policy{
		"no schedule":             withMaxElapsed(retry.Schedule{}),
		"in a client":             withMaxElapsed(retry.Schedule{}).ForService("db", new(retry.Budget)),
		"the default with a cap":  withMaxElapsed(retry.Schedule{}.Cap(sec)),
		"a Backoff with no count": withMaxElapsed(fields),
	} {
		runInBubble(t, name, func(t *testing.T) {
			work := newFakeOp(errBoom)
			_, err := retry.Do(t.Context(), p, work.op)
			require.ErrorIs(t, err, errBoom)
			assert.InDelta(t, 285, work.elapsed().Seconds(), 15)
		})
	}
	runInBubble(t, "a count that the user set holds", func(t *testing.T) {
		_, err := retry.Do(t.Context(), withMaxElapsed(fields.Limit(4)), newFakeOp(errBoom).op)
		requireGaveUp(t, err, retry.ErrExhausted, 5)
	})
}

func TestDo_UnlimitedRunNeverGivesUp(t *testing.T) {
	reconnect := retry.Constant(sec)
	runInBubble(t, "it waits out a breaker, without asking If", func(t *testing.T) {
		work := newFakeOp(errBoom, nil)
		p := retry.Policy{Schedule: reconnect, If: func(err error) bool { return errors.Is(err, errBoom) }}
		_, err := retry.Do(t.Context(), p, retry.Guard(newSensitiveBreaker("db"), work.op))
		require.NoError(t, err)
		assert.InDelta(t, 10.5, work.elapsed().Seconds(), 0.5)
	})
	runInBubble(t, "it waits MaxRetryAfter when asked for longer", func(t *testing.T) {
		work := newFakeOp(retry.After(time.Hour, errBoom), newRejection(time.Hour), nil)
		_, err := retry.Do(t.Context(), reconnect, work.op)
		require.NoError(t, err)
		assert.Equal(t, toDurations(0, 120, 240), work.calls)
	})
	runInBubble(t, "it waits out an empty budget", func(t *testing.T) {
		work := newFakeOp(append(slices.Repeat([]error{errBoom}, 500), nil)...)
		_, err := retry.Do(t.Context(), retry.Policy{Schedule: reconnect, Budget: newEmptyBudget()}, work.op)
		require.NoError(t, err)
	})
	runInBubble(t, "only Permanent, If and the context end it", func(t *testing.T) {
		_, err := retry.Do(t.Context(), reconnect, newFakeOp(errBoom, retry.Permanent(io.EOF)).op)
		require.ErrorIs(t, err, io.EOF)
		_, err = retry.Do(t.Context(), retry.Policy{Schedule: reconnect, If: func(error) bool { return false }}, newFakeOp(errBoom).op)
		require.Same(t, errBoom, err)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Hour, cancel)
		_, err = retry.Do(ctx, reconnect, newFakeOp(retry.ErrOpen).op)
		requireGaveUp(t, err, context.Canceled, 0)
	})
	runInBubble(t, "any limit makes a rejection end the run", func(t *testing.T) {
		for _, p := range []retry.Policy{{Schedule: reconnect.Limit(9)}, {Schedule: reconnect, MaxElapsed: time.Hour}} {
			_, err := retry.Do(t.Context(), p, newFakeOp(retry.ErrOpen).op)
			requireGaveUp(t, err, retry.ErrOpen, 0)
		}
		_, err := retry.Do(newTimeoutContext(t, time.Hour), reconnect, newFakeOp(retry.ErrOpen).op)
		requireGaveUp(t, err, retry.ErrOpen, 0)
	})
}

func TestMaxQueueWait_LimitsTheWaitForABudget(t *testing.T) {
	for maxQueueWait, expected := range map[time.Duration]time.Duration{-1: 0, 10 * ms: 10 * ms} {
		runInBubble(t, maxQueueWait.String(), func(t *testing.T) {
			p := retry.Policy{Schedule: retry.Steps(), Budget: new(retry.Budget)}
			for range 100 {
				runAttemptWith(t, p, errBoom)
			}
			p.Schedule, p.MaxQueueWait = retry.Constant(0), maxQueueWait
			work := newFakeOp(errBoom)
			_, err := retry.Do(t.Context(), p, work.op)
			requireGaveUp(t, err, retry.ErrBudget, 1)
			require.ErrorContains(t, err, "the retry budget had no token after a wait of "+expected.String()+", which is MaxQueueWait")
			assert.Equal(t, expected, work.elapsed())
		})
	}
}

func TestThrottle_RejectsAtOnceWhatItCannotAdmitInTime(t *testing.T) {
	for name, c := range map[string]struct {
		timeout, maxQueueWait time.Duration
		message               string
	}{
		"deadline":              {5 * sec, 0, "before the context's deadline"},
		"MaxQueueWait":          {time.Hour, 5 * sec, "within MaxQueueWait; it waited 0s of the 5s allowed"},
		"negative MaxQueueWait": {time.Hour, -1, "within MaxQueueWait"},
	} {
		runInBubble(t, name, func(t *testing.T) {
			p, start := newThrottledPolicy(), time.Now()
			runAttemptWith(t, p, retry.After(time.Minute, errBoom))
			p.MaxQueueWait = c.maxQueueWait
			_, err := retry.Do(newTimeoutContext(t, c.timeout), p, newUnreachableOp(t))
			requireGaveUp(t, err, retry.ErrNotAdmitted, 0)
			require.ErrorContains(t, err, "the throttle (10 attempts a second, next in 1m0s) cannot admit the attempt "+c.message)
			assert.Equal(t, c.maxQueueWait == 0, errors.Is(err, context.DeadlineExceeded))
			assert.Zero(t, time.Since(start))

			breaker := &retry.Breaker{Trip: retry.Consecutive(1)}
			_ = callBreaker(breaker, err)
			assert.Equal(t, retry.Closed, breaker.State(), "an attempt that was not sent is no failure")
		})
	}
}

func TestMaxQueueWait_LimitsTheWaitBehindOtherAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := newThrottledPolicy(), time.Now()
		runAttemptWith(t, p, retry.After(0, errBoom))
		p.MaxQueueWait = sec
		var admitted atomic.Int32
		var calls sync.WaitGroup
		for range 1000 {
			calls.Go(func() {
				if _, err := retry.Do(t.Context(), p, newConstantOp(0, nil)); err != nil {
					assert.ErrorIs(t, err, retry.ErrNotAdmitted)
				} else {
					admitted.Add(1)
				}
			})
		}
		calls.Wait()
		assert.InDelta(t, 0.95, time.Since(start).Seconds(), 0.0501)
		assert.InDelta(t, 30, admitted.Load(), 20)
	})
}

func TestBudget_BoundsCallsInADelay(t *testing.T) {
	if raceEnabled {
		t.Skip("the race detector allows too few goroutines")
	}
	for name, newError := range map[string]func() error{
		"Retry-After":          func() error { return retry.After(time.Minute, errBoom) },
		"a breaker's cooldown": func() error { return newRejection(time.Minute) },
	} {
		runInBubble(t, name, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			p, op := retry.Policy{WaitWhenOpen: true}.ForService("db", new(retry.Budget)), newConstantOp(0, newError())
			var rejected atomic.Int32
			var calls sync.WaitGroup
			for range 10_500 {
				calls.Go(func() {
					if _, err := retry.Do(ctx, p, op); errors.Is(err, retry.ErrBudget) {
						assert.ErrorContains(t, err, "10000 calls are waiting to retry")
						rejected.Add(1)
					}
				})
			}
			synctest.Wait()
			assert.EqualValues(t, 500, rejected.Load())
			cancel()
			calls.Wait()
		})
	}
}

func TestBudgetWait_BlocksOnceTokensAreSpent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := retry.Budget{Burst: 5}
		expired, cancel := context.WithCancel(t.Context())
		cancel()
		for range 3 { // each costs a token for its failure, and one for its retry
			require.NoError(t, budget.Wait(expired))
		}
		require.ErrorIs(t, budget.Wait(expired), retry.ErrBudget)

		start := time.Now()
		require.NoError(t, budget.Wait(t.Context()), "a probe needs no token")
		assert.Positive(t, time.Since(start))
	})
}

func TestPolicyBreaker_RejectsBeforeQueueing(t *testing.T) {
	// Each of these returns a policy whose next attempt would wait in a queue for a minute.
	queues := map[string]func(*testing.T) retry.Policy{
		"a paused throttle": func(t *testing.T) retry.Policy {
			policy := retry.Policy{Schedule: retry.Steps(), Throttle: new(retry.Throttle)}
			_, _ = retry.Do(t.Context(), policy, newFakeOp(retry.After(time.Minute, errBoom)).op)
			return policy
		},
		"a full limiter": func(t *testing.T) retry.Policy {
			policy := retry.Policy{Limiter: &retry.Limiter{Min: 1, Max: 1}}
			var holder sync.WaitGroup
			t.Cleanup(holder.Wait)
			holder.Go(func() { _ = retry.Run(t.Context(), policy, newDelayedOp(time.Minute)) })
			synctest.Wait()
			return policy
		},
	}
	// Each of these makes b reject calls.
	openers := map[string]func(b *retry.Breaker){
		"open":        func(b *retry.Breaker) { b.OpenFor(time.Hour) },
		"forced open": func(b *retry.Breaker) { b.SetMode(retry.ForceOpen) },
		"an open dependency": func(b *retry.Breaker) {
			b.DependsOn = []*retry.Breaker{{}}
			b.DependsOn[0].OpenFor(time.Hour)
		},
	}
	for queueName, newPolicy := range queues {
		for openerName, openBreaker := range openers {
			runInBubble(t, queueName+"/"+openerName, func(t *testing.T) {
				var events eventRecorder
				policy, work := newPolicy(t), newFakeOp(nil)
				policy.Breaker = &retry.Breaker{OnEvent: events.hook}
				openBreaker(policy.Breaker)
				_, err := retry.Do(t.Context(), policy, work.op)
				requireGaveUp(t, err, retry.ErrOpen, 0)
				assert.Zero(t, work.elapsed())
				assert.Len(t, events.filterByKind(retry.Rejected), 1)
			})
			runInBubble(t, queueName+"/"+openerName+"/disabled", func(t *testing.T) {
				policy, work := newPolicy(t), newFakeOp(nil)
				policy.Breaker = new(retry.Breaker)
				openBreaker(policy.Breaker)
				policy.Breaker.SetMode(retry.Disabled)
				_, err := retry.Do(t.Context(), policy, work.op)
				require.NoError(t, err)
				assert.Equal(t, toDurations(60), work.calls)
			})
		}
		runInBubble(t, queueName+"/WaitWhenOpen", func(t *testing.T) {
			policy, work := newPolicy(t), newFakeOp(nil)
			policy.Schedule, policy.Breaker, policy.WaitWhenOpen = retry.Steps(0), new(retry.Breaker), true
			policy.Breaker.OpenFor(sec)
			_, err := retry.Do(t.Context(), policy, work.op)
			require.NoError(t, err)
			assert.Equal(t, toDurations(60), work.calls)
			assert.Equal(t, retry.Closed, policy.Breaker.State())
		})
	}
}

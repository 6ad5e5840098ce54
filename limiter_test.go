package retry_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func ExampleLimiter() {
	bulkhead := &retry.Limiter{Min: 1, Max: 1}
	policy := retry.Policy{Limiter: bulkhead, MaxQueueWait: -1}

	_ = retry.Run(context.Background(), policy, func(context.Context) error {
		// An unrelated call finds the only slot taken.
		err := retry.Run(context.Background(), policy, func(context.Context) error { return nil })
		fmt.Println(errors.Is(err, retry.ErrNotAdmitted))
		fmt.Printf("%+v\n", bulkhead.Stats())
		return nil
	})
	// Output:
	// true
	// {Limit:1 InFlight:1 Queued:0}
}

func newBulkheadPolicy(size int) retry.Policy {
	return retry.Policy{Name: "db", Limiter: &retry.Limiter{Min: size, Max: size}}
}

// A concurrencyMeter records the most ops that ran at once.
type concurrencyMeter struct {
	mu            sync.Mutex
	current, peak int
}

func (m *concurrencyMeter) add(delta int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.current += delta
	m.peak = max(m.peak, m.current)
}

// newOp returns an op that takes latency, and ignores its context.
func (m *concurrencyMeter) newOp(latency time.Duration) func(context.Context) error {
	return func(context.Context) error {
		m.add(1)
		defer m.add(-1)
		time.Sleep(latency)
		return nil
	}
}

// occupySlot starts a call that holds a slot for duration.
func occupySlot(t *testing.T, policy retry.Policy, duration time.Duration) {
	t.Helper()
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	wg.Go(func() {
		assert.NoError(t, retry.Run(context.Background(), retry.Policy{Limiter: policy.Limiter}, new(concurrencyMeter).newOp(duration)))
	})
	synctest.Wait()
}

func returnNil(context.Context) error { return nil }

func TestLimiter_AdmitsInArrivalOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		occupySlot(t, policy, time.Second)
		var order []int
		var wg sync.WaitGroup
		for i := range 5 {
			wg.Go(func() {
				assert.NoError(t, retry.Run(t.Context(), policy, func(context.Context) error {
					order = append(order, i)
					return nil
				}))
			})
			synctest.Wait()
		}
		assert.Equal(t, retry.LimiterStats{Limit: 1, InFlight: 1, Queued: 5}, policy.Limiter.Stats())
		wg.Wait()
		assert.Equal(t, []int{0, 1, 2, 3, 4}, order)
		assert.Equal(t, retry.LimiterStats{Limit: 1}, policy.Limiter.Stats())
	})
}

func TestLimiter_QueueTimeIsExemptFromTimeLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		policy := newBulkheadPolicy(1)
		policy.Schedule, policy.OnEvent = retry.Constant(100*time.Millisecond).Limit(1), events.hook
		policy.MaxElapsed, policy.AttemptTimeout = time.Second, time.Second
		occupySlot(t, policy, time.Minute)

		op := newFakeOp(errBoom, nil)
		_, err := retry.Do(t.Context(), policy, func(ctx context.Context) (int, error) {
			require.NoError(t, ctx.Err())
			return op.op(ctx)
		})
		require.NoError(t, err)
		waits := events.filterByKind(retry.LimiterWaited)
		require.Len(t, waits, 1)
		assert.Equal(t, time.Minute, waits[0].Delay)
		assert.Same(t, policy.Limiter, waits[0].Limiter)

		require.NoError(t, retry.Run(t.Context(), policy, returnNil))
		assert.Len(t, events.filterByKind(retry.LimiterStarted), 1)
	})
}

func TestLimiter_RejectsAfterMaxQueueWait(t *testing.T) {
	for _, maxWait := range []time.Duration{-1, time.Second} {
		runInBubble(t, maxWait.String(), func(t *testing.T) {
			policy := newBulkheadPolicy(1)
			policy.MaxQueueWait = maxWait
			occupySlot(t, policy, time.Minute)
			start := time.Now()
			err := retry.Run(t.Context(), policy, returnNil)
			require.ErrorIs(t, err, retry.ErrNotAdmitted)
			require.NotErrorIs(t, err, context.DeadlineExceeded)
			require.ErrorContains(t, err, fmt.Sprint("the limiter (limit 1, 0 other attempts queued) cannot admit the attempt within MaxQueueWait; it waited ", max(maxWait, 0)))
			assert.Equal(t, max(maxWait, 0), time.Since(start))
		})
	}
}

func TestLimiter_RejectsCallThatCannotMeetItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		runWithTimeout := func(timeout time.Duration) error {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			return retry.Run(ctx, policy, returnNil)
		}
		occupySlot(t, policy, time.Second)
		err := runWithTimeout(1500 * time.Millisecond)
		require.ErrorIs(t, err, retry.ErrNotAdmitted, "500ms remain, and a call takes 1s")
		require.ErrorIs(t, err, context.DeadlineExceeded)

		occupySlot(t, policy, time.Second)
		start := time.Now()
		require.ErrorIs(t, runWithTimeout(900*time.Millisecond), retry.ErrNotAdmitted)
		assert.Zero(t, time.Since(start), "it fails at once")
		require.NoError(t, runWithTimeout(2500*time.Millisecond))
		require.NoError(t, runWithTimeout(time.Millisecond), "a free slot is never withheld, as the estimate may be stale")
	})
}

func TestLimiter_CancellationLeavesQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		occupySlot(t, policy, time.Minute)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		require.ErrorIs(t, retry.Run(ctx, policy, returnNil), context.Canceled)
		assert.Equal(t, retry.LimiterStats{Limit: 1, InFlight: 1}, policy.Limiter.Stats())
	})
}

func TestLimiter_AlwaysReleasesSlot(t *testing.T) {
	panicOnEvent := func(kind retry.EventKind) func(*retry.Policy) {
		return func(p *retry.Policy) {
			p.OnEvent = func(_ context.Context, e retry.Event) {
				if e.Kind == kind {
					panic("hook")
				}
			}
		}
	}
	returnError := func(context.Context) error { return errBoom }
	tests := map[string]struct {
		configure func(*retry.Policy)
		op        func(context.Context) error
	}{
		"panic in op":          {op: func(context.Context) error { panic("op") }},
		"Goexit in op":         {op: func(context.Context) error { runtime.Goexit(); return nil }},
		"panic in If":          {func(p *retry.Policy) { p.If = func(error) bool { panic("If") } }, returnError},
		"panic in wait hook":   {panicOnEvent(retry.LimiterWaited), returnNil},
		"panic in retry hook":  {panicOnEvent(retry.RetryStarted), returnError},
		"invalid budget":       {func(p *retry.Policy) { p.Budget = &retry.Budget{Burst: -1} }, returnNil},
		"rejection by breaker": {func(p *retry.Policy) { p.Breaker = &retry.Breaker{Trip: retry.Consecutive(1)} }, returnError},
	}
	for name, test := range tests {
		runInBubble(t, name, func(t *testing.T) {
			policy := newBulkheadPolicy(1)
			occupySlot(t, policy, time.Second)
			if test.configure != nil {
				test.configure(&policy)
			}
			var wg sync.WaitGroup
			wg.Go(func() {
				defer func() { _ = recover() }()
				_ = retry.Run(t.Context(), policy, test.op)
			})
			wg.Wait()
			assert.Equal(t, retry.LimiterStats{Limit: 1}, policy.Limiter.Stats())
		})
	}
}

func TestLimiter_HoldsNoSlotDuringDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		policy.Schedule = retry.Constant(time.Minute).Limit(1)
		time.AfterFunc(time.Second, func() { assert.Zero(t, policy.Limiter.Stats().InFlight) })
		_, err := retry.Do(t.Context(), policy, newFakeOp(errBoom, nil).op)
		require.NoError(t, err)
	})
}

func TestLimiter_NestedCallsShareTheLimit(t *testing.T) {
	for _, test := range []struct{ limit, outerCount, expectedPeak int }{{1, 1, 1}, {3, 10, 3}, {4, 1, 4}} {
		runInBubble(t, fmt.Sprint(test), func(t *testing.T) {
			policy := newBulkheadPolicy(test.limit)
			var meter concurrencyMeter
			fanOut := func(count int, op func(context.Context) error) func(context.Context) error {
				return func(ctx context.Context) error {
					var wg sync.WaitGroup
					for range count {
						wg.Go(func() { assert.NoError(t, retry.Run(ctx, policy, op)) })
					}
					wg.Wait()
					return nil
				}
			}
			require.NoError(t, fanOut(test.outerCount, fanOut(3, fanOut(4, meter.newOp(time.Second))))(t.Context()))
			assert.Equal(t, test.expectedPeak, meter.peak)
			assert.Equal(t, retry.LimiterStats{Limit: test.limit}, policy.Limiter.Stats())
		})
	}
}

func TestLimiter_ContextThatOutlivesSlotDoesNotBypassLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		var meter concurrencyMeter
		var wg sync.WaitGroup
		startCall := func(ctx context.Context) {
			wg.Go(func() { assert.NoError(t, retry.Run(ctx, policy, meter.newOp(time.Second))) })
		}
		attemptCtx, err := retry.Do(t.Context(), policy, func(ctx context.Context) (context.Context, error) {
			startCall(ctx) // borrows the slot, and keeps it after this attempt
			startCall(ctx) // waits for it
			synctest.Wait()
			return ctx, nil
		})
		require.NoError(t, err)
		startCall(attemptCtx)
		startCall(t.Context())
		wg.Wait()
		assert.Equal(t, 1, meter.peak)
	})
}

func TestLimiter_HedgedAttemptNeedsFreeSlot(t *testing.T) {
	for _, limit := range []int{1, 2, 3} {
		runInBubble(t, fmt.Sprint(limit), func(t *testing.T) {
			policy := newBulkheadPolicy(limit)
			var meter concurrencyMeter
			op := retry.Hedge(retry.Constant(100*time.Millisecond).Limit(4), func(ctx context.Context) (int, error) {
				return 0, meter.newOp(time.Second)(ctx)
			}, nil)
			for range 2 { // the losers of the first call still hold slots during the second
				_, err := retry.Do(t.Context(), policy, op)
				require.NoError(t, err)
			}
			synctest.Sleep(time.Minute)
			assert.Equal(t, limit, meter.peak)
			assert.Equal(t, retry.LimiterStats{Limit: limit}, policy.Limiter.Stats())
		})
	}
}

func TestLimiter_ReconfigureAppliesToQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := newBulkheadPolicy(1)
		for range 4 {
			occupySlot(t, policy, time.Minute)
		}
		policy.Limiter.Reconfigure(&retry.Limiter{Min: 3, Max: 3})
		synctest.Wait()
		assert.Equal(t, retry.LimiterStats{Limit: 3, InFlight: 3, Queued: 1}, policy.Limiter.Stats())
		policy.Limiter.Reconfigure(&retry.Limiter{Max: 2})
		assert.Equal(t, retry.LimiterStats{Limit: 2, InFlight: 3, Queued: 1}, policy.Limiter.Stats())
	})
}

func TestLimiter_InvalidBoundsPanic(t *testing.T) {
	for message, limiter := range map[string]*retry.Limiter{
		"retry: Limiter.Min is -1: it must be 0 or more":              {Min: -1},
		"retry: Limiter.Max is -1: it must be 0 or more":              {Max: -1},
		"retry: Limiter.Min is 3: it must not exceed Max, which is 2": {Min: 3, Max: 2},
	} {
		assert.PanicsWithError(t, message, func() { _ = retry.Run(t.Context(), retry.Policy{Limiter: limiter}, returnNil) })
		assert.PanicsWithError(t, message, func() { new(retry.Limiter).Reconfigure(limiter) })
	}
}

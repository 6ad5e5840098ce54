package sharedstate_test

import (
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

func TestLink_OneShotProgramsShareEveryTrip(t *testing.T) {
	for _, trip := range []retry.Trip{
		fiveFailures, retry.Failures(5, time.Hour), retry.Rate(1, 5, time.Hour), retry.Rate(1, 5, time.Hour).Fixed(),
		retry.RateOfLast(1, 5), countOnlyTrip.Or(fiveFailures), retry.Consecutive(9).Or(retry.RateOfLast(0.5, 5)),
	} {
		runInBubble(t, trip.String(), func(t *testing.T) {
			var store memoryStore
			for range 5 {
				time.Sleep(time.Minute)
				require.Same(t, errBoom, callBreaker(newInstance(&store, trip), errBoom))
			}
			require.ErrorContains(t, callBreaker(newInstance(&store, trip), nil), "try again in 30s: it was opened through its store")
			time.Sleep(30 * sec)
			require.Same(t, errBoom, callBreaker(newInstance(&store, trip), errBoom))
			require.ErrorContains(t, callBreaker(newInstance(&store, trip), nil), "try again in 1m0s")
			time.Sleep(time.Minute)
			require.NoError(t, callBreaker(newInstance(&store, trip), nil))
			assert.Equal(t, retry.Stats{}, newInstance(&store, trip).Stats())
			assert.NotContains(t, string(store.readRecord()), "boom")
		})
	}
}

func TestLink_SharesStateAmongInstances(t *testing.T) {
	runInBubble(t, "busy instances all reject within 2s and send only Probes probes", func(t *testing.T) {
		var store memoryStore
		var calls atomic.Int32
		var wg sync.WaitGroup
		ctx := newTimeoutContext(t, 40*sec)
		newSharedBreaker := func() *retry.Breaker { b := newInstance(&store, fiveFailures); b.Probes = 2; return b }
		for range 8 {
			b := newSharedBreaker()
			wg.Go(func() {
				for ctx.Err() == nil {
					if _, err := b.Allow(ctx); err == nil {
						calls.Add(1)
					}
					time.Sleep(10 * ms)
				}
			})
		}
		time.Sleep(3 * sec)
		callBreakerTimes(newSharedBreaker(), 5, errBoom)
		time.Sleep(2 * sec)
		calls.Store(0)
		wg.Wait()
		assert.EqualValues(t, 2, calls.Load())
		time.Sleep(30 * sec)
		require.NoError(t, callBreaker(newSharedBreaker(), nil), "the leases of the hung probes have expired")
		require.NoError(t, callBreaker(newSharedBreaker(), nil))
		assert.Equal(t, retry.Closed, newSharedBreaker().State())
	})
	runInBubble(t, "a success anywhere resets the consecutive failures", func(t *testing.T) {
		var store memoryStore
		a, b := newInstance(&store, fiveFailures), newInstance(&store, fiveFailures)
		callBreakerTimes(a, 2, nil)
		syncAll(t, a)
		callBreakerTimes(b, 4, errBoom)
		syncAll(t, b)
		callBreakerTimes(a, 1, nil)
		syncAll(t, a, b)
		assert.Zero(t, b.Stats().Failures)
	})
	runInBubble(t, "the last counts are sent with no further call", func(t *testing.T) {
		var store memoryStore
		callBreakerTimes(newInstance(&store, fiveFailures), 3, errBoom)
		time.Sleep(2 * sec)
		assert.Equal(t, 3, newInstance(&store, fiveFailures).Stats().Failures)
	})
	runInBubble(t, "Reset reaches everyone, and drops earlier counts", func(t *testing.T) {
		var store memoryStore
		a := newInstance(&store, fiveFailures)
		for _, failures := range []int{5, 3} {
			callBreakerTimes(a, failures, errBoom)
			time.Sleep(ms)
			newInstance(&store, fiveFailures).Reset()
			syncAll(t, a)
			assert.Equal(t, retry.Stats{}, a.Stats())
		}
	})
	runInBubble(t, "a dependency is seen to open elsewhere", func(t *testing.T) {
		var store memoryStore
		web := &retry.Breaker{DependsOn: []*retry.Breaker{newInstance(&store, fiveFailures)}}
		require.NoError(t, callBreaker(web, nil))
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		time.Sleep(2 * sec)
		require.ErrorIs(t, callBreaker(web, nil), retry.ErrOpen)
	})
	runInBubble(t, "different settings keep their own counts and share the state", func(t *testing.T) {
		var store memoryStore
		for range 4 {
			for _, trip := range []retry.Trip{fiveFailures, countOnlyTrip, countOnlyTrip.Fixed()} {
				_ = callBreaker(newInstance(&store, trip), errBoom)
			}
		}
		assert.Equal(t, 4, newInstance(&store, countOnlyTrip).Stats().Failures)
		assert.Equal(t, retry.Closed, newInstance(&store, retry.Consecutive(2)).State(), "joining changes nothing")
		_ = callBreaker(newInstance(&store, fiveFailures), errBoom)
		assert.Equal(t, retry.Open, newInstance(&store, countOnlyTrip).State())
	})
	runInBubble(t, "a million successes leave a small record with an expiry, at a steady cost", func(t *testing.T) {
		var store memoryStore
		b := newInstance(&store, countOnlyTrip)
		for range 10 {
			callBreakerTimes(b, 100_000, nil)
			time.Sleep(sec)
		}
		syncAll(t, b)
		assert.Equal(t, 1_000_000, b.Stats().Calls)
		assert.Less(t, len(store.readRecord()), 1024)
		assert.Equal(t, 14*24*time.Hour, store.ttl)
		assert.LessOrEqual(t, store.requests, 2*13)
	})
	runInBubble(t, "each name has its own safe key", func(t *testing.T) {
		var store memoryStore
		g := retry.Group{New: func(key string) *retry.Breaker { return &retry.Breaker{Name: key, Store: &store} }}
		names := []string{"../x", "a b", "a_b", "A", "a", "é", "\xff", strings.Repeat("x", 300), strings.Repeat("x", 301), "https://a/b?c"}
		for _, name := range names {
			_ = callBreaker(g.Get(name), errBoom)
		}
		assert.Len(t, store.records, len(names))
		for key := range maps.Keys(store.records) {
			assert.Regexp(t, `^[a-z0-9_-]{1,73}$`, key)
		}
	})
}

func TestLink_WindowsSlideAfterWriteFromFastClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var store memoryStore
		trip := retry.Failures(3, 10*sec)
		syncAll(t, newInstance(&store, trip))
		store.shiftClock(t, time.Minute)
		for range 3 {
			_ = callBreaker(newInstance(&store, trip), errBoom)
			time.Sleep(15 * sec)
		}
		assert.Equal(t, retry.Closed, newInstance(&store, trip).State())
	})
}

// shiftClock makes the record look as if a clock with this skew had written it.
func (s *memoryStore) shiftClock(t *testing.T, skew time.Duration) {
	t.Helper()
	s.editRecord(func(data []byte) []byte {
		r, err := sharedstate.Decode(data)
		require.NoError(t, err)
		if r.Clock += skew; !r.IsClosed() {
			r.Epoch, r.Last, r.Until = r.Epoch+skew, r.Last+skew, r.Until+skew
		}
		data, err = r.Encode()
		require.NoError(t, err)
		return data
	})
}

func TestLink_ClockSkewDoesNotExtendCooldown(t *testing.T) {
	for _, skew := range []time.Duration{time.Minute, -time.Minute} {
		for _, oneShot := range []bool{true, false} {
			runInBubble(t, skew.String(), func(t *testing.T) {
				var store memoryStore
				callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
				time.Sleep(2 * sec)
				store.shiftClock(t, skew)
				b, start := newInstance(&store, fiveFailures), time.Now()
				for callBreaker(b, nil) != nil {
					if time.Sleep(sec); oneShot {
						b = newInstance(&store, fiveFailures)
					}
				}
				assert.LessOrEqual(t, time.Since(start), 30*sec)
				assert.Equal(t, skew > 0, time.Since(start) > 27*sec)
			})
		}
	}
}

package retryotel_test

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

const closed, open, halfOpen = 0, 1, 2

type series = map[string]float64

func succeed(context.Context) error { return nil }

func newSensitiveBreaker(name string, hook func(context.Context, retry.Event)) *retry.Breaker {
	return &retry.Breaker{Name: name, Trip: retry.Consecutive(1), OnEvent: hook}
}

func TestStateGauge_FollowsBreakerFromFirstCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		b := newSensitiveBreaker("db", hook)
		assertState := func(state float64) {
			t.Helper()
			assert.Equal(t, series{"retry.breaker.state db": state}, readMetrics())
		}
		require.NoError(t, b.Guard(succeed)(t.Context()))
		assertState(closed)
		require.Error(t, b.Guard(fail)(t.Context()))
		assertState(open)
		time.Sleep(time.Minute)
		assertState(halfOpen)
		b.Reset()
		assertState(closed)
		b.SetMode(retry.ForceOpen)
		assertState(open)
		runtime.KeepAlive(b)
	})
}

var global = retry.Breaker{Name: "global"}

func TestStateGauge_AcceptsGlobalBreaker(t *testing.T) {
	hook, readMetrics := newMeteredHook(t)
	hook(t.Context(), retry.Event{Kind: retry.BreakerStarted, Name: global.Name, Breaker: &global})
	runtime.GC()
	assert.Equal(t, series{"retry.breaker.state global": closed}, readMetrics())
}

func TestStateGauge_KeepsValueAfterReconfigure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		b := newSensitiveBreaker("db", hook)
		require.Error(t, b.Guard(fail)(t.Context()))
		b.Reconfigure(&retry.Breaker{Trip: retry.Consecutive(5), OnEvent: hook})
		assert.Equal(t, series{"retry.breaker.state db": open}, readMetrics())
		b.Reset()
		assert.Equal(t, series{"retry.breaker.state db": closed}, readMetrics())
		runtime.KeepAlive(b)
	})
}

func TestStateGauge_NewestBreakerOfNameWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		old, rebuilt := newSensitiveBreaker("db", hook), newSensitiveBreaker("db", hook)
		require.Error(t, old.Guard(fail)(t.Context()))
		require.NoError(t, rebuilt.Guard(succeed)(t.Context()))
		assert.Equal(t, series{"retry.breaker.state db": closed}, readMetrics())

		time.Sleep(time.Minute)
		require.Error(t, old.Guard(fail)(t.Context()))
		assert.Equal(t, series{"retry.breaker.state db": closed}, readMetrics(), "a late call through the old one")
		runtime.KeepAlive(rebuilt)
	})
}

func TestStateGauge_OmitsDroppedBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		group := retry.Group{MaxKeys: 4, New: func(key string) *retry.Breaker { return newSensitiveBreaker(key, hook) }}
		var all []*retry.Breaker
		for i := range 500 {
			all = append(all, group.Get(fmt.Sprint(i)))
			require.Error(t, all[i].Guard(fail)(t.Context()))
		}
		for _, b := range all[:100] {
			b.Reset() // a change after it was dropped
		}
		expected := series{}
		for key, b := range group.All() {
			expected["retry.breaker.state "+key] = float64(b.State())
		}
		assert.Contains(t, expected, "retry.breaker.state 499")
		assert.Equal(t, expected, readMetrics())
		runtime.KeepAlive(all)
	})
}

func TestHook_DoesNotRetainBreaker(t *testing.T) {
	hook, readMetrics := newMeteredHook(t)
	b := newSensitiveBreaker("db", hook)
	require.Error(t, b.Guard(fail)(t.Context()))
	require.Len(t, readMetrics(), 1)
	weakBreaker := weak.Make(b)
	runtime.GC()
	assert.Nil(t, weakBreaker.Value())
	assert.Empty(t, readMetrics())
}

func TestStateGauge_PrefersOpenBreakersAtNameLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		group := retry.Group{New: func(key string) *retry.Breaker { return newSensitiveBreaker(key, hook) }}
		for i := range 1000 {
			require.NoError(t, group.Get(fmt.Sprint(i)).Guard(succeed)(t.Context()))
		}
		for range 2 {
			require.Error(t, group.Get("https://ann:secret@z.test?secret").Guard(fail)(t.Context()))
		}
		actual := readMetrics()
		assert.Len(t, actual, 200+1)
		assert.Subset(t, actual, series{"retry.breaker.state https://z.test": open, "retry.breaker.rejections https://z.test": 1})
		runtime.KeepAlive(&group)
	})
}

func TestStateGauge_CollectsDuringEviction(t *testing.T) {
	hook, readMetrics := newMeteredHook(t)
	group := retry.Group{MaxKeys: 8, New: func(key string) *retry.Breaker {
		return &retry.Breaker{Name: key, Trip: retry.Consecutive(1), Cooldown: retry.Constant(time.Microsecond), OnEvent: hook}
	}}
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for i := range 200 {
				_ = group.Get(fmt.Sprint(i % 30)).Guard(fail)(t.Context())
			}
		})
	}
	for range 20 {
		assert.LessOrEqual(t, len(readMetrics()), 2*30)
	}
	wg.Wait()
}

func TestHook_ReportsThrottleRateAndWaitTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		throttle := new(retry.Throttle)
		p := retry.Policy{Name: "api", Schedule: retry.Steps(), Throttle: throttle, OnEvent: hook}
		require.Error(t, retry.Run(t.Context(), p, func(context.Context) error { return retry.After(time.Second, errSecret) }))
		start := time.Now()
		require.NoError(t, retry.Run(t.Context(), p, succeed))
		rate, limiting := throttle.Rate()
		require.True(t, limiting)
		assert.Subset(t, readMetrics(), series{"retry.throttle.rate api": rate, "retry.throttle.wait.time api": time.Since(start).Seconds()})

		for range 1000 {
			time.Sleep(time.Second)
			require.NoError(t, retry.Run(t.Context(), p, succeed))
		}
		assert.NotContains(t, readMetrics(), "retry.throttle.rate api", "it no longer limits")
		runtime.KeepAlive(throttle)
	})
}

func TestHook_CountsCallsThatAreNotAdmitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		p := retry.Policy{Name: "api", Schedule: retry.Steps(), Throttle: new(retry.Throttle), OnEvent: hook}
		require.Error(t, retry.Run(t.Context(), p, func(context.Context) error { return retry.After(time.Minute, errSecret) }))
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		require.ErrorIs(t, retry.Run(ctx, p, succeed), retry.ErrNotAdmitted)
		p.MaxQueueWait = -1
		require.ErrorIs(t, retry.Run(t.Context(), p, succeed), retry.ErrNotAdmitted)
		assert.Subset(t, readMetrics(), series{"retry.give_ups api not_admitted": 2})
	})
}

func TestRateGauge_AppearsAtFirstThrottlingError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		throttle := new(retry.Throttle)
		p := retry.Policy{Name: "api", Schedule: retry.Steps(), Throttle: throttle, OnEvent: hook}
		require.Error(t, retry.Run(t.Context(), p, func(context.Context) error { return retry.After(time.Second, errSecret) }))
		rate, _ := throttle.Rate()
		assert.Subset(t, readMetrics(), series{"retry.throttle.rate api": rate})
		runtime.KeepAlive(throttle)
	})
}

// startSlowCalls starts count calls that take a second each, and waits until all are
// running or queued.
func startSlowCalls(t *testing.T, policy retry.Policy, count int) {
	for range count {
		go func() {
			assert.NoError(t, retry.Run(t.Context(), policy, func(context.Context) error {
				time.Sleep(time.Second)
				return nil
			}))
		}()
	}
	synctest.Wait()
}

func TestLimiterGauges_FollowLimiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		limiter := &retry.Limiter{Min: 2, Max: 2}
		startSlowCalls(t, retry.Policy{Name: "api", Limiter: limiter, OnEvent: hook}, 5)
		assert.Equal(t, series{"retry.limiter.limit api": 2, "retry.limiter.in_flight api": 2, "retry.limiter.queued api": 3}, readMetrics())

		time.Sleep(time.Minute)
		limiter.Reconfigure(&retry.Limiter{Min: 9, Max: 9})
		assert.Equal(t, series{
			"retry.limiter.limit api": 9, "retry.limiter.in_flight api": 0, "retry.limiter.queued api": 0,
			"retry.limiter.wait.time api": 1 + 1 + 2,
		}, readMetrics())
		runtime.KeepAlive(limiter)

		runtime.GC()
		assert.NotContains(t, readMetrics(), "retry.limiter.limit api", "the hook retains the limiter")
	})
}

func TestLimiterGauges_PreferLongestQueuesAtNameLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		for i := range 300 {
			startSlowCalls(t, retry.Policy{Name: fmt.Sprint(i), Limiter: new(retry.Limiter), OnEvent: hook}, 1)
		}
		startSlowCalls(t, retry.Policy{Name: "z", Limiter: &retry.Limiter{Max: 1}, OnEvent: hook}, 3)
		metrics := readMetrics()
		assert.Len(t, metrics, 3*200)
		assert.Subset(t, metrics, series{"retry.limiter.queued z": 2})
		time.Sleep(time.Minute)
		assert.Subset(t, readMetrics(), series{"retry.limiter.wait.time z": 1 + 2}, "idle limiters take no counter's name")
	})
}

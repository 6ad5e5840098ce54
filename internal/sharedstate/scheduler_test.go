package sharedstate_test

import (
	"bytes"
	"context"
	"log"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// A meteredStore counts its reads, and the peak number in flight.
type meteredStore struct {
	retry.Store
	mu               sync.Mutex
	reads, now, peak int
}

func (s *meteredStore) Get(ctx context.Context, key string) ([]byte, error) {
	s.mu.Lock()
	s.reads++
	s.now++
	s.peak = max(s.peak, s.now)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.now--
	}()
	return s.Store.Get(ctx, key)
}

func (s *meteredStore) getCounts() (reads, peak int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reads, s.peak
}

// An incomparableStore can't be the key of a map.
type incomparableStore struct {
	retry.Store
	_ func()
}

func TestSemaphore_BoundsSyncsWithUnresponsiveStore(t *testing.T) {
	for name, c := range map[string]struct {
		wrap  func(retry.Store) retry.Store
		limit int
	}{
		"one Store":                    {func(s retry.Store) retry.Store { return s }, 64},
		"one that can't be compared":   {func(s retry.Store) retry.Store { return incomparableStore{Store: s} }, 64},
		"a new Store for each breaker": {func(s retry.Store) retry.Store { return &faultyStore{Store: s} }, 256},
	} {
		runInBubble(t, name, func(t *testing.T) {
			connection := &faultyStore{Store: new(memoryStore)}
			connection.isUnresponsive.Store(true)
			store := &meteredStore{Store: connection}
			g := retry.Group{New: func(key string) *retry.Breaker { return &retry.Breaker{Name: key, Store: c.wrap(store)} }}
			var wg sync.WaitGroup
			for i := range 1000 {
				wg.Go(func() { assert.NoError(t, callBreaker(g.Get(strconv.Itoa(i)), nil)) })
				time.Sleep(2 * ms)
			}
			if c.limit == 64 {
				syncAll(t, newInstance(new(memoryStore), fiveFailures)) // other stores are unaffected
			}
			wg.Wait()
			_, peak := store.getCounts()
			assert.Equal(t, c.limit, peak)

			connection.isUnresponsive.Store(false)
			time.Sleep(time.Minute)
			syncAll(t, g.Get("999"))
		})
	}
}

func TestSemaphore_BurstCompletesWithWorkingStore(t *testing.T) {
	runInBubble(t, "1,000 at once", func(t *testing.T) {
		store := slowStore{new(memoryStore), 5 * ms}
		var wg sync.WaitGroup
		for i := range 1000 {
			wg.Go(func() { assert.NoError(t, (&retry.Breaker{Name: strconv.Itoa(i), Store: store}).Sync(t.Context())) })
		}
		wg.Wait()
	})
}

func TestScheduler_HookCannotLoopOnStoreErrors(t *testing.T) {
	for name, react := range map[string]func(context.Context, *retry.Breaker){
		"Sync":        func(ctx context.Context, b *retry.Breaker) { _ = b.Sync(ctx) },
		"Sync, later": func(ctx context.Context, b *retry.Breaker) { go func() { _ = b.Sync(ctx) }() },
		"Reset":       func(_ context.Context, b *retry.Breaker) { b.Reset() },
	} {
		runInBubble(t, name, func(t *testing.T) {
			connection := &faultyStore{Store: new(memoryStore)}
			connection.isDown.Store(true)
			store := &meteredStore{Store: connection}
			var failures atomic.Int32
			b := newInstance(store, fiveFailures)
			b.OnEvent = func(ctx context.Context, e retry.Event) {
				if e.Kind == retry.StoreFailed {
					failures.Add(1)
					react(ctx, b)
				}
			}
			for range 1000 {
				require.NoError(t, callBreaker(b, nil))
				time.Sleep(10 * ms)
			}
			time.Sleep(time.Hour)
			reads, _ := store.getCounts()
			assert.Less(t, reads, 30)
			assert.InDelta(t, 10, failures.Load(), 2, "it is reported about once a second while it is in use")
		})
	}
}

type panickingStore struct{ retry.Store }

func (panickingStore) Get(context.Context, string) ([]byte, error) { panic("oops") }

func TestScheduler_RecoversPanicInHookOrStore(t *testing.T) {
	var logged bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	runInBubble(t, "and reported", func(t *testing.T) {
		b := newInstance(panickingStore{new(memoryStore)}, fiveFailures)
		b.OnEvent = func(context.Context, retry.Event) { panic("bad hook") }
		callBreakerTimes(b, 5, errBoom)
		require.ErrorIs(t, callBreaker(b, nil), retry.ErrOpen)
		require.ErrorContains(t, b.Sync(t.Context()), "panic: oops")
		time.Sleep(time.Minute)
	})
	assert.Contains(t, logged.String(), `OnEvent panicked name=db panic="bad hook"`)
}

func TestLink_CallAllocatesNothing(t *testing.T) {
	runInBubble(t, "whatever its outcome", func(t *testing.T) {
		b := newInstance(new(memoryStore), countOnlyTrip.Or(retry.RateOfLast(1, 100)))
		var result error
		guarded := b.Guard(func(context.Context) error { return result })
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			for _, result = range [...]error{nil, nil, errBoom} {
				_ = guarded(t.Context())
			}
		}))
	})
}

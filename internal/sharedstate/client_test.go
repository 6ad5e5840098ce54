package sharedstate_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

func TestSync_ToleratesStoreFaults(t *testing.T) {
	for _, fault := range []string{"down", "unresponsive"} {
		runInBubble(t, fault+": calls continue with a local breaker, and sharing resumes", func(t *testing.T) {
			store := &faultyStore{Store: new(memoryStore)}
			broken := map[string]*atomic.Bool{"down": &store.isDown, "unresponsive": &store.isUnresponsive}[fault]
			broken.Store(true)
			b := newInstance(store, fiveFailures)
			b.ProbeTimeout = ms
			storeErrors := recordStoreErrors(b)
			for range 2 {
				for range 5 {
					start := time.Now()
					_ = callBreaker(b, errBoom)
					assert.LessOrEqual(t, time.Since(start), 200*ms)
				}
				require.ErrorIs(t, callBreaker(b, nil), retry.ErrOpen)
				time.Sleep(30 * sec)
			}
			assert.Equal(t, 2, b.Stats().Openings, "it has probed alone")
			require.ErrorIs(t, b.Sync(t.Context()), errStore)
			assert.NotEmpty(t, storeErrors)
			broken.Store(false)
			_ = callBreaker(b, nil)
			time.Sleep(7 * sec)
			assert.Equal(t, retry.Open, newInstance(store, fiveFailures).State())
		})
	}
	runInBubble(t, "unresponsive: a short deadline isn't used up", func(t *testing.T) {
		store := &faultyStore{Store: new(memoryStore)}
		store.isUnresponsive.Store(true)
		_, err := retry.Guard(newInstance(store, fiveFailures), func(ctx context.Context) (int, error) { return 0, ctx.Err() })(newTimeoutContext(t, 20*ms))
		require.NoError(t, err)
		time.Sleep(time.Minute)
	})
	runInBubble(t, "restarted empty: the state is restored", func(t *testing.T) {
		var store memoryStore
		a := newInstance(&store, fiveFailures)
		callBreakerTimes(a, 5, errBoom)
		store.editRecord(func([]byte) []byte { return nil })
		newProcess := newInstance(&store, fiveFailures)
		require.Same(t, errBoom, callBreaker(newProcess, errBoom))
		syncAll(t, a, newProcess)
		assert.Equal(t, a.Stats(), newProcess.Stats())
		assert.Equal(t, retry.Open, a.State())
	})
	for _, isApplied := range []bool{true, false} {
		runInBubble(t, "a write with no reply is resolved however many follow it", func(t *testing.T) {
			var store memoryStore
			unreliable := &faultyStore{Store: &store}
			a, busy := newInstance(unreliable, countOnlyTrip), newInstance(&store, countOnlyTrip)
			syncAll(t, a)
			unreliable.swap = func(send func() (bool, error)) (bool, error) {
				if unreliable.swap = nil; isApplied {
					_, _ = send()
				}
				for range 100 {
					_ = callBreaker(busy, errBoom)
					assert.NoError(t, busy.Sync(t.Context()))
				}
				return false, errStore
			}
			_ = callBreaker(a, errBoom)
			syncAll(t, a)
			assert.Equal(t, 101, a.Stats().Failures)
		})
	}
	runInBubble(t, "every swap conflicts: Sync gives up", func(t *testing.T) {
		store := &faultyStore{Store: new(memoryStore), swap: func(func() (bool, error)) (bool, error) { return false, nil }}
		require.ErrorContains(t, newInstance(store, fiveFailures).Sync(t.Context()), "kept changing")
	})
	runInBubble(t, "a corrupt record means fresh state and an event", func(t *testing.T) {
		var store memoryStore
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		store.editRecord(func(data []byte) []byte { return bytes.Replace(data, []byte(`"until":`), []byte(`"until":1`), 1) })
		a, b := newInstance(&store, fiveFailures), newInstance(&store, fiveFailures)
		storeErrors := recordStoreErrors(a, b)
		require.NoError(t, callBreaker(a, nil))
		require.NoError(t, callBreaker(b, nil))
		require.Len(t, storeErrors, 1)
		assert.ErrorContains(t, <-storeErrors, "damaged")
	})
	runInBubble(t, "a newer record is not modified", func(t *testing.T) {
		store := memoryStore{records: map[string][]byte{sharedstate.Key("db"): []byte("retry/3 who knows")}}
		b := newInstance(&store, fiveFailures)
		callBreakerTimes(b, 5, errBoom)
		assert.Equal(t, retry.Open, b.State())
		require.ErrorContains(t, b.Sync(t.Context()), "newer format")
		assert.Equal(t, "retry/3 who knows", string(store.readRecord()))
	})
}

// A slowStore adds a round trip to each request.
type slowStore struct {
	retry.Store
	trip time.Duration
}

func (s slowStore) Get(ctx context.Context, key string) ([]byte, error) {
	time.Sleep(s.trip)
	return s.Store.Get(ctx, key)
}

func (s slowStore) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	time.Sleep(s.trip)
	return s.Store.CompareAndSwap(ctx, key, old, record, ttl)
}

func TestSync_ToleratesStoreLatency(t *testing.T) {
	for _, trip := range []time.Duration{10 * ms, 40 * ms, 150 * ms} {
		runInBubble(t, "busy instances send one probe: "+trip.String(), func(t *testing.T) {
			var store memoryStore
			callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
			var probes atomic.Int32
			var wg sync.WaitGroup
			for range 20 {
				b := newInstance(slowStore{&store, trip}, fiveFailures)
				syncAll(t, b)
				wg.Go(func() {
					for start := time.Now(); time.Since(start) < 35*sec; time.Sleep(50 * ms) {
						ctx, cancel := context.WithTimeout(t.Context(), 50*ms)
						if _, err := b.Allow(ctx); err == nil {
							probes.Add(1)
						}
						cancel()
					}
				})
			}
			wg.Wait()
			time.Sleep(time.Minute)
			assert.EqualValues(t, 1, probes.Load())
		})
	}
	for name, dependsOn := range map[string][]*retry.Breaker{"alone": nil, "with a dependency": {new(retry.Breaker)}} {
		runInBubble(t, "a one-shot program still probes: "+name, func(t *testing.T) {
			var store memoryStore
			callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
			time.Sleep(time.Minute)
			program := newInstance(slowStore{&store, 60 * ms}, fiveFailures)
			program.DependsOn = dependsOn
			require.NoError(t, callBreaker(program, nil))
			time.Sleep(time.Minute)
			assert.Equal(t, retry.Closed, newInstance(&store, fiveFailures).State())
		})
	}
	runInBubble(t, "no wait uses up a deadline, outlasts a cancel, or adds to another", func(t *testing.T) {
		newSlowInstance := func() *retry.Breaker { return newInstance(slowStore{new(memoryStore), 5 * sec}, fiveFailures) }
		result := errBoom
		err := retry.Run(newTimeoutContext(t, 50*ms), retry.Steps(ms), newSlowInstance().Guard(func(context.Context) (err error) {
			err, result = result, nil
			return err
		}))
		require.NoError(t, err)

		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(ms, cancel)
		_, err = newSlowInstance().Allow(ctx)
		require.ErrorIs(t, err, context.Canceled)

		b, start := newSlowInstance(), time.Now()
		b.DependsOn = []*retry.Breaker{newSlowInstance(), newSlowInstance(), newSlowInstance()}
		requirePermit(t, b)
		assert.LessOrEqual(t, time.Since(start), 100*ms)
		time.Sleep(time.Hour)
	})
}

func TestSync_DropsOutcomeBeforeRemoteTransition(t *testing.T) {
	runInBubble(t, "a probe can't undo a Reset", func(t *testing.T) {
		var store memoryStore
		a := newInstance(&store, fiveFailures)
		callBreakerTimes(a, 5, errBoom)
		time.Sleep(30 * sec)
		probe := requirePermit(t, a)
		time.Sleep(5 * sec)
		newInstance(&store, fiveFailures).Reset()
		time.Sleep(5 * sec)
		probe.Done(errBoom)
		assert.Equal(t, retry.Closed, newInstance(&store, fiveFailures).State())
	})
	for _, synced := range []bool{true, false} {
		runInBubble(t, "calls that hung can't reopen it", func(t *testing.T) {
			var store memoryStore
			a := newInstance(&store, retry.Consecutive(1))
			hung := requirePermit(t, a)
			time.Sleep(5 * sec)
			_ = callBreaker(newInstance(&store, retry.Consecutive(1)), errBoom)
			time.Sleep(30 * sec)
			require.NoError(t, callBreaker(newInstance(&store, fiveFailures), nil))
			if time.Sleep(sec); synced {
				syncAll(t, a)
			}
			hung.Done(errBoom)
			syncAll(t, a)
			assert.Equal(t, retry.Closed, a.State())
		})
	}
}

func TestSync_KeepsTransitionMadeOffline(t *testing.T) {
	for expected, change := range map[retry.State]func(*retry.Breaker){
		retry.Open: func(b *retry.Breaker) { callBreakerTimes(b, 5, errBoom) }, retry.Closed: (*retry.Breaker).Reset,
	} {
		runInBubble(t, expected.String(), func(t *testing.T) {
			var store memoryStore
			if newInstance(&store, fiveFailures).Reset(); expected == retry.Closed {
				callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
			}
			time.Sleep(sec)
			partitioned := &faultyStore{Store: &store}
			partitioned.isDown.Store(true)
			b := newInstance(partitioned, fiveFailures)
			change(b)
			partitioned.isDown.Store(false)
			syncAll(t, b)
			assert.Equal(t, expected, newInstance(&store, fiveFailures).State())
		})
	}
}

func TestForgetAfter_DuplicatesNoCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var store memoryStore
		a, b := newInstance(&store, countOnlyTrip), newInstance(&store, countOnlyTrip)
		a.ForgetAfter, b.ForgetAfter = 10*sec, 10*sec
		callBreakerTimes(a, 3, errBoom)
		syncAll(t, a)
		time.Sleep(9500 * ms)
		_, _ = callBreaker(a, errBoom), callBreaker(b, errBoom)
		time.Sleep(2 * sec)
		assert.Equal(t, 5, newInstance(&store, countOnlyTrip).Stats().Failures)
	})
}

func TestForgetAfter_CallBeforeExpiryKeepsCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var store memoryStore
		a := newInstance(&store, countOnlyTrip)
		a.ForgetAfter = 10 * sec
		callBreakerTimes(a, 3, errBoom)
		syncAll(t, a)
		time.Sleep(9500 * ms)
		_ = callBreaker(a, errBoom) // its batch is sent after the record has expired
		time.Sleep(2 * sec)
		assert.Equal(t, 4, newInstance(&store, countOnlyTrip).Stats().Failures)
	})
}

func TestForgetAfter_CallAfterExpiryIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &retry.Breaker{Name: "db", Trip: retry.Consecutive(2), Cooldown: retry.Constant(sec), ForgetAfter: 10 * sec, Store: new(memoryStore)}
		callBreakerTimes(b, 2, errBoom)
		time.Sleep(10500 * ms)
		require.Equal(t, retry.HalfOpen, b.State())
		time.Sleep(500 * ms)
		_ = callBreaker(b, errBoom)
		syncAll(t, b)
		assert.Equal(t, 1, b.Stats().Failures)
	})
}

func TestSync_StatsInHookDoesNotLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events atomic.Int32
		store := &faultyStore{Store: new(memoryStore)}
		store.isDown.Store(true)
		b := newInstance(store, fiveFailures)
		b.OnEvent = func(_ context.Context, e retry.Event) {
			b.Stats()
			if e.Kind == retry.StoreFailed {
				events.Add(1)
			}
		}
		_ = callBreaker(b, nil)
		time.Sleep(time.Hour)
		assert.Positive(t, events.Load())
		assert.Less(t, events.Load(), int32(5))
	})
}

func TestSync_NoCountIsLostOrDuplicated(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trip := rapid.SampledFrom([]retry.Trip{
			countOnlyTrip, countOnlyTrip.Fixed(), retry.Consecutive(1e9),
			retry.RateOfLast(1, 1000), retry.RateOfLast(1, 1e6).Or(countOnlyTrip),
		}).Draw(t, "trip")
		size, seed := rapid.IntRange(1, 4).Draw(t, "instances"), rapid.Uint64().Draw(t, "seed")
		rapid.SyncTest(t, func(t *rapid.T) {
			var store memoryStore
			var isReliable atomic.Bool
			var wg sync.WaitGroup
			instances := make([]*retry.Breaker, size)
			for i := range instances {
				rng := rand.New(rand.NewPCG(seed, uint64(i)))
				instances[i] = newInstance(&faultyStore{Store: &store, swap: func(send func() (bool, error)) (bool, error) {
					time.Sleep(time.Duration(rng.IntN(30)) * ms)
					switch fault := rng.IntN(8); {
					case isReliable.Load() || fault > 3:
						return send()
					case fault == 0: // the request is lost
					case fault == 1: // the reply is lost
						_, _ = send()
					case fault == 2: // the request arrives late
						time.AfterFunc(time.Duration(rng.IntN(1500))*ms, func() { _, _ = send() })
					default: // the reply is lost, and the client resends
						_, _ = send()
						return send()
					}
					return false, errStore
				}}, trip)
				wg.Go(func() {
					for range 20 {
						_ = callBreaker(instances[i], errBoom)
						time.Sleep(200 * ms)
					}
				})
			}
			wg.Wait()
			isReliable.Store(true)
			time.Sleep(5 * sec)
			for _, b := range slices.Concat(instances, instances) {
				require.NoError(t, b.Sync(context.Background()))
			}
			for _, b := range instances {
				require.Equal(t, 20*size, b.Stats().Failures)
			}
			synctest.Wait()
		})
	})
}

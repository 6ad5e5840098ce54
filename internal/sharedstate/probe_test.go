package sharedstate_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

// A recoveryScenario is an outage among healthy instances and instances that always fail.
type recoveryScenario struct {
	Trip                            retry.Trip
	Cooldown                        retry.Schedule
	Probes                          int
	HealthyCount, FailingCount      int
	HealthyInterval                 time.Duration // between calls
	FailingInterval, FailingLatency time.Duration
	RestartPeriod                   time.Duration // of the failing instances
	OutageStart, OutageLength       time.Duration
	HasJitter                       bool // each interval is from 50% to 150% of its mean
	Seed                            uint64
}

// measureRecovery returns the time from the end of the outage to the last rejection
// of a healthy instance, up to limit.
func (s *recoveryScenario) measureRecovery(limit time.Duration) time.Duration {
	var store memoryStore
	var wg sync.WaitGroup
	var lastRejection atomic.Int64
	start, outageEnd := time.Now(), s.OutageStart+s.OutageLength
	newBreaker := func() *retry.Breaker {
		return &retry.Breaker{Name: "db", Trip: s.Trip, Cooldown: s.Cooldown, Probes: s.Probes, Store: &store}
	}
	repeatCall := func(index int, interval time.Duration, call func()) {
		rng := rand.New(rand.NewPCG(s.Seed, uint64(index)))
		for time.Sleep(time.Duration(rng.Int64N(int64(interval)))); time.Since(start) < outageEnd+limit; {
			call()
			if s.HasJitter {
				time.Sleep(interval/2 + time.Duration(rng.Int64N(int64(interval))))
			} else {
				time.Sleep(interval)
			}
		}
	}
	for i := range s.HealthyCount {
		b := newBreaker()
		wg.Go(func() {
			repeatCall(i, s.HealthyInterval, func() {
				var result error
				if now := time.Since(start); s.OutageStart <= now && now < outageEnd {
					result = errBoom
				}
				if errors.Is(callBreaker(b, result), retry.ErrOpen) {
					lastRejection.Store(int64(time.Since(start)))
				}
			})
		})
	}
	for i := range s.FailingCount {
		var b *retry.Breaker
		var nextRestart time.Duration
		wg.Go(func() {
			repeatCall(-1-i, s.FailingInterval, func() {
				if time.Since(start) >= nextRestart {
					b, nextRestart = newBreaker(), nextRestart+s.RestartPeriod
				}
				permit, err := b.Allow(context.Background())
				// A call that is in flight at a restart never reports its outcome.
				if err == nil && time.Since(start)+s.FailingLatency <= nextRestart {
					time.AfterFunc(s.FailingLatency, func() { permit.Done(errBoom) })
				}
			})
		})
	}
	wg.Wait()
	time.Sleep(2 * time.Minute)
	return time.Duration(lastRejection.Load()) - outageEnd
}

func TestProbe_HealthyInstancesRecoverDespiteFailingInstances(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		drawDuration := func(name string, values ...time.Duration) time.Duration {
			return rapid.SampledFrom(values).Draw(t, name)
		}
		s := recoveryScenario{
			Trip:            rapid.SampledFrom([]retry.Trip{{}, fiveFailures, retry.RateOfLast(0.5, 10), retry.Failures(5, time.Minute), retry.Rate(0.5, 6, 30*sec)}).Draw(t, "trip"),
			Cooldown:        rapid.SampledFrom([]retry.Schedule{{}, retry.Steps(30*sec, time.Minute), retry.Constant(3 * sec)}).Draw(t, "cooldown"),
			Probes:          rapid.SampledFrom([]int{1, 3}).Draw(t, "probes"),
			HealthyCount:    rapid.SampledFrom([]int{3, 1, 5}).Draw(t, "healthy"),
			FailingCount:    rapid.IntRange(1, 2).Draw(t, "failing"),
			HealthyInterval: drawDuration("healthy interval", 4*sec, 2*sec, 6*sec, 700*ms),
			FailingInterval: drawDuration("failing interval", 100*ms, 500*ms, 3*sec),
			FailingLatency:  drawDuration("failing latency", 0, 300*ms, 10*sec, 45*sec),
			RestartPeriod:   drawDuration("restart period", 30*sec, sec, 7*sec, time.Minute, 100*sec, time.Hour),
			OutageStart:     drawDuration("outage start", 20*sec, 0),
			OutageLength:    time.Duration(rapid.IntRange(20, 240).Draw(t, "outage seconds")) * sec,
			HasJitter:       rapid.Bool().Draw(t, "jitter"),
			Seed:            rapid.Uint64().Draw(t, "seed"),
		}
		limit := 3 * time.Minute
		if s.OutageStart == 0 { // no instance has a success, so each failing one gets a cooldown
			limit += time.Duration(s.FailingCount-1) * time.Minute
		}
		rapid.SyncTest(t, func(t *rapid.T) { require.LessOrEqual(t, s.measureRecovery(limit+30*sec), limit) })
	})
}

func TestProbe_RestartingInstanceCannotWinEveryLease(t *testing.T) {
	for seed := range 18 {
		s := recoveryScenario{
			HealthyCount: 3, HealthyInterval: time.Duration(2+seed%5) * sec, OutageStart: 20 * sec, OutageLength: 2 * time.Minute,
			FailingCount: 1, FailingInterval: 100 * ms, RestartPeriod: 30 * sec, Seed: uint64(seed),
		}
		runInBubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			recovery := s.measureRecovery(4 * time.Minute)
			t.Log("recovery:", recovery)
			assert.LessOrEqual(t, recovery, 3*time.Minute)
		})
	}
}

func TestReservation_IsMadeByBreakerWithDependency(t *testing.T) {
	runInBubble(t, "after another instance's probe fails", func(t *testing.T) {
		var store memoryStore
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		starved := newInstance(&store, fiveFailures)
		starved.DependsOn = []*retry.Breaker{{}}
		for second := range 90 {
			if second == 30 {
				require.Same(t, errBoom, callBreaker(newInstance(&store, fiveFailures), errBoom))
			}
			require.ErrorIs(t, callBreaker(starved, nil), retry.ErrOpen)
			time.Sleep(sec)
		}
		require.ErrorIs(t, callBreaker(newInstance(&store, fiveFailures), nil), retry.ErrOpen, "the probe is reserved")
		require.NoError(t, callBreaker(starved, nil))
	})
}

func TestReservation_IsStoredAsVersion1LeaseAndExpires(t *testing.T) {
	runInBubble(t, "after its holder exits", func(t *testing.T) {
		var store memoryStore
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		starved := newInstance(&store, fiveFailures)
		for second := range 90 {
			if second == 30 {
				require.Same(t, errBoom, callBreaker(newInstance(&store, fiveFailures), errBoom))
			}
			require.ErrorIs(t, callBreaker(starved, nil), retry.ErrOpen)
			time.Sleep(sec)
		}
		assert.Regexp(t, "^retry/1 ", string(store.readRecord()))
		record, err := sharedstate.Decode(store.readRecord())
		require.NoError(t, err)
		assert.Len(t, record.Leases, 1)

		require.ErrorIs(t, callBreaker(newInstance(&store, fiveFailures), nil), retry.ErrOpen)
		time.Sleep(5 * sec)
		require.NoError(t, callBreaker(newInstance(&store, fiveFailures), nil))
	})
}

func TestReservation_FailingInstancesCannotLockOutOneShotPrograms(t *testing.T) {
	runCluster(t, "by reserving in turn", func(t *testing.T, c *cluster) {
		setFailing(c.addInstances(3, fiveFailures, 7*sec), true)
		time.Sleep(2 * time.Minute)
		start := time.Now()
		for callBreaker(newInstance(&c.store, fiveFailures), nil) != nil {
			require.Less(t, time.Since(start), 5*time.Minute)
			time.Sleep(200 * ms)
		}
	})
}

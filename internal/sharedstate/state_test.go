package sharedstate_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
)

// An instance is a breaker that calls its service at a steady interval.
type instance struct {
	*retry.Breaker
	failing        atomic.Bool
	failEvery      atomic.Int64 // a healthy service's own errors; 0 is none
	latency        atomic.Int64 // a time.Duration
	sent, rejected atomic.Int64
}

// A cluster runs instances until it is stopped.
type cluster struct {
	store     memoryStore
	instances []*instance
	stopped   atomic.Bool
	wg        sync.WaitGroup
}

func (c *cluster) add(b *retry.Breaker, interval time.Duration) *instance {
	m, offset := &instance{Breaker: b}, time.Duration(len(c.instances))*ms
	c.instances = append(c.instances, m)
	guarded := b.Guard(func(context.Context) error {
		n, every, failing := m.sent.Add(1), m.failEvery.Load(), m.failing.Load()
		time.Sleep(time.Duration(m.latency.Load()))
		if failing || every > 0 && n%every == 0 {
			return errBoom
		}
		return nil
	})
	c.wg.Go(func() {
		for time.Sleep(offset); !c.stopped.Load(); time.Sleep(interval) {
			c.wg.Go(func() {
				if err := guarded(context.Background()); errors.Is(err, retry.ErrOpen) {
					m.rejected.Add(1)
				}
			})
		}
	})
	return m
}

func (c *cluster) addInstances(n int, trip retry.Trip, interval time.Duration) []*instance {
	for range n {
		c.add(newInstance(&c.store, trip), interval)
	}
	return c.instances[len(c.instances)-n:]
}

func (c *cluster) stop() {
	c.stopped.Store(true)
	c.wg.Wait()
	time.Sleep(time.Minute)
}

func setFailing(instances []*instance, failing bool) {
	for _, m := range instances {
		m.failing.Store(failing)
	}
}

// countCallsDuring returns how many calls the instances send, and have rejected, in the next d.
func countCallsDuring(d time.Duration, instances ...*instance) (sent, rejected int64) {
	for _, m := range instances {
		sent, rejected = sent-m.sent.Load(), rejected-m.rejected.Load()
	}
	time.Sleep(d)
	for _, m := range instances {
		sent, rejected = sent+m.sent.Load(), rejected+m.rejected.Load()
	}
	return sent, rejected
}

func requireStates(t require.TestingT, instances []*instance, expected retry.State) {
	for i, m := range instances {
		require.Equal(t, expected, m.State(), "instance %d", i)
	}
}

func runCluster(t *testing.T, name string, test func(*testing.T, *cluster)) {
	t.Helper()
	runInBubble(t, name, func(t *testing.T) {
		var c cluster
		defer c.stop()
		test(t, &c)
	})
}

var clusterTrips = []retry.Trip{fiveFailures, retry.Failures(5, time.Minute), retry.Rate(0.5, 6, 10*sec), retry.RateOfLast(0.5, 10)}

func TestIsolated_UnhealthyInstanceRejectsOnlyOwnCalls(t *testing.T) {
	for _, trip := range clusterTrips {
		for _, interval := range []time.Duration{200 * ms, 20 * sec} {
			runCluster(t, fmt.Sprint(trip, " beside calls every ", interval), func(t *testing.T, c *cluster) {
				healthy, unhealthy := c.addInstances(5, trip, interval), c.add(newInstance(&c.store, trip), 100*ms)
				time.Sleep(2 * sec)
				unhealthy.failing.Store(true)
				time.Sleep(5 * sec)
				probes, _ := countCallsDuring(160*sec, unhealthy)
				assert.EqualValues(t, 3, probes, "after 30s, and then each minute")
				assert.Equal(t, retry.Closed, newInstance(&c.store, trip).State(), "a new instance is not rejected")

				unhealthy.failing.Store(false)
				time.Sleep(time.Minute)
				requireStates(t, c.instances, retry.Closed)
				for _, m := range healthy {
					assert.Zero(t, m.rejected.Load())
				}
			})
		}
	}
	runCluster(t, "the others' occasional errors and slow calls change nothing", func(t *testing.T, c *cluster) {
		healthy := c.addInstances(10, fiveFailures, 100*ms)
		for i, m := range healthy {
			m.failEvery.Store(int64(3 + i))
			m.latency.Store(int64(time.Duration(i) * 300 * ms))
		}
		time.Sleep(5 * sec)
		setFailing(c.addInstances(3, fiveFailures, 100*ms), true)
		_, rejected := countCallsDuring(time.Minute, healthy...)
		assert.Zero(t, rejected)
		requireStates(t, c.instances[10:], retry.Open)
	})
	runCluster(t, "the others' successes don't reset its consecutive failures", func(t *testing.T, c *cluster) {
		c.addInstances(3, fiveFailures, 100*ms)
		unhealthy := c.add(newInstance(&c.store, fiveFailures), 3*sec)
		unhealthy.failing.Store(true)
		time.Sleep(30 * sec)
		assert.EqualValues(t, 5, unhealthy.sent.Load())
	})
	runCluster(t, "Reset reaches it", func(t *testing.T, c *cluster) {
		c.addInstances(3, fiveFailures, 100*ms)
		unhealthy := c.add(newInstance(&c.store, fiveFailures), 100*ms)
		unhealthy.failing.Store(true)
		time.Sleep(5 * sec)
		unhealthy.failing.Store(false)
		newInstance(&c.store, fiveFailures).Reset()
		time.Sleep(1200 * ms)
		assert.Equal(t, retry.Closed, unhealthy.State())
	})
}

func TestVerifying_RejoiningOpenInstanceAffectsNoOther(t *testing.T) {
	runCluster(t, "after 3m without the store or the service", func(t *testing.T, c *cluster) {
		healthy, connection := c.addInstances(5, fiveFailures, 200*ms), &faultyStore{Store: &c.store}
		partitioned := c.add(newInstance(connection, fiveFailures), 200*ms)
		time.Sleep(2 * sec)
		for _, lost := range []bool{true, false} {
			connection.isDown.Store(lost)
			partitioned.failing.Store(lost)
			_, rejected := countCallsDuring(3*time.Minute, healthy...)
			assert.Zero(t, rejected)
		}
		requireStates(t, c.instances, retry.Closed)
	})
}

func TestObserveOnly_PublishesOnlyCommands(t *testing.T) {
	runInBubble(t, "its openings, counts and probes stay with it", func(t *testing.T) {
		var store memoryStore
		observer := newInstance(&store, retry.Consecutive(2))
		observer.SetMode(retry.ObserveOnly)
		callBreakerTimes(observer, 9, errBoom)
		syncAll(t, observer)
		assert.Equal(t, retry.Open, observer.State())
		assert.Equal(t, retry.Stats{}, newInstance(&store, fiveFailures).Stats())

		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		time.Sleep(30 * sec)
		requirePermit(t, observer).Done(errBoom)
		observer.SetMode(retry.Disabled)
		syncAll(t, observer)
		require.NoError(t, callBreaker(newInstance(&store, fiveFailures), nil))
	})
	runInBubble(t, "its commands do reach the record", func(t *testing.T) {
		var store memoryStore
		observer := newInstance(&store, fiveFailures)
		observer.SetMode(retry.ObserveOnly)
		observer.OpenFor(time.Hour)
		assert.Equal(t, retry.Open, newInstance(&store, fiveFailures).State())
	})
}

func TestFollowing_OutageOpensEveryInstance(t *testing.T) {
	tolerantTrip := retry.Consecutive(1000)
	runCluster(t, "in about a second, with one probe, also past an unhealthy instance", func(t *testing.T, c *cluster) {
		healthy := append([]*instance{c.add(newInstance(&c.store, fiveFailures), 50*ms)}, c.addInstances(8, tolerantTrip, 200*ms)...)
		time.Sleep(sec)
		c.add(newInstance(&c.store, fiveFailures), 10*ms).failing.Store(true)
		time.Sleep(10 * sec)

		setFailing(healthy, true)
		time.Sleep(1500 * ms)
		probes, _ := countCallsDuring(40*sec, c.instances...)
		assert.EqualValues(t, 1, probes)

		setFailing(healthy, false)
		time.Sleep(52 * sec)
		requireStates(t, healthy, retry.Closed)
	})
	runInBubble(t, "and an instance that is still unhealthy afterwards doesn't start it again", func(t *testing.T) {
		var store memoryStore
		healthy, unhealthy := newInstance(&store, fiveFailures), newInstance(&store, fiveFailures)
		require.NoError(t, callBreaker(healthy, nil))
		callBreakerTimes(unhealthy, 5, errBoom)
		for range 2 {
			syncAll(t, healthy, unhealthy)
			require.NoError(t, callBreaker(healthy, nil))
		}
		syncAll(t, healthy, unhealthy)
		callBreakerTimes(healthy, 5, errBoom)
		time.Sleep(30 * sec)
		require.NoError(t, callBreaker(healthy, nil))
		syncAll(t, unhealthy)
		require.Equal(t, retry.Closed, unhealthy.State())
		callBreakerTimes(unhealthy, 5, errBoom)
		syncAll(t, unhealthy)
		assert.Equal(t, retry.Open, unhealthy.State())
		assert.Equal(t, retry.Closed, newInstance(&store, fiveFailures).State())
	})
	runCluster(t, "to instances whose calls hang", func(t *testing.T, c *cluster) {
		hanging, quick := c.addInstances(5, tolerantTrip, 100*ms), c.add(newInstance(&c.store, fiveFailures), 50*ms)
		time.Sleep(2 * sec)
		setFailing(c.instances, true)
		for _, m := range hanging {
			m.latency.Store(int64(time.Minute))
		}
		time.Sleep(2700 * ms)
		requireStates(t, append(hanging, quick), retry.Open)
	})
	runInBubble(t, "to an instance that seldom calls, at the cost of one call", func(t *testing.T) {
		var store memoryStore
		infrequent := newInstance(&store, fiveFailures)
		require.NoError(t, callBreaker(infrequent, nil))
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		time.Sleep(5 * sec)
		require.Same(t, errBoom, callBreaker(infrequent, errBoom))
		time.Sleep(5 * sec)
		require.ErrorIs(t, callBreaker(infrequent, errBoom), retry.ErrOpen)
	})
	runInBubble(t, "a success that started before it doesn't end it", func(t *testing.T) {
		var store memoryStore
		a := newInstance(&store, fiveFailures)
		require.NoError(t, callBreaker(a, nil))
		early := requirePermit(t, a)
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		syncAll(t, a)
		early.Done(nil)
		syncAll(t, a)
		assert.Equal(t, retry.Open, newInstance(&store, fiveFailures).State())
	})
}

func TestProbe_BusyUnhealthyInstanceCannotExtendOutage(t *testing.T) {
	runCluster(t, "by winning every lease", func(t *testing.T, c *cluster) {
		others, busy := c.addInstances(2, fiveFailures, 700*ms), c.add(newInstance(&c.store, fiveFailures), 10*ms)
		time.Sleep(2 * sec)
		setFailing(others, true)
		time.Sleep(1500 * ms)
		busy.failing.Store(true)
		time.Sleep(10 * sec)
		requireStates(t, c.instances, retry.Open)
		setFailing(others, false)
		time.Sleep(160 * sec)
		requireStates(t, others, retry.Closed)
	})
}

func TestOpenFor_OpensHealthyInstances(t *testing.T) {
	for name, end := range map[string]func(*cluster){
		"until Reset":   func(c *cluster) { newInstance(&c.store, fiveFailures).Reset() },
		"until it ends": func(*cluster) { time.Sleep(time.Minute) },
	} {
		runCluster(t, name, func(t *testing.T, c *cluster) {
			c.addInstances(5, fiveFailures, 100*ms)
			time.Sleep(2 * sec)
			newInstance(&c.store, fiveFailures).OpenFor(2 * time.Minute)
			time.Sleep(1200 * ms)
			sent, _ := countCallsDuring(time.Minute, c.instances...)
			assert.Zero(t, sent)
			end(c)
			time.Sleep(1200 * ms)
			requireStates(t, c.instances, retry.Closed)
		})
	}
	runInBubble(t, "a partitioned instance can't end it", func(t *testing.T) {
		var store memoryStore
		connection := &faultyStore{Store: &store}
		partitioned := newInstance(connection, fiveFailures)
		callBreakerTimes(partitioned, 5, errBoom)
		connection.isDown.Store(true)
		time.Sleep(sec)
		newInstance(&store, fiveFailures).OpenFor(time.Hour)
		time.Sleep(30 * sec)
		require.NoError(t, callBreaker(partitioned, nil))
		connection.isDown.Store(false)
		syncAll(t, partitioned)
		require.ErrorContains(t, callBreaker(partitioned, nil), "opened by OpenFor")
	})
}

func TestLink_ConvergesAfterAnyFaultSequence(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trip := rapid.SampledFrom(clusterTrips).Draw(t, "trip")
		rapid.SyncTest(t, func(t *rapid.T) {
			var c cluster
			defer c.stop()
			connections := make([]faultyStore, 3)
			for i := range connections {
				connections[i].Store = &c.store
				c.add(&retry.Breaker{Name: "db", Trip: trip, Cooldown: retry.Constant(3 * sec), Store: &connections[i]}, 300*ms)
			}
			for range 8 {
				i, on := rapid.IntRange(0, 2).Draw(t, "instance"), rapid.Bool().Draw(t, "on")
				m := c.instances[i]
				rapid.SampledFrom([]func(){
					func() { m.failing.Store(on) }, func() { setFailing(c.instances, on) }, func() { connections[i].isDown.Store(on) },
					func() { m.SetMode(map[bool]retry.Mode{true: retry.ObserveOnly}[on]) }, m.Reset, func() { m.OpenFor(2 * sec) },
				}).Draw(t, "fault")()
				time.Sleep(rapid.SampledFrom([]time.Duration{100 * ms, sec, 3 * sec}).Draw(t, "wait"))
			}
			for i, m := range c.instances {
				connections[i].isDown.Store(false)
				m.SetMode(retry.Enforce)
				m.failing.Store(false)
			}
			time.Sleep(10 * sec)
			_, rejected := countCallsDuring(2*sec, c.instances...)
			require.Zero(t, rejected, "with no faults")

			c.instances[0].failing.Store(true)
			_, rejected = countCallsDuring(10*sec, c.instances[1:]...)
			require.Zero(t, rejected, "with one unhealthy")
			require.NotEqual(t, retry.Closed, c.instances[0].State())
		})
	})
}

func TestProbe_FailingInstanceYieldsToNewInstances(t *testing.T) {
	for interval, within := range map[time.Duration]time.Duration{700 * ms: 18 * sec, 9 * sec: 100 * sec} {
		runCluster(t, fmt.Sprint("that call every ", interval), func(t *testing.T, c *cluster) {
			unhealthy := &retry.Breaker{Name: "db", Cooldown: retry.Exponential(2).From(5 * sec), Store: &c.store}
			c.add(unhealthy, 10*ms).failing.Store(true)
			time.Sleep(1500 * ms)
			newProcess := c.add(newInstance(&c.store, fiveFailures), interval)
			time.Sleep(within)
			_, rejected := countCallsDuring(time.Minute, newProcess)
			assert.Zero(t, rejected)
		})
	}
}

func TestVerifying_SlowSuccessIsNotHang(t *testing.T) {
	runCluster(t, "when they come in bursts", func(t *testing.T, c *cluster) {
		slow := newInstance(&c.store, fiveFailures)
		sendBurst := func() {
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() {
					assert.NoError(t, slow.Guard(func(context.Context) error { time.Sleep(6 * sec); return nil })(t.Context()))
				})
				time.Sleep(500 * ms)
			}
			wg.Wait()
		}
		sendBurst()
		c.add(newInstance(&c.store, fiveFailures), 10*ms).failing.Store(true)
		time.Sleep(2 * sec)
		sendBurst()
	})
}

func TestIsolated_AfterTwoFalseOpenings(t *testing.T) {
	runCluster(t, "once their probes have twice closed it", func(t *testing.T, c *cluster) {
		unhealthy := c.add(newInstance(&c.store, fiveFailures), 50*ms)
		unhealthy.failing.Store(true)
		for range 240 {
			time.Sleep(sec)
			_ = callBreaker(newInstance(&c.store, fiveFailures), nil)
		}
		before := unhealthy.sent.Load()
		for range 120 {
			time.Sleep(sec)
			require.NoError(t, callBreaker(newInstance(&c.store, fiveFailures), nil))
		}
		assert.LessOrEqual(t, unhealthy.sent.Load()-before, int64(3), "it sends only probes")
	})
}

func TestVerifying_ExcludedCallIsNotHang(t *testing.T) {
	runInBubble(t, "beside an unhealthy instance", func(t *testing.T) {
		var store memoryStore
		healthy, notFound := newInstance(&store, fiveFailures), retry.Permanent(errBoom)
		require.NoError(t, callBreaker(healthy, nil))
		callBreakerTimes(newInstance(&store, fiveFailures), 5, errBoom)
		for range 20 {
			time.Sleep(300 * ms)
			require.Same(t, notFound, callBreaker(healthy, notFound))
		}
	})
}

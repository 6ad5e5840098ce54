package concurrencylimit

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/outcome"
)

func TestRule_AddsLittleLatencyToHealthyService(t *testing.T) {
	// Each fault begins at 100s, and has nothing to do with load.
	faults := map[string]func(latency, uniform float64) (float64, outcome.Class){
		"none":           func(latency, _ float64) (float64, outcome.Class) { return latency, outcome.Success },
		"4 times slower": func(latency, _ float64) (float64, outcome.Class) { return 4 * latency, outcome.Success },
		"10% errors":     newRandomFault(0.1, outcome.Failure, 1),
		"50% throttled":  newRandomFault(0.5, outcome.Throttled, 0.02),
		"20% timeouts":   newRandomFault(0.2, outcome.Timeout, 5),
	}
	for faultName, applyFault := range faults {
		for name, sampleLatency := range distributions {
			s := newSimulation(1)
			c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) {
				if s.now < 100 {
					return sampleLatency(s.rng), outcome.Success
				}
				return applyFault(sampleLatency(s.rng), s.rng.Float64())
			}))
			c.startPoissonArrivals(20)
			s.runUntil(600)
			result := s.measure(1000, c)
			assert.Less(t, result.queueTime/result.serverTime, 0.1, "%s, %s", name, faultName)
		}
	}
}

func TestRule_UnrelatedTimeoutsFromStartDoNotKeepLimitLow(t *testing.T) {
	applyFault := newRandomFault(0.2, outcome.Timeout, 5)
	for seed := range uint64(32) {
		s := newSimulation(seed)
		c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) {
			return applyFault(distributions["50% slow"](s.rng), s.rng.Float64())
		}))
		c.startPoissonArrivals(20)
		s.runUntil(600)
		result := s.measure(200, c)
		assert.Less(t, result.queueTime/result.serverTime, 0.1, "seed %d", seed)
	}
}

func TestFailureStats_ShortRunOfFailuresDoesNotExceedHighBaseline(t *testing.T) {
	baseline := failureStats{count: 5000, failureCount: 2500}
	assert.False(t, failureStats{count: 10, failureCount: 10}.exceeds(baseline, strongEvidence))
	assert.True(t, failureStats{count: 20, failureCount: 20}.exceeds(baseline, strongEvidence))
}

func newRandomFault(rate float64, class outcome.Class, failureLatency float64) func(latency, uniform float64) (float64, outcome.Class) {
	return func(latency, uniform float64) (float64, outcome.Class) {
		if uniform < rate {
			return failureLatency, class
		}
		return latency, outcome.Success
	}
}

func TestRule_FindsCapacityAtAnyScale(t *testing.T) {
	for latency, workerCounts := range map[float64][]int{0.001: {1, 30}, 0.2: {1, 30, 1000}, 60: {1, 30, 1000}} {
		for _, workerCount := range workerCounts {
			s := newSimulation(2)
			c := s.newClient(s.newQueueingServer(&workerCount, func() float64 { return latency }))
			c.startWorkers(20 * workerCount)
			warmUp := max(100*latency, 2000*latency/float64(workerCount), 1)
			s.runUntil(warmUp)
			result := s.measure(2*warmUp, c)
			name := fmt.Sprint(workerCount, " workers, latency ", latency)
			assert.Greater(t, result.successCount*latency/(2*warmUp*float64(workerCount)), 0.9, "utilization with %s", name)
			assert.Less(t, result.serverTime/result.callCount/latency, 2+3/float64(workerCount), "relative latency with %s", name)
		}
	}
}

func TestRule_ReachesHighConcurrencyQuickly(t *testing.T) {
	s := newSimulation(3)
	c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) { return 60, outcome.Success }))
	c.startWorkers(10_000)
	s.runUntil(12 * 60)
	assert.Equal(t, 10_000, c.rule.inFlight)
}

func TestRule_BaselineDoesNotDriftDuringDayOfOverload(t *testing.T) {
	for _, clientCount := range []int{1, 10} {
		s := newSimulation(4)
		server := s.newQueueingServer(new(50), func() float64 { return 4 + 2*s.rng.Float64() })
		clients := s.startClients(clientCount, 0, server)
		s.runUntil(3600)
		for hour := 1; hour < 24; hour++ {
			result := s.measure(3600, clients...)
			assert.Less(t, result.serverTime/result.callCount, 2.5*5, "latency of %d clients in hour %d", clientCount, hour)
			assert.Greater(t, result.callCount, 0.9*36_000, "calls of %d clients in hour %d", clientCount, hour)
		}
	}
}

// startClients starts clients with more demand than any server has capacity, interval apart.
func (s *simulation) startClients(count int, interval float64, server server) (clients []*client) {
	for i := range count {
		c := s.newClient(server)
		s.schedule(float64(i)*interval, func() { c.startWorkers(500) })
		clients = append(clients, c)
	}
	return clients
}

func TestRule_ClientsGetSimilarShares(t *testing.T) {
	for _, interval := range []float64{0, 50} {
		for _, kind := range []string{"queueing", "rejecting"} {
			s := newSimulation(5)
			getLatency := func() float64 { return 0.8 + 0.4*s.rng.Float64() }
			server := s.newQueueingServer(new(80), getLatency)
			if kind == "rejecting" {
				server = s.newRejectingServer(80, getLatency)
			}
			clients := s.startClients(10, interval, server)
			s.runUntil(1200)
			result := s.measure(2000, clients...)
			assert.Less(t, getShareRatio(clients), 2.0, "%s server, clients %vs apart", kind, interval)
			assert.Less(t, result.callCount/result.successCount, 1.05, "%s server, clients %vs apart", kind, interval)
		}
	}
}

// With a network delay, a freed slot goes to any client, so each is rejected even at low concurrency.
func TestRule_ClientsDoNotTolerateEachOthersRejections(t *testing.T) {
	for seed := range uint64(4) {
		s := newSimulation(seed)
		handle := s.newRejectingServer(40, func() float64 { return 0.8 + 0.4*s.rng.Float64() })
		clients := s.startClients(10, 20, func(respond func(outcome.Class)) {
			s.schedule(0.02*s.rng.ExpFloat64(), func() { handle(respond) })
		})
		s.runUntil(400)
		result := s.measure(1000, clients...)
		assert.Less(t, result.callCount/result.successCount, 1.25, "seed %d", seed)
	}
}

// getShareRatio returns the highest success count of a client, divided by the lowest.
func getShareRatio(clients []*client) float64 {
	lowest, highest := math.Inf(1), 0.0
	for _, c := range clients {
		lowest, highest = min(lowest, c.successCount), max(highest, c.successCount)
	}
	return highest / lowest
}

func TestRule_ClientsGetSimilarSharesWithVariableLatency(t *testing.T) {
	for name, sampleLatency := range map[string]distribution{"exponential": distributions["exponential"], "10% slow": newMixedRoutes(0.1, 20)} {
		for _, interval := range []float64{0, 20} {
			s := newSimulation(10)
			clients := s.startClients(10, interval, s.newQueueingServer(new(80), func() float64 { return sampleLatency(s.rng) }))
			s.runUntil(800)
			result := s.measure(2000, clients...)
			assert.Less(t, getShareRatio(clients), 2.0, "%s, clients %vs apart", name, interval)
			assert.Less(t, result.serverTime/result.callCount, 2.0, "%s, clients %vs apart", name, interval)
		}
	}
}

func TestRule_FollowsChangesOfCapacity(t *testing.T) {
	s := newSimulation(6)
	workerCount := 100
	c := s.newClient(s.newQueueingServer(&workerCount, func() float64 { return 0.5 + s.rng.Float64() }))
	c.timeout = 5
	c.startWorkers(1000)
	for _, workerCount = range []int{100, 10, 200} {
		s.runUntil(s.now + 400)
		result := s.measure(200, c)
		assert.Greater(t, result.successCount/200, 0.9*float64(workerCount))
		assert.Less(t, result.callCount/result.successCount, 1.01)
	}
}

func TestRule_RecoversQuicklyAfterOutage(t *testing.T) {
	s := newSimulation(7)
	c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) {
		if s.now > 50 && s.now < 150 {
			return 0.1, outcome.Failure
		}
		return 1, outcome.Success
	}))
	c.startWorkers(500)
	s.runUntil(149)
	assert.Equal(t, 1, c.rule.GetLimit())
	s.runUntil(200)
	assert.Equal(t, 500, c.rule.inFlight)
}

func TestRule_IgnoresShortTimeoutsAndCancellations(t *testing.T) {
	for _, class := range []outcome.Class{outcome.Timeout, outcome.Canceled, outcome.Excluded} {
		s := newSimulation(8)
		c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) {
			if s.now > 20 {
				return 0.1, class
			}
			return 1, outcome.Success
		}))
		c.startWorkers(50)
		s.runUntil(100)
		assert.Equal(t, 100, c.rule.GetLimit(), "class %d", class)
	}
}

func TestRule_StaysWithinBounds(t *testing.T) {
	for class, expectedLimit := range map[outcome.Class]int{outcome.Success: 40, outcome.Failure: 15} {
		s := newSimulation(9)
		c := s.newClient(s.newUnboundedServer(func() (float64, outcome.Class) { return 1, class }))
		c.rule.SetBounds(Bounds{Min: 15, Max: 40})
		c.startWorkers(100)
		for s.now < 100 {
			s.runUntil(s.now + 1)
			assert.InDelta(t, 27.5, c.rule.GetLimit(), 12.5)
		}
		assert.InDelta(t, expectedLimit, c.rule.limit, 0)
	}
}

func TestRule_FixedBoundsSuspendLearnedLimit(t *testing.T) {
	s := newSimulation(11)
	c := s.newClient(s.newQueueingServer(new(50), func() float64 { return 1 }))
	c.rule.SetBounds(Bounds{Max: 20})
	c.startWorkers(200)
	s.runUntil(100)
	c.rule.SetBounds(Bounds{Min: 1000, Max: 1000})
	s.runUntil(200)
	assert.Equal(t, 200, c.rule.inFlight)

	c.rule.SetBounds(Bounds{})
	assert.InDelta(t, 20, c.rule.limit, 0)
	s.runUntil(400)
	result := s.measure(200, c)
	assert.Greater(t, result.successCount/200, 0.9*50, "the limit grows past the former Max")
	assert.Less(t, result.serverTime/result.callCount, 2.0)
}

func TestRule_HungAttemptDoesNotBlockAllOthers(t *testing.T) {
	var rule Rule
	rule.SetBounds(Bounds{})
	rule.setLimit(1)
	rule.Start()
	assert.False(t, rule.HasCapacity())
	rule.Advance(time.Hour)
	assert.True(t, rule.HasCapacity())
}

func TestRule_ClockStepEndsProbe(t *testing.T) {
	var rule Rule
	rule.SetBounds(Bounds{})
	rule.Advance(time.Hour)
	rule.startProbe(time.Hour)
	assert.Equal(t, 1, rule.GetLimit())
	rule.Advance(time.Hour - 100*time.Millisecond)
	assert.Equal(t, 1, rule.GetLimit(), "a time that is slightly out of order is not a step")
	rule.Advance(time.Minute)
	assert.Equal(t, initialLimit, rule.GetLimit())
}

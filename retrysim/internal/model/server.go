package model

import (
	"cmp"
	"math"
	"math/rand/v2"
	"net/http"
	"time"
)

const (
	queueLimit       = 4 * time.Second
	shedLimit        = time.Second // how far a server that sheds may run ahead of its capacity
	rejectionsPerJob = 4
	distantPast      = 1000 * time.Hour
)

// A plannedResponse is what the server does with one attempt.
type plannedResponse struct {
	status     int
	retryAfter time.Duration
	queued     time.Duration // the wait for earlier work
	work       time.Duration // Never for an attempt that hangs
}

// getLatency returns the time until the response.
func (a plannedResponse) getLatency() time.Duration { return min(a.work, Never-a.queued) + a.queued }

// isAffectedByFault reports whether a failure of this attempt is caused by the fault,
// and not by the normal tail of the latency.
func (a plannedResponse) isAffectedByFault() bool {
	return a.status != http.StatusOK || a.work == Never || a.queued > a.work
}

// A server is the state of the modelled service.
type server struct {
	Server
	fault Fault
	rate  float64
	rng   *rand.Rand

	busyUntil time.Duration // when all the work that it has taken will be done
	tokens    float64       // left in the bucket or the window
	refilled  time.Duration
}

func newServer(scenario Scenario, rng *rand.Rand) *server {
	return &server{
		Server: scenario.Server, fault: scenario.Fault, rate: scenario.Callers.Rate, rng: rng,
		busyUntil: -WarmUp, refilled: -distantPast,
	}
}

// planResponse decides what happens to an attempt of c that arrives now.
func (s *server) planResponse(now time.Duration, c *call) plannedResponse {
	if now < 0 || now >= s.fault.Length {
		return s.enqueue(now, now, s.Capacity, s.sampleLatency(c, s.Latency))
	}
	work := s.sampleLatency(c, cmp.Or(s.fault.Latency, s.Latency))
	if c.endpoint == brokenEndpoint {
		if s.fault.IsBrokenThrottled {
			return s.planRejection()
		}
		return plannedResponse{status: http.StatusInternalServerError, work: work}
	}
	switch s.fault.Kind {
	case Fails:
		if s.rng.Float64() < s.fault.Share {
			return s.planFailure(work)
		}
	case Hangs:
		if s.rng.Float64() < s.fault.Share {
			return plannedResponse{status: http.StatusOK, work: Never}
		}
	case Stalls:
		return s.enqueue(now, s.fault.Length, s.Capacity, work)
	case Slows:
		return s.enqueue(now, now, s.fault.Share, work)
	case Sheds:
		return s.shed(now, work)
	case TokenBucket, FixedWindow:
		if !s.acquireToken(now) {
			return s.planRejection()
		}
	}
	return s.enqueue(now, now, s.Capacity, work)
}

// sampleLatency draws the time that the work for c takes.
func (s *server) sampleLatency(c *call, median time.Duration) time.Duration {
	if c.endpoint == slowEndpoint {
		median = max(median, s.SlowLatency)
	}
	if s.Sigma == 0 {
		return median
	}
	return Seconds(median.Seconds() * math.Exp(s.Sigma*s.rng.NormFloat64()))
}

func (s *server) planFailure(work time.Duration) plannedResponse {
	return plannedResponse{status: cmp.Or(s.fault.Status, http.StatusServiceUnavailable), retryAfter: s.fault.RetryAfter, work: work}
}

// planRejection returns a failure that comes before any of the work, so it is never slow.
func (s *server) planRejection() plannedResponse {
	return s.planFailure(min(s.Latency, defaultLatency))
}

// enqueue puts an attempt in the queue of a server that works from the given time on.
func (s *server) enqueue(now, serviceStart time.Duration, capacity float64, work time.Duration) plannedResponse {
	if capacity == 0 {
		return plannedResponse{status: http.StatusOK, work: work}
	}
	s.busyUntil = max(s.busyUntil, serviceStart)
	return s.admit(now, s.busyUntil-serviceStart >= queueLimit, capacity, work)
}

// shed is enqueue for a server that keeps no queue, so its latency gives no warning.
func (s *server) shed(now, work time.Duration) plannedResponse {
	s.busyUntil = max(s.busyUntil, now)
	limit := max(shedLimit, s.getServiceTime(s.fault.Share))
	a := s.admit(now, s.busyUntil-now >= limit, s.fault.Share, work)
	a.queued = 0
	return a
}

// admit spends the server's time on an attempt, or on rejecting it.
func (s *server) admit(now time.Duration, full bool, capacity float64, work time.Duration) plannedResponse {
	if full {
		s.busyUntil += s.getServiceTime(capacity) / rejectionsPerJob
		return s.planRejection()
	}
	queued := s.busyUntil - now
	s.busyUntil += s.getServiceTime(capacity)
	return plannedResponse{status: http.StatusOK, queued: queued, work: work}
}

// getServiceTime returns how much of the server's time one attempt uses.
func (s *server) getServiceTime(capacity float64) time.Duration {
	return Seconds(1 / (capacity * s.rate))
}

// acquireToken reports whether the rate limit allows an attempt now.
func (s *server) acquireToken(now time.Duration) bool {
	limit := s.fault.Share * s.rate
	if s.fault.ChangesAt > 0 && now >= s.fault.ChangesAt {
		limit = s.fault.LaterShare * s.rate
	}
	window := cmp.Or(s.fault.Window, time.Second)
	switch {
	case s.fault.Kind == TokenBucket:
		s.tokens = min(s.tokens+limit*(now-s.refilled).Seconds(), float64(s.fault.Burst))
	case now/window != s.refilled/window:
		s.tokens = limit * window.Seconds()
	}
	s.refilled = now
	const rounding = 1e-9
	if s.tokens < 1-rounding {
		return false
	}
	s.tokens--
	return true
}

package sharedstate

import (
	"time"

	"github.com/retry/retry/internal/circuit"
)

const (
	// An instance's calls are failing after failureThreshold consecutive failures, or
	// when failureTimeout passes after one failure with no success.
	failureThreshold = 3
	failureTimeout   = time.Second
	// An instance is unhealthy once the probes of others have closed this many of its
	// openings. Short-lived programs never overrule an opening, but they do probe.
	maxFalseOpenings = 2
)

// A healthStatus classifies an instance by its own calls.
type healthStatus uint8

const (
	untested  healthStatus = iota // it has no success to trust
	healthy                       // it has a success to trust, until its calls fail
	unhealthy                     // its calls fail while those of other instances succeed
)

// health is the evidence from an instance's own calls.
type health struct {
	status     healthStatus
	maxLatency time.Duration // of recent successes

	// A success resets the rest.
	failures      int
	trials        int       // calls started while verifying
	startTime     time.Time // of the first of those failures and trials
	falseOpenings int       // own openings that the probes of others have closed
}

// recordSuccess takes a latency of 0 for a call that was not timed.
func (h *health) recordSuccess(latency time.Duration) {
	*h = health{status: healthy, maxLatency: h.maxLatency}
	if latency > 0 {
		h.maxLatency = max(latency, h.maxLatency-h.maxLatency/8)
	}
}

func (h *health) recordFailure() {
	h.startTimer()
	h.failures++
}

func (h *health) startTrial() {
	h.startTimer()
	h.trials++
}

// cancelTrial is for a trial with an excluded outcome, which did not hang.
func (h *health) cancelTrial() { h.trials = max(h.trials-1, 0) }

func (h *health) startTimer() {
	if h.failures == 0 && h.trials == 0 {
		h.startTime = time.Now()
	}
}

func (h *health) recordFalseOpening() {
	if h.falseOpenings++; h.falseOpenings >= maxFalseOpenings {
		h.status = unhealthy
	}
}

// discardFailures drops the failures from before a recovery. The successes before
// those failures are no evidence either.
func (h *health) discardFailures() {
	if h.failures > 0 && h.status == healthy {
		h.status = untested
	}
	h.failures = 0
}

// isSucceeding reports whether the instance's own calls succeed.
func (h *health) isSucceeding(config *circuit.Config, local *circuit.State) bool {
	elapsed := time.Since(h.startTime)
	isFailing := h.failures >= failureThreshold || h.failures > 0 && elapsed >= failureTimeout
	isHanging := h.trials >= failureThreshold && elapsed >= max(failureTimeout, 2*h.maxLatency)
	if h.status != healthy || isFailing || isHanging {
		return false
	}
	// A failure rate that would open the breaker, given enough calls, is failing too.
	for i, rule := range config.Rules {
		rule.MinFailures, rule.MinCalls = failureThreshold, 0
		if rule.Rate > 0 && rule.Trips(local.Counters[i].Total()) {
			return false
		}
	}
	return true
}

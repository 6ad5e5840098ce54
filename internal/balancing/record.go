package balancing

import (
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/outcome"
)

const (
	minFailuresToEject = 3
	// falseEjectionRate is the accepted probability that failures which are equally
	// likely on every endpoint form a run that ejects one.
	falseEjectionRate = 1e-6
	minCooldown       = time.Second
	// maxCooldown and the slow start together restore an endpoint's share within 30s.
	maxCooldown = 12 * time.Second
	// probeTimeout is the time after which a probe that hasn't ended no longer blocks the next.
	probeTimeout = time.Minute
)

// An ejection is the state that decides when an endpoint leaves and rejoins the rotation.
type ejection struct {
	failuresSinceResponse int
	consecutiveFailures   int
	lastFailedSequence    uint64

	isEjected bool
	// Attempts up to this sequence number started before the latest ejection or
	// recovery, so their results can't reverse it.
	staleSequence uint64
	probeSequence uint64
	cooldown      time.Duration
	nextProbeAt   time.Duration
}

func (e *state) isProbeDue(now time.Duration) bool { return e.isEjected && now >= e.nextProbeAt }

// startProbe makes the endpoint's next attempt its probe.
func (e *state) startProbe(now time.Duration) {
	e.probeSequence, e.nextProbeAt = e.attemptCount+1, now+probeTimeout
}

// A Transition is a change of an endpoint's state.
type Transition uint8

// The transitions.
const (
	Unchanged Transition = iota
	Ejected
	Recovered
)

// Record counts the outcome of a released attempt. If that ejects the endpoint,
// cooldown is the time until its first probe.
func (p *Pool[E]) Record(attempt *Attempt[E], result outcome.Outcome) (transition Transition, cooldown time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	e, now := attempt.endpoint, attempt.start+attempt.latency
	if e.isRemoved {
		return Unchanged, 0
	}
	health := p.recordMeasurements(&e.state, result, attempt.latency, now)
	if health == outcome.Unhealthy {
		e.failureCount++
	}
	switch {
	case attempt.sequence <= e.staleSequence:
	case e.isEjected && health == outcome.Healthy:
		p.restore(e, now)
		return Recovered, 0
	case e.isEjected && attempt.sequence == e.probeSequence:
		e.nextProbeAt = now + minCooldown // if the probe was inconclusive
		if health == outcome.Unhealthy {
			e.cooldown = min(2*e.cooldown, maxCooldown)
			e.nextProbeAt = now + e.cooldown
		}
	case e.isEjected:
	case health == outcome.Healthy:
		p.recordResponse(&e.state, now)
	case health == outcome.Unhealthy && attempt.start >= e.latestSuccessStart: // a later success disproves an outage
		if e.recordFailure(attempt.sequence); e.consecutiveFailures >= p.computeEjectionThreshold() {
			p.eject(e, now)
			return Ejected, e.cooldown
		}
	}
	return Unchanged, 0
}

// RecordLateError counts an error against the endpoint of an attempt that was recorded
// as a success, such as a response whose body then failed. It can't eject the endpoint.
func (p *Pool[E]) RecordLateError(attempt *Attempt[E]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	attempt.endpoint.recordError(clock.Now())
}

func (e *state) recordError(now time.Duration) {
	e.errorRate.add(1, now)
	e.consecutiveErrors++
}

// recordMeasurements updates the latency and the error rate, and returns what the
// attempt shows about the endpoint's health.
func (p *Pool[E]) recordMeasurements(e *state, result outcome.Outcome, latency, now time.Duration) outcome.Health {
	logLatency := toLogLatency(latency)
	isShorterThanBaseline := logLatency < p.logLatency.mean
	switch {
	case result.Class == outcome.Success && result.Health != outcome.Unhealthy:
		// The latency is out of date if an attempt that started a horizon later has succeeded.
		if now-latency+horizon > e.latestSuccessStart {
			p.recordLatency(e, logLatency, now)
		}
		e.errorRate.add(0, now)
		e.consecutiveErrors, e.latestSuccessStart = 0, max(e.latestSuccessStart, now-latency)
		return outcome.Healthy
	case result.Class == outcome.Canceled && (isShorterThanBaseline || p.logLatency.weight == 0):
		return outcome.Unknown
	}
	// Every other result counts as an error, even if it can't eject. Otherwise an endpoint
	// that returns 400 at once, or that always loses to a hedged attempt, would keep its traffic.
	e.recordError(now)
	if result.Class == outcome.Canceled || result.Class == outcome.Timeout && isShorterThanBaseline {
		return outcome.Unknown
	}
	return result.Health
}

func (p *Pool[E]) recordLatency(e *state, logLatency float64, now time.Duration) {
	if e.logLatency.weight > 0 {
		p.latencyVariance.add(logLatency - e.logLatency.mean)
	}
	e.logLatency.add(logLatency, now)
	p.logLatency.add(logLatency, now)
}

func (p *Pool[E]) recordResponse(e *state, now time.Duration) {
	p.failureRunLength.add(float64(e.failuresSinceResponse), now)
	e.failuresSinceResponse = 0
}

// recordFailure extends the run of failures if the attempt follows the previous failure
// in order of completion or of start. The latter detects fast failures while earlier,
// slower attempts are still succeeding.
func (e *state) recordFailure(sequence uint64) {
	if e.failuresSinceResponse == 0 && sequence != e.lastFailedSequence+1 {
		e.consecutiveFailures = 0
	}
	e.consecutiveFailures++
	e.failuresSinceResponse++
	e.lastFailedSequence = sequence
}

// computeEjectionThreshold returns the length of a run of failures that is improbable
// at the failure rate of the endpoints that still respond.
func (p *Pool[E]) computeEjectionThreshold() int {
	failureRate := p.failureRunLength.mean / (1 + p.failureRunLength.mean)
	return max(int(math.Ceil(math.Log(falseEjectionRate)/math.Log(failureRate))), minFailuresToEject)
}

func (p *Pool[E]) eject(e *endpoint[E], now time.Duration) {
	if now >= e.slowStartEnd {
		e.cooldown = 0 // an endpoint that fails again during its slow start keeps doubling
	}
	e.cooldown = min(max(2*e.cooldown, minCooldown), maxCooldown)
	e.isEjected, e.staleSequence, e.nextProbeAt = true, e.attemptCount, now+e.cooldown
	p.deactivate(e)
}

func (p *Pool[E]) restore(e *endpoint[E], now time.Duration) {
	e.ejection = ejection{staleSequence: e.attemptCount, cooldown: e.cooldown}
	e.errorRate, e.slowStartEnd = average{}, now+horizon
	p.activate(e)
}

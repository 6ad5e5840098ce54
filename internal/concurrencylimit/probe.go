package concurrencylimit

import (
	"math"
	"time"
)

const (
	// One probe can show a queue if the latency after it is over queueRatio times its own.
	queueRatio = 1.4
	// Halving the concurrency at most halves the latency, so above longQueueRatio the queue
	// may have any length. Probes are then twice as frequent.
	longQueueRatio    = 1.85
	minDecreaseFactor = 0.45
	// The evidence for a queue is a log-likelihood ratio, summed over probes: a client with a
	// small share of a heavy-tailed service has too few samples in one. Each adds at most
	// maxProbeEvidence, less evidenceDecay so that inconclusive probes come to an end.
	maxProbeEvidence = 2
	maxQueueEvidence = 3 * maxProbeEvidence
	evidenceDecay    = 0.2
	// Latencies within flatRatio of each other count as equal.
	flatRatio = 1.15
	// riseRatio is the ratio to the baseline that starts a probe even if the limit is not in use.
	riseRatio = 2
	// After conclusiveFlatCount probes in a row with no evidence for a queue, the interval
	// between probes doubles with each, up to 2^maxProbeBackoff cycles.
	conclusiveFlatCount = 3
	maxProbeBackoff     = 4
	// Above largeLimit, a limit that has quadrupled starts a probe even if it is not in use.
	largeLimit = 100
	// maxOvershoot bounds the slow start growth that is reverted when latency rises.
	maxOvershoot = 10
)

// A probe is one round at half the concurrency.
type probe struct {
	start        time.Duration
	limit        int
	wasLimited   bool // the limit was in use when the probe started
	phase        probePhase
	pendingCount int // attempts that started in the probe and haven't finished
	latencies    latencyStats
	failures     failureStats
}

type probePhase uint8

const (
	running  probePhase = iota // the limit is halved
	draining                   // its attempts are finishing
	complete                   // it waits for the latency at the full limit
)

func (p *probe) isRunning() bool { return p != nil && p.phase == running }

type latencyState struct {
	baseline, recent latencyStats
	probe            *probe // the latest, until it is compared

	isSlow        bool    // growth has stopped
	hasRisen      bool    // by riseRatio
	probedLimit   float64 // the limit at the latest probe, or 0
	queueEvidence float64
	hasLongQueue  bool // by the latest probe
	flatCount     int  // consecutive probes that left no evidence for a queue
	isUnconfirmed bool // a baseline has been raised, and further probes will check that

	recentLimits [2]float64 // at the last two evaluations, newest first
	hasReverted  bool
}

func (s *latencyState) hasQueue() bool { return s.queueEvidence > 0 }

func (s *latencyState) add(ticket Ticket, latency time.Duration) {
	switch {
	case ticket.probe != nil:
		ticket.probe.latencies.add(latency)
	case s.baseline.count < minSampleSize:
		s.baseline.add(latency)
	default:
		s.recent.add(latency)
	}
}

func (s *latencyState) getRatioToBaseline(latency time.Duration) float64 {
	if s.baseline.count == 0 {
		return 1
	}
	return float64(latency+latencyResolution) / s.baseline.getMean()
}

// scheduleConfirmation makes a few infrequent probes check a baseline that has been raised.
// The evidence for it may have been the load of other clients.
func (s *latencyState) scheduleConfirmation() {
	s.flatCount, s.isUnconfirmed = conclusiveFlatCount+1, true
}

// isProbeDue reports whether the round with this index is a probe.
func (r *Rule) isProbeDue(roundIndex int64) bool {
	s, isLimited := &r.latency, r.limitedRounds > 0
	switch {
	case s.baseline.count == 0, r.failures.episode != nil, s.probe != nil:
		return false
	case s.hasLongQueue, s.probedLimit == 0 && r.limitedRounds >= roundsPerCycle/2: // the first baseline may include a queue
		return roundIndex%(roundsPerCycle/2) == 0
	case s.hasRisen, s.hasQueue(), s.isSlow && isLimited,
		// A client that has grown must join the probes of the others, or they show too little.
		isLimited && r.limit > 2*max(s.probedLimit, 2*initialLimit), r.limit > max(4*s.probedLimit, largeLimit):
		return roundIndex%roundsPerCycle == 0
	default:
		interval := int64(roundsPerCycle) << min(max(s.flatCount+1-conclusiveFlatCount, 0), maxProbeBackoff)
		return roundIndex%interval == 0 && (r.limitedRounds >= roundsPerCycle/2 || s.isUnconfirmed)
	}
}

func (r *Rule) startProbe(now time.Duration) {
	concurrency := min(r.limit, float64(r.inFlight))
	r.latency.probedLimit = r.limit
	r.latency.probe = &probe{start: now, limit: int(concurrency / 2), wasLimited: r.limitedRounds > 0}
}

// evaluateLatency runs at the end of each round.
func (r *Rule) evaluateLatency(now time.Duration) {
	s := &r.latency
	switch p := s.probe; {
	case p.isRunning():
		p.phase = draining
	case p != nil && p.phase == draining:
		if p.pendingCount == 0 || now-p.start >= (roundsPerCycle-2)*r.roundLength {
			for range p.pendingCount { // omitting the slowest attempts would look like an improvement
				p.latencies.add(now - p.start)
			}
			p.phase, s.recent = complete, latencyStats{}
			if p.pendingCount == 0 && r.failures.baseline.exceeds(p.failures, moderateEvidence) {
				r.failures.setBaseline(p.failures)
			}
		}
	case s.recent.count >= minSampleSize:
		if p != nil {
			r.compareWithProbe(p)
		} else if s.baseline.exceeds(s.recent, queueRatio, strongEvidence) {
			s.baseline = s.recent
		}
		r.adjustGrowth()
		s.recent = latencyStats{}
		r.previousPeak, r.peak = r.peak, r.inFlight
	}
}

// compareWithProbe compares p with the latency after it. The latency before it would be
// biased, since a spike that ends by itself is what starts many probes.
func (r *Rule) compareWithProbe(p *probe) {
	s := &r.latency
	s.probe = nil
	isSignificant := s.recent.exceeds(p.latencies, queueRatio, moderateEvidence)
	difference, variance := s.recent.compareLogMeans(p.latencies)
	evidence := float64(maxProbeEvidence)
	if !isSignificant { // the hypotheses are differences of 0 and of twice midpoint
		midpoint := math.Log(flatRatio)
		evidence = min(max(2*midpoint*(difference-midpoint)/variance-evidenceDecay, -maxProbeEvidence), maxProbeEvidence)
	}
	if s.hasQueue() || evidence == maxProbeEvidence {
		s.queueEvidence = min(max(s.queueEvidence+evidence, 0), maxQueueEvidence)
	}
	if s.hasQueue() {
		s.flatCount, r.gain = 0, minGain
		if r.failures.allowsAcceleration() {
			r.gain = min(queueGain, maxQueueGrowth/math.Sqrt(r.limit))
		}
	} else {
		if s.hasRisen {
			s.scheduleConfirmation()
		}
		s.flatCount++
	}
	s.isUnconfirmed = s.isUnconfirmed && s.flatCount < conclusiveFlatCount+maxProbeBackoff
	s.hasLongQueue = s.recent.exceeds(p.latencies, longQueueRatio, moderateEvidence)

	// Once a queue is known, every probe lowers the limit by the ratio that it measured. If
	// only significant ones did, the clients with the fewest samples would fall furthest.
	if isSignificant && p.wasLimited || s.recent.exceeds(p.latencies, queueRatio, strongEvidence) ||
		s.queueEvidence > maxProbeEvidence && difference > 0 {
		r.setLimit(min(r.limit, float64(r.peak)) * max(math.Exp(-difference), minDecreaseFactor))
		s.baseline, s.recent = p.latencies, p.latencies
		return
	}
	s.baseline, s.hasReverted = s.recent, false
}

// adjustGrowth sets the gain from the recent latency.
func (r *Rule) adjustGrowth() {
	s := &r.latency
	s.isSlow = s.recent.exceeds(s.baseline, r.getMaxGrowthRatio(), weakEvidence)
	s.hasRisen = s.recent.exceeds(s.baseline, riseRatio, strongEvidence)
	switch {
	case !r.isSlowStart():
		if !s.hasQueue() && r.failures.allowsAcceleration() && !s.recent.exceeds(s.baseline, flatRatio, moderateEvidence) {
			r.gain = min(r.gain*gainAcceleration, math.Sqrt(r.limit))
		}
	case s.hasReverted && !s.isSlow:
		r.gain, s.hasReverted = minGain, false
	case r.limit > s.recentLimits[1] && s.recent.exceeds(s.baseline, maxSlowStartRatio, overshootEvidence):
		// Latency lags behind doubling, so a new client would take most of a shared service.
		r.setLimit(max(s.recentLimits[1], r.limit/maxOvershoot))
		s.hasReverted, s.probe = true, nil
	}
	s.recentLimits = [2]float64{r.limit, s.recentLimits[0]}
}

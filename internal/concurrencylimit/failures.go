package concurrencylimit

const (
	// When a cohort fails more than the baseline explains, the limit becomes failureMargin
	// times its concurrency. Each further excess failure removes a slot, down to minFailureFactor.
	failureMargin    = 0.82
	minFailureFactor = 1.0 / 8

	// Low load is half the concurrency at which failures began, or a quarter once
	// conclusiveKeptCount decreases have stopped failures.
	conclusiveKeptCount = 2
	// maxKeptCount bounds the trials that it takes to learn a new baseline.
	maxKeptCount = 12
	// A trial has enough attempts for trialFailures failures, at the rate that started it.
	trialFailures = 4
	maxCohortSize = 100

	// The baseline starts as priorSuccesses, and weighs at most maxBaselineWeight attempts.
	priorSuccesses    = 50
	maxBaselineWeight = 500
	maxSampleWeight   = maxBaselineWeight / 8
	// maxBaselineRate ensures that a service which fails every attempt is above the baseline.
	maxBaselineRate = 0.8
)

// A cohort is the attempts that start in one or more rounds. Those that haven't finished
// count as successes, so neither fast errors nor late timeouts inflate its failure rate.
type cohort struct {
	failureStats
	pendingCount int
	peak         int // of the attempts in flight
}

// An episode lasts from a rise in the failure rate until its cause is known. Each of its
// trials is a cohort at a lower limit.
type episode struct {
	restoreLimit   float64 // before the episode
	keptLimit      float64 // before the trials at low load
	concurrency    float64 // at which the failures began
	trigger, trial *cohort
	roundsWaited   int          // for the trial's attempts to finish
	lowLoad        failureStats // the sum of the trials that failed at low load
}

type failureState struct {
	cohort           *cohort
	baseline, recent failureStats
	episode          *episode // nil while the failure rate is normal
	quietRounds      int      // since the last episode
	// keptCount counts the decreases that stopped failures since the limit was last unused.
	keptCount int
}

func newFailureState() failureState {
	return failureState{cohort: new(cohort), baseline: failureStats{count: priorSuccesses}, keptCount: conclusiveKeptCount}
}

// addToCohort counts an attempt that starts, and returns its cohort.
func (s *failureState) addToCohort(inFlight int) *cohort {
	c := s.cohort
	c.count++
	c.pendingCount++
	c.peak = max(c.peak, inFlight)
	return c
}

// isLoadRelated reports whether load is the presumed cause of failures. It is at first,
// when there is no healthy baseline.
func (s *failureState) isLoadRelated() bool { return s.keptCount >= conclusiveKeptCount }

// allowsAcceleration is false soon after the limit has reached the service's capacity.
func (s *failureState) allowsAcceleration() bool {
	return s.episode == nil && (!s.isLoadRelated() || s.quietRounds > 2*roundsPerCycle)
}

func (s *failureState) setBaseline(baseline failureStats) {
	s.baseline = failureStats{baseline.count, min(baseline.failureCount, maxBaselineRate*baseline.count)}
}

func (s *failureState) isNormal(stats failureStats) bool {
	return stats.getRate() <= s.baseline.getRate()+failureTolerance/2
}

// recordResult counts a finished attempt, and lowers the limit if its cohort has failed
// more than the baseline explains.
func (r *Rule) recordResult(ticket Ticket, isFailure bool) {
	s, c := &r.failures, ticket.cohort
	s.recent.add(isFailure)
	if ticket.probe != nil {
		ticket.probe.failures.add(isFailure)
	}
	if !isFailure {
		return
	}
	if c.failureCount++; !c.exceeds(s.baseline, strongEvidence) {
		return
	}
	concurrency := float64(c.peak)
	if s.episode == nil {
		s.episode = &episode{restoreLimit: r.limit, concurrency: concurrency, trigger: c}
		r.gain = minGain
	}
	// Half a slot is subtracted so that rounding takes one from every limit but the smallest.
	lowered := min(r.limit-1+s.baseline.getRate()/c.getRate(), (concurrency-0.5)*failureMargin)
	r.setLimit(min(r.limit, max(lowered, s.episode.concurrency*minFailureFactor)))
}

// evaluateFailures runs at the end of each round.
func (r *Rule) evaluateFailures() {
	s := &r.failures
	c, e := s.cohort, s.episode
	if s.quietRounds++; e != nil {
		s.quietRounds = 0
	}
	switch {
	case e == nil:
		// A cohort with too many failures grows until the excess is significant.
		if c.count >= maxCohortSize || c.count >= minSampleSize && s.isNormal(c.failureStats) {
			s.cohort = new(cohort)
		}
	case e.trial == nil:
		r.startTrial()
	case c == e.trial && c.count < max(trialFailures/max(e.trigger.getRate(), c.getRate()), minSampleSize):
		// The trial needs more attempts.
	case s.isTrialDecided():
		r.endTrial()
	default:
		e.roundsWaited++
		s.cohort = new(cohort)
	}

	if s.recent.count < minSampleSize {
		return
	}
	// The baseline follows slowly, but never upward while the limit holds back attempts.
	if e == nil && (r.limitedRounds == 0 || s.recent.getRate() < s.baseline.getRate()) {
		s.setBaseline(s.baseline.merge(s.recent.scale(maxSampleWeight)).scale(maxBaselineWeight))
	}
	if e == nil && r.inFlight < r.GetLimit()/headroom && s.isNormal(s.recent) {
		s.keptCount = 0
	}
	s.recent = failureStats{}
}

// isTrialDecided reports whether to stop waiting for the trial's slowest attempts. They
// may be timeouts, so only a trial that has already failed can do without them.
func (s *failureState) isTrialDecided() bool {
	trial := s.episode.trial
	return trial.pendingCount == 0 || s.episode.roundsWaited == roundsPerCycle ||
		!s.hasPassed() && float64(trial.pendingCount) < (trial.count-trial.failureCount)/2
}

// hasPassed reports whether the trial's failure rate is normal. Trials at low load are
// pooled, or one of them would pass by chance.
func (s *failureState) hasPassed() bool { return s.isNormal(s.episode.trial.merge(s.episode.lowLoad)) }

func (r *Rule) startTrial() {
	s := &r.failures
	s.cohort = new(cohort)
	s.episode.trial, s.episode.roundsWaited = s.cohort, 0
}

// endTrial keeps the decrease if the failures have stopped, and otherwise moves to low load.
// Failures at low load raise the baseline, and once it explains them the limit is restored.
func (r *Rule) endTrial() {
	s := &r.failures
	e, trial := s.episode, s.episode.trial
	lowLoadLimit := e.concurrency / 2
	if s.isLoadRelated() {
		lowLoadLimit /= 2
	}
	switch concurrency := float64(trial.peak); {
	case s.hasPassed():
		r.setLimit(max(r.limit, e.keptLimit))
		if s.keptCount = min(s.keptCount+1, maxKeptCount); !s.isLoadRelated() {
			r.gain = slowStartGain // the failures may have ended by themselves
		}
		s.setBaseline(s.baseline.merge(trial.scale(maxSampleWeight)))
		s.episode, s.cohort = nil, new(cohort)
		return
	case trial.getRate() == 1:
		// This may be a backlog, which lower concurrency clears only with time. If it is
		// an outage, it says nothing about the capacity afterwards.
		r.setLimit(min(r.limit, concurrency/4))
		e.lowLoad, e.keptLimit = failureStats{}, 0
		if trial.peak <= r.bounds.Min {
			r.gain = slowStartGain
		}
	case concurrency > max(lowLoadLimit, float64(r.bounds.Min)):
		e.keptLimit = max(e.keptLimit, r.limit)
		r.setLimit(min(r.limit, lowLoadLimit))
	default:
		// Other clients may be the cause, and one that tolerated their load would add to it. So
		// the baseline weighs as much as one trial for each decrease that has stopped failures.
		s.setBaseline(s.baseline.scale(float64(s.keptCount) * trial.count).merge(trial.failureStats))
		e.lowLoad = e.lowLoad.merge(trial.failureStats)
		if !e.lowLoad.exceeds(s.baseline, 0) && !e.trigger.exceeds(s.baseline, strongEvidence) {
			r.setLimit(max(r.limit, e.restoreLimit))
			if s.keptCount <= conclusiveKeptCount { // otherwise restoreLimit is near the capacity
				r.gain = slowStartGain
			}
			r.latency.scheduleConfirmation()
			s.episode, s.cohort = nil, new(cohort)
			return
		}
	}
	r.startTrial()
}

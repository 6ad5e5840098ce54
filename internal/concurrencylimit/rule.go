// Package concurrencylimit finds how many concurrent attempts a service can take, and
// queues the rest. A [Rule] computes one limit, and a [Semaphore] enforces it.
//
// The rule has three parts:
//
//   - Growth. Responses raise the limit, up to twice the concurrency in use, while their
//     latency is near the baseline. It doubles in each round trip until the first decrease.
//   - Latency (probe.go). When the limit is in use or latency has risen, a probe halves the
//     concurrency for one round. If that lowers the latency, the limit falls. If not, the
//     current latency becomes the baseline.
//   - Failures (failures.go). A rise in the failure rate lowers the limit at once. If
//     attempts still fail at low concurrency, the baseline moves toward that rate, and the
//     limit is restored.
package concurrencylimit

import (
	"cmp"
	"math"
	"math/bits"
	"time"

	"github.com/retry/retry/internal/outcome"
)

const (
	initialLimit = 10
	// headroom is the largest ratio of the limit to the concurrency in use that growth reaches.
	headroom = 2

	// In one round trip the limit grows by gain·√limit. That is less than proportional, so
	// the shares of clients converge. While there is no sign of a queue, the gain is
	// multiplied by gainAcceleration in each round.
	minGain          = 0.1
	gainAcceleration = 1.5
	slowStartGain    = 1e6
	// With a queue, the shares must converge despite the sampling error of probes. So the gain
	// is higher, and no limit grows by more than maxQueueGrowth in one round trip.
	queueGain      = 0.16
	maxQueueGrowth = 0.67

	// Growth stops at these ratios of the latency to the baseline.
	maxGrowthRatio    = 1.65
	maxSlowStartRatio = 1.25

	// A round lasts 2 to 4 mean latencies, and at least minRoundLength, which must exceed
	// the skew between the clocks of different hosts.
	minRoundLength = time.Duration(1 << 24) // 17ms
	roundsPerCycle = 8
)

// Bounds are the lowest and the highest limit. 0 is unset.
type Bounds struct{ Min, Max int }

func (b Bounds) isFixed() bool { return b.Min == b.Max && b.Max != 0 }

// A Rule computes one concurrency limit. It has no clock and no lock: call SetBounds first,
// and Advance before each other method.
type Rule struct {
	bounds   Bounds
	limit    float64
	gain     float64
	inFlight int

	roundLength, roundEnd     time.Duration
	limitedRounds             int     // consecutive rounds that ended with no capacity
	cycleDuration, cycleCount float64 // of the attempts that decide the next roundLength
	hasFinishedInCycle        bool
	peak, previousPeak        int // of inFlight, in the last two samples

	latency  latencyState
	failures failureState
}

// A Ticket identifies an attempt from Start to Finish.
type Ticket struct {
	cohort *cohort
	probe  *probe // nil unless the attempt started during one
}

// SetBounds sets the bounds, and moves the limit inside them. Equal bounds suspend the
// rule instead, and it resumes from the limit that it had learned.
func (r *Rule) SetBounds(bounds Bounds) {
	bounds = Bounds{max(bounds.Min, 1), cmp.Or(bounds.Max, max(bounds.Min, math.MaxInt32))}
	if bounds == r.bounds {
		return
	}
	if r.limit == 0 {
		r.limit, r.gain, r.roundLength = initialLimit, slowStartGain, minRoundLength
		r.latency.recentLimits = [2]float64{initialLimit, initialLimit}
		r.failures = newFailureState()
	}
	if r.bounds = bounds; !bounds.isFixed() {
		r.setLimit(r.limit)
	}
}

func (r *Rule) setLimit(limit float64) {
	r.limit = min(max(limit, float64(r.bounds.Min)), float64(r.bounds.Max))
}

// GetLimit returns the number of attempts that may be in flight.
func (r *Rule) GetLimit() int {
	if r.bounds.isFixed() {
		return r.bounds.Max
	}
	if p := r.latency.probe; p.isRunning() {
		return max(min(p.limit, int(r.limit)), r.bounds.Min)
	}
	return int(r.limit)
}

// HasCapacity reports whether another attempt may start.
func (r *Rule) HasCapacity() bool { return r.inFlight < r.GetLimit() }

// Start counts an attempt, which must be passed to Finish exactly once.
func (r *Rule) Start() Ticket {
	r.inFlight++
	r.peak = max(r.peak, r.inFlight)
	ticket := Ticket{cohort: r.failures.addToCohort(r.inFlight)}
	if p := r.latency.probe; p.isRunning() {
		p.pendingCount++
		ticket.probe = p
	}
	return ticket
}

// Finish records how an attempt ended. A timeout that is shorter than the baseline
// latency counts for nothing, as does a cancellation.
func (r *Rule) Finish(ticket Ticket, class outcome.Class, latency time.Duration) {
	r.inFlight--
	ticket.cohort.pendingCount--
	if ticket.probe != nil {
		ticket.probe.pendingCount--
	}
	isTimeout := class == outcome.Timeout && r.latency.getRatioToBaseline(latency) >= 1
	isFailure := isTimeout || class == outcome.Failure || class == outcome.Throttled
	if !isFailure && !class.IsResponse() || r.bounds.isFixed() {
		ticket.cohort.count--
		return
	}
	r.hasFinishedInCycle = true
	// Other failures are often much faster than responses, and so are not latencies.
	if class.IsResponse() || isTimeout {
		r.latency.add(ticket, latency)
	}
	if class.IsResponse() || r.latency.getRatioToBaseline(latency) >= 1 {
		r.cycleDuration += float64(latency + latencyResolution)
		r.cycleCount++
	}
	r.recordResult(ticket, isFailure)
	if class.IsResponse() && r.canGrow(latency) {
		increment := min(1, r.gain/math.Sqrt(r.limit))
		r.setLimit(max(r.limit, min(r.limit+increment, headroom*float64(max(r.peak, r.previousPeak)))))
	}
}

// canGrow reports whether a response with this latency raises the limit. With a queue
// the baseline is one probe's small sample, whose error would make the shares differ.
func (r *Rule) canGrow(latency time.Duration) bool {
	return !r.latency.isSlow && r.failures.episode == nil && !r.latency.probe.isRunning() &&
		(r.latency.hasQueue() || r.latency.getRatioToBaseline(latency) <= r.getMaxGrowthRatio())
}

func (r *Rule) isSlowStart() bool { return r.gain == slowStartGain }

func (r *Rule) getMaxGrowthRatio() float64 {
	if r.isSlowStart() {
		return maxSlowStartRatio
	}
	return maxGrowthRatio
}

// Advance ends the current round if its time has passed. now is the wall-clock time since
// the Unix epoch. Rounds and cycles begin at multiples of their length, which is a power
// of two, so the clients of a service probe together without any communication.
func (r *Rule) Advance(now time.Duration) {
	roundStart := r.roundEnd - r.roundLength
	// Concurrent callers pass times that are slightly out of order. A larger step back is the clock's.
	if roundStart-time.Second < now && now < r.roundEnd || r.bounds.isFixed() {
		return
	}
	cycleLength := roundsPerCycle * r.roundLength
	if r.limitedRounds++; r.HasCapacity() {
		r.limitedRounds = 0
	}
	r.evaluateLatency(now)
	r.evaluateFailures()
	if now/cycleLength != roundStart/cycleLength {
		if !r.hasFinishedInCycle {
			r.setLimit(max(r.limit, initialLimit)) // a few attempts that hang must not block all others
		}
		r.hasFinishedInCycle = false
	}
	if now/(cycleLength/2) != roundStart/(cycleLength/2) {
		r.updateRoundLength()
	}
	roundIndex := int64(now / r.roundLength)
	r.roundEnd = time.Duration(roundIndex+1) * r.roundLength
	if r.isProbeDue(roundIndex) {
		r.startProbe(now)
	}
}

func (r *Rule) updateRoundLength() {
	length := max(time.Duration(1)<<bits.Len64(uint64(2*r.cycleDuration/max(r.cycleCount, 1))), minRoundLength)
	if r.cycleCount < minSampleSize && length <= r.roundLength {
		return
	}
	if length != r.roundLength && r.isSlowStart() {
		r.limitedRounds = 0 // they were rounds of another length
	}
	r.roundLength, r.cycleDuration, r.cycleCount = length, 0, 0
}

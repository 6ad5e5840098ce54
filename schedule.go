package retry

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"
)

// A Schedule says how long to wait before each retry, and when to stop. It
// maps a retry number to a range of delays, and draws once from that range.
//
// Start from a source such as [Exponential] and refine it with combinators
// such as [Schedule.Cap]. Each returns a new value, so one Schedule can serve
// any number of goroutines. An invalid argument panics where it is written;
// for values from outside the program, use [ParseSchedule] or [Backoff].
//
// The zero Schedule stands for Exponential(2).Cap(10s).Jitter(0.2).Limit(4). That
// cap and that limit are only defaults: a Cap or a Limit of your own replaces
// them, even a larger one.
type Schedule struct {
	source source
	// The cap and the limit may be defaults, which an explicit value replaces.
	isDefaultCap, isDefaultLimit bool

	first   time.Duration // the delay that the source starts from
	factor  float64
	ceiling time.Duration
	floor   time.Duration
	jitter  float64 // a fraction, or fullJitter
	retries uint    // of the whole schedule, or unlimited
	parts   *parts
}

// parts holds what only some schedules need, so that the usual schedules are
// small flat values that cost no allocation.
type parts struct {
	delays []time.Duration // Steps, and the two ends of Random
	delay  func(n int) time.Duration
	a, b   Schedule // Then, Max and Min
	seed   uint64
	seeded bool
}

type source uint8

const (
	unset source = iota
	exponential
	doubleExponential
	fibonacci
	linear
	constant
	random
	steps
	function
	then
	maximum
	minimum
)

const (
	forever    = time.Duration(math.MaxInt64)
	unlimited  = math.MaxUint
	fullJitter = -1

	defaultFirst    = 100 * time.Millisecond
	defaultMaxDelay = 10 * time.Second
)

// defaultSchedule is what the zero Schedule stands for.
var defaultSchedule = Schedule{
	source: exponential, first: defaultFirst, factor: 2, jitter: 0.2,
	ceiling: defaultMaxDelay, isDefaultCap: true,
	retries: 4, isDefaultLimit: true,
}

// Exponential starts at 100ms and multiplies the delay by factor, which must
// be at least 1, for each retry. [Schedule.From] changes the start.
func Exponential(factor float64) Schedule {
	checkFactor("Exponential", factor)
	return Schedule{source: exponential, first: defaultFirst, factor: factor, ceiling: forever, retries: unlimited}
}

// DoubleExponential is 100ms times 1, p, p^p, (p^p)^p and so on, where p is
// power, at least 1. A power of 2 gives 1, 2, 4, 16, 256.
func DoubleExponential(power float64) Schedule {
	checkFactor("DoubleExponential", power)
	s := newSchedule(doubleExponential, defaultFirst, nil)
	s.factor = power
	return s
}

// Fibonacci is 100ms times 1, 1, 2, 3, 5 and so on.
func Fibonacci() Schedule { return newSchedule(fibonacci, defaultFirst, nil) }

// Linear waits step, then twice step, then three times step, and so on.
func Linear(step time.Duration) Schedule {
	checkDelay("Linear", step)
	return newSchedule(linear, step, nil)
}

// Constant waits d before every retry.
func Constant(d time.Duration) Schedule {
	checkDelay("Constant", d)
	return newSchedule(constant, d, nil)
}

// Random draws every delay from lo to hi. Cap and Floor clamp that range, and
// jitter leaves it alone.
func Random(lo, hi time.Duration) Schedule {
	if lo < 0 || lo > hi {
		panicInvalidArgument("the range must have 0 <= lo <= hi", "Random", lo, hi)
	}
	return newSchedule(random, 0, &parts{delays: []time.Duration{lo, hi}})
}

// Steps waits exactly these delays, and then ends.
func Steps(delays ...time.Duration) Schedule {
	for _, d := range delays {
		checkDelay("Steps", d)
	}
	s := newSchedule(steps, 0, &parts{delays: slices.Clone(delays)})
	s.retries = s.getNaturalLength()
	return s
}

// Func waits delay(n) before retry n, counted from 1. A negative result counts as 0.
//
// The function must be safe for concurrent use, and may be asked for delays that
// are never waited for. It must not call the [Breaker] or [Pacer] that it serves,
// whose lock is held.
func Func(delay func(n int) time.Duration) Schedule {
	if delay == nil {
		panicInvalidArgument("a function is needed", "Func", "nil")
	}
	return newSchedule(function, 0, &parts{delay: delay})
}

func newSchedule(src source, first time.Duration, p *parts) Schedule {
	return Schedule{source: src, first: first, parts: p, ceiling: forever, retries: unlimited}
}

// Delay returns the wait before retry n, counted from 1, or false if the
// schedule has ended by then. For n < 1 it returns 0 and true: the first
// attempt doesn't wait. Delays saturate, and never overflow.
func (s Schedule) Delay(n int) (d time.Duration, ok bool) {
	s.applyDefault()
	return s.sampleDelay(n)
}

// Bounds returns the range, both ends included, from which Delay(n) is drawn
// uniformly.
func (s Schedule) Bounds(n int) (lo, hi time.Duration, ok bool) {
	s.applyDefault()
	if n < 1 || !s.hasRetry(n) {
		return 0, 0, n < 1
	}
	r := s.getRange(n)
	return r.lo, r.hi, true
}

// Len returns the number of delays, or 0 and false if they never end.
func (s Schedule) Len() (retries int, finite bool) {
	s.applyDefault()
	if s.retries == unlimited {
		return 0, false
	}
	return int(s.retries), true
}

// IsZero reports whether s is the zero Schedule, which stands for a default.
func (s Schedule) IsZero() bool { return s.source == unset }

// applyDefault puts the default in the place of the zero Schedule.
func (s *Schedule) applyDefault() {
	if s.source == unset {
		*s = defaultSchedule
	}
}

// updateDefaultCap raises a default cap to the fourth delay.
func (s *Schedule) updateDefaultCap() {
	if s.isDefaultCap {
		fourth := roundSaturating(float64(max(s.first, s.floor)) * s.factor * s.factor * s.factor)
		s.ceiling = max(defaultMaxDelay, fourth)
	}
}

func (s *Schedule) getSeed() (seed uint64, seeded bool) {
	if s.parts == nil {
		return 0, false
	}
	return s.parts.seed, s.parts.seeded
}

// isJoined reports whether s is made of two schedules, by Then, Max or Min.
func (s *Schedule) isJoined() bool { return s.source >= then }

// isFormula reports whether s is a formula whose delays are all above zero, or all
// zero. A restart after [Progress] then needs no clock.
func (s *Schedule) isFormula() bool { return s.source < steps }

// acceptsFrom reports whether s is an Exponential, a DoubleExponential or a Fibonacci.
func (s *Schedule) acceptsFrom() bool { return s.source <= fibonacci }

// hasRetry reports whether there is a retry n, for n >= 1.
func (s *Schedule) hasRetry(n int) bool { return uint(n) <= s.retries }

// getNaturalLength is the number of delays that s has without a Limit of its own.
func (s *Schedule) getNaturalLength() uint {
	switch s.source {
	case steps:
		return uint(len(s.parts.delays))
	case then:
		if s.parts.b.retries == unlimited {
			return unlimited
		}
		return min(s.parts.a.retries+s.parts.b.retries, math.MaxInt)
	case maximum:
		return min(s.parts.a.retries, s.parts.b.retries)
	case minimum:
		return max(s.parts.a.retries, s.parts.b.retries)
	default:
		return unlimited
	}
}

// A delay is found in four steps. The source gives a base delay, clampDelay keeps it
// between the floor and the cap, getJitterRange turns it into a range, and sampleRange
// picks from that range.

// A delayRange is the range that one delay is drawn from.
type delayRange struct {
	lo, hi time.Duration
	key    uint64 // decides the draw, if seeded
	seeded bool
}

// sampleDelay is Delay for a schedule that is not zero.
func (s *Schedule) sampleDelay(n int) (time.Duration, bool) {
	if n < 1 || !s.hasRetry(n) {
		return 0, n < 1
	}
	if s.source == constant && s.jitter == 0 {
		return s.clampDelay(s.first), true
	}
	r := s.getRange(n)
	if !r.seeded {
		r.key = rand.Uint64()
	}
	return sampleRange(r.lo, r.hi, r.key), true
}

// getFirstPositiveDelay returns the first delay above zero, or 0 if there is none.
func (s *Schedule) getFirstPositiveDelay() time.Duration {
	const maxZeroDelays = 1000 // a Func could return zeros for ever
	for n := 1; n <= maxZeroDelays && !s.isFormula() && s.hasRetry(n); n++ {
		if d, _ := s.sampleDelay(n); d > 0 {
			return d
		}
	}
	d, _ := s.sampleDelay(1)
	return d
}

// sumDelaysAfter returns the longest that the delays after the nth can take in all.
func (s *Schedule) sumDelaysAfter(n int) (total time.Duration) {
	const maxSummedDelays = 100 // later delays are taken to be like the last of these
	if s.retries == unlimited {
		return forever
	}
	var longest time.Duration
	remaining := s.retries - uint(n)
	summed := min(remaining, maxSummedDelays)
	for i := range int(summed) {
		longest = s.getRange(n + 1 + i).hi
		total = addSaturating(total, longest)
	}
	return addSaturating(total, multiplySaturating(longest, uint64(remaining-summed)))
}

// getRange returns the range of retry n, which s must have.
func (s *Schedule) getRange(n int) delayRange {
	var r delayRange
	switch {
	case s.isJoined():
		return s.getJoinedRange(n)
	case s.source == random:
		r.lo, r.hi = s.clampDelay(s.parts.delays[0]), s.clampDelay(s.parts.delays[1])
	default:
		r.lo, r.hi = s.getJitterRange(s.clampDelay(s.getBaseDelay(n)))
	}
	if seed, seeded := s.getSeed(); seeded {
		r.key, r.seeded = getRandomKey(seed, n), true
	}
	return r
}

func (s *Schedule) getJoinedRange(n int) delayRange {
	a, b := &s.parts.a, &s.parts.b
	switch {
	case s.source == then && !a.hasRetry(n):
		return b.getRange(n - int(a.retries))
	case s.source == then || !b.hasRetry(n):
		return a.getRange(n)
	case !a.hasRetry(n):
		return b.getRange(n)
	}
	x, y := a.getRange(n), b.getRange(n)
	r := delayRange{lo: min(x.lo, y.lo), hi: min(x.hi, y.hi), key: x.key, seeded: x.seeded || y.seeded}
	if s.source == maximum {
		r.lo, r.hi = max(x.lo, y.lo), max(x.hi, y.hi)
	}
	// Which seed is taken must not depend on the order of the two.
	if y.seeded && (!x.seeded || y.key > x.key) {
		r.key = y.key
	}
	return r
}

// getBaseDelay returns the source's delay n, or some delay past the cap.
func (s *Schedule) getBaseDelay(n int) time.Duration {
	switch s.source {
	case exponential:
		product := s.computeGrowth(min(n, maxIteratedSteps))
		if n > maxIteratedSteps && product <= float64(s.ceiling) {
			product *= math.Pow(s.factor, float64(n-maxIteratedSteps))
		}
		return roundSaturating(product)
	case doubleExponential:
		if n == 1 {
			return s.first
		}
		return roundSaturating(float64(s.first) * math.Pow(s.factor, math.Pow(s.factor, float64(n-2))))
	case fibonacci:
		return roundSaturating(s.computeGrowth(n))
	case linear:
		return multiplySaturating(s.first, uint64(n))
	case constant:
		return s.first
	case steps:
		return s.parts.delays[n-1]
	default:
		return s.parts.delay(n)
	}
}

// maxIteratedSteps is how many delays of an Exponential are found by multiplying one step
// at a time, which is several times quicker than math.Pow.
const maxIteratedSteps = 64

// A growth steps through the plain delays of an Exponential or a Fibonacci, in
// nanoseconds. Delay and Delays both use one, so they round alike.
type growth struct{ value, previous float64 }

func (s *Schedule) advanceGrowth(g growth) growth {
	if s.source == fibonacci {
		return growth{g.value + g.previous, g.value}
	}
	return growth{value: g.value * s.factor}
}

// computeGrowth returns the nth value of the growth, or the first that is past the cap.
func (s *Schedule) computeGrowth(n int) float64 {
	g := growth{value: float64(s.first)}
	for ; n > 1 && g.value <= float64(s.ceiling); n-- {
		g = s.advanceGrowth(g)
	}
	return g.value
}

// clampDelay keeps d between the floor and the cap.
func (s *Schedule) clampDelay(d time.Duration) time.Duration { return min(max(d, s.floor), s.ceiling) }

// getJitterRange turns a clamped delay into its range.
func (s *Schedule) getJitterRange(d time.Duration) (lo, hi time.Duration) {
	lo = min(s.floor, d)
	if s.jitter >= 0 {
		halfWidth := roundSaturating(float64(d) * s.jitter)
		return max(d-halfWidth, lo), d + min(halfWidth, s.ceiling-d)
	}
	// Full jitter reaches at least a quarter above the floor.
	return lo, d + min(max(lo>>2-(d-lo), 0), s.ceiling-d)
}

// getRandomKey and sampleRange are the two halves of the generator wyrand. It can jump
// to its nth output, so a seeded schedule needs no state.
func getRandomKey(seed uint64, n int) uint64 {
	return seed*0x9e3779b97f4a7c15 + uint64(n)*0xa0761d6478bd642f
}

func sampleRange(lo, hi time.Duration, key uint64) time.Duration {
	upper, lower := bits.Mul64(key, key^0xe7037ed1a0b428db)
	offset, _ := bits.Mul64(upper^lower, uint64(hi-lo)+1)
	return lo + time.Duration(offset)
}

// roundSaturating rounds nanoseconds, which must not be negative, to a Duration.
func roundSaturating(ns float64) time.Duration {
	if ns < math.MaxInt64 {
		return time.Duration(ns + 0.5)
	}
	return forever
}

// addSaturating sums two durations that are not negative, and saturates.
func addSaturating(a, b time.Duration) time.Duration { return a + min(b, forever-a) }

// multiplySaturating returns n times a duration that is not negative, and saturates.
func multiplySaturating(d time.Duration, n uint64) time.Duration {
	overflow, product := bits.Mul64(uint64(d), n)
	if overflow != 0 || product > math.MaxInt64 {
		return forever
	}
	return time.Duration(product)
}

// Backoff is the usual exponential schedule as plain fields, for a program that
// has them among its settings. A field left at zero takes its default.
type Backoff struct {
	// Initial is the first delay. The default is 100ms.
	Initial time.Duration
	// Max is the cap. The default is 10s, or the fourth delay if that is longer.
	Max time.Duration
	// Factor is how much each delay grows. The default is 2.
	Factor float64
	// Jitter is a fraction from 0 to 1. The default is 0.2. For none, call
	// Jitter(0) on the schedule.
	Jitter float64
	// Retries is the limit, and -1 is no limit. The default is 4, or no limit in a
	// [Policy] that has a MaxElapsed.
	Retries *int
}

// Schedule returns the schedule, or an error that names the field at fault.
func (b Backoff) Schedule() (Schedule, error) {
	s := defaultSchedule
	var field string
	argErr := recoverArgumentError(func() {
		field = "Factor"
		s.factor = cmp.Or(b.Factor, s.factor)
		checkFactor("Exponential", s.factor)
		field = "Initial"
		s = s.From(cmp.Or(b.Initial, s.first))
		field = "Max"
		if b.Max != 0 {
			s = s.Cap(b.Max)
		}
		field = "Jitter"
		s = s.Jitter(cmp.Or(b.Jitter, s.jitter))
		field = "Retries"
		switch {
		case b.Retries == nil:
		case *b.Retries == -1:
			s.retries, s.isDefaultLimit = unlimited, false
		default:
			s = s.Limit(*b.Retries)
		}
	})
	if argErr != nil {
		return Schedule{}, fmt.Errorf("retry: Backoff.%s: %s: %s", field, argErr.call, argErr.rule)
	}
	return s, nil
}

// Backoff returns the fields of s. It returns false unless s is an [Exponential]
// with nothing added but From, Cap, Jitter and Limit.
//
// A cap or a limit that s has only by default is left zero. Jitter is 0 if s has
// none, which [Backoff.Schedule] would take for the default.
func (s Schedule) Backoff() (b Backoff, ok bool) {
	s.applyDefault()
	if s.source != exponential || s.floor != 0 || s.jitter == fullJitter || s.parts != nil {
		return Backoff{}, false
	}
	b = Backoff{Initial: s.first, Factor: s.factor, Jitter: s.jitter}
	if !s.isDefaultCap {
		b.Max = s.ceiling
	}
	switch {
	case s.retries == unlimited:
		b.Retries = new(-1)
	case !s.isDefaultLimit:
		b.Retries = new(int(s.retries))
	}
	return b, true
}

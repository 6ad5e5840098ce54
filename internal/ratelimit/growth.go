package ratelimit

import "math"

// A growth is how the rate rises after a decrease. It takes about one cycle to get
// back to the rate that was rejected, and then soon exceeds it, in case
// the limit has risen. Time passes only by successes, so idling raises nothing.
type growth struct {
	cycle float64 // in seconds
	speed float64 // the share by which the rate now rises in a cycle
}

const (
	minCycle     = 1
	maxCycle     = 60
	acceleration = 12 // of the speed, in each cycle

	// One success adds at most this many attempts a second, and this share of the
	// rate. The first lets the rate double in about half a second.
	maxStep      = 1.5
	maxStepShare = 0.3
)

// fastGrowth is the fastest growth, for when nothing is known of the limit.
var fastGrowth = growth{cycle: minCycle, speed: math.Inf(1)}

// newGrowth returns the growth after a decrease from one rate to another, by a rejection
// that lost this much time.
//
// The next rejection will cost as much, so a costly one makes the cycle longer. A
// deep decrease wastes much of the limit while it lasts, so it makes the cycle shorter.
func newGrowth(from, to, lost float64) growth {
	// A rejection also wastes a reservation. Counting less than the whole of a slow one lets
	// a process with a small share of a limit reach the same share as the others.
	cost := lost + max(math.Pow(to, -0.7), 0.25)
	depth := max(1-to/from, 0.01)
	return growth{cycle: min(max(2.5*cost/depth, minCycle), maxCycle), speed: -0.4 * math.Log(1-depth)}
}

func (g *growth) isFast() bool { return math.IsInf(g.speed, 1) }

// raiseRate returns the rate after one success.
func (g *growth) raiseRate(rate float64) float64 {
	cycles := 1 / (rate * g.cycle)
	step := min(rate*g.speed*cycles, maxStep, maxStepShare*rate)
	g.speed *= math.Pow(acceleration, min(cycles, 1))
	return rate + step
}

// getRecoveryTime returns how long steady successes take to raise the rate several times over.
func (g *growth) getRecoveryTime() float64 { return 2.5 * g.cycle }

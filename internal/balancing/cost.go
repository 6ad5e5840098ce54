package balancing

import (
	"math"
	"time"
)

// Costs are natural logarithms, so a difference of 0.7 means twice the cost.
const (
	// meanTolerance is the mean cost difference that the next endpoint in the rotation
	// may have and still be selected. The actual tolerance is exponentially
	// distributed, so a small difference moves only a part of the traffic.
	meanTolerance = 0.2
	// significance is the number of standard errors that count as noise. Without it,
	// equal endpoints with noisy latency or random errors get unequal shares.
	significance = 3

	latencyExponent = 2
	// errorCost is the cost of an error rate that is higher by 1.
	errorCost = 20
	// priorSuccesses are added to an endpoint's results, so that old errors lose effect.
	priorSuccesses = 5
	// latencyFloor is added to every latency, so that microseconds make no difference.
	latencyFloor = time.Millisecond
	// initialShare is the fraction of its share that an endpoint gets when its slow start begins.
	initialShare = 0.1
	// shareAfterError is that fraction for an endpoint whose latest result is an old error.
	shareAfterError = 0.3
)

// toShareCost returns the cost at which an endpoint gets the given fraction of its share.
func toShareCost(fraction float64) float64 { return -meanTolerance * math.Log(fraction) }

func toLogLatency(d time.Duration) float64 { return math.Log(float64(max(d, 0) + latencyFloor)) }

func fromLogLatency(x float64) time.Duration {
	return max(time.Duration(math.Round(math.Exp(x)))-latencyFloor, 0)
}

// An estimate is what is known about an endpoint at one time.
type estimate struct {
	loadCost, shareCost float64
	// logLatency is the mean of the successes. logAge is the latency that the ages of
	// the attempts in flight imply, which shows a stall before any attempt ends.
	logLatency, logAge       float64
	latencyWeight, freshness float64
	errorCount, resultCount  float64
	consecutiveErrors        int
}

// computeEstimate returns the estimate of e. An endpoint without a success has defaultLogLatency.
func (e *state) computeEstimate(now time.Duration, defaultLogLatency float64) estimate {
	count, totalAge := e.load.measure(now)
	weight := e.errorRate.getWeight(now)
	est := estimate{
		logLatency: defaultLogLatency, latencyWeight: max(e.logLatency.weight, 1), freshness: e.logLatency.getFreshness(now),
		errorCount: e.errorRate.mean * weight, resultCount: weight + priorSuccesses, consecutiveErrors: e.consecutiveErrors,
	}
	sinceSuccess := time.Duration(math.MaxInt64)
	if e.logLatency.weight > 0 {
		est.logLatency, sinceSuccess = e.logLatency.mean, now-e.logLatency.updatedAt
	}
	if count > 0 {
		// Errors are usually fast, so the count understates the traffic of an endpoint that has them.
		scale := 1 - est.errorCount/est.resultCount
		est.loadCost = math.Log(1 + float64(count)/(scale*scale))
		// The mean age is a lower bound of the latency. It is doubled only as successes
		// stop: otherwise an endpoint that gets few new attempts would get ever fewer.
		// Attempts that a later one has overtaken are the latency's tail, and not a stall.
		if meanAge := totalAge / time.Duration(count); now-meanAge >= e.latestSuccessStart {
			est.logAge = toLogLatency(meanAge + min(meanAge, sinceSuccess))
		}
	}
	if now < e.slowStartEnd {
		remaining := getHorizonFraction(e.slowStartEnd - now)
		est.shareCost = toShareCost(1 - (1-initialShare)*remaining)
	}
	if e.consecutiveErrors > 0 {
		// With rare calls the error rate fades between them, and only the latest result is known.
		est.shareCost += toShareCost(shareAfterError) * (1 - e.errorRate.getFreshness(now))
	}
	return est
}

// compareCost returns the cost of a minus the cost of b. variance is that of one
// endpoint's log latencies.
func compareCost(a, b *estimate, variance float64) float64 {
	share, load := a.shareCost-b.shareCost, a.loadCost-b.loadCost
	if share*load < 0 {
		load = 0 // an endpoint that is idle because its share is reduced must not attract traffic
	}
	speed := load + latencyExponent*compareLatency(a, b, variance)
	// With few calls no error rate is significant, so each error in a row also cancels
	// a part of a lead in speed.
	if extraErrors := float64(a.consecutiveErrors - b.consecutiveErrors); speed*extraErrors < 0 {
		speed = shrinkTowardZero(speed, math.Abs(extraErrors))
	}
	// Load offsets the error cost, so a few errors on one endpoint can't saturate another.
	return errorCost*compareErrorRate(a, b) + share + speed
}

// compareErrorRate returns the significant part of the difference, by a two-proportion z-test.
func compareErrorRate(a, b *estimate) float64 {
	pooled := (a.errorCount + b.errorCount) / (a.resultCount + b.resultCount)
	variance := pooled * (1 - pooled) * (1/a.resultCount + 1/b.resultCount)
	return subtractNoise(a.errorCount/a.resultCount-b.errorCount/b.resultCount, variance)
}

// compareLatency returns the significant part of the difference in log latency.
func compareLatency(a, b *estimate, variance float64) float64 {
	completed := subtractNoise(a.logLatency-b.logLatency, variance*(1/a.latencyWeight+1/b.latencyWeight))
	completed *= min(a.freshness, b.freshness)

	// An age is as noisy as a single sample.
	switch stalled := subtractNoise(max(a.logAge, a.logLatency)-max(b.logAge, b.logLatency), variance); {
	case stalled > 0 && a.logAge > a.logLatency:
		return max(stalled, completed)
	case stalled < 0 && b.logAge > b.logLatency:
		return min(stalled, completed)
	default:
		return completed
	}
}

// subtractNoise moves difference toward 0 by the amount that noise with the given variance explains.
func subtractNoise(difference, variance float64) float64 {
	return shrinkTowardZero(difference, significance*math.Sqrt(variance))
}

func shrinkTowardZero(x, amount float64) float64 { return math.Copysign(max(math.Abs(x)-amount, 0), x) }

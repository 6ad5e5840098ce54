package balancing

import "time"

// horizon is the time after which a measurement has no effect. It bounds how long an
// endpoint is avoided for results that may no longer be true.
const horizon = 10 * time.Second

// maxWeight is the largest effective number of samples in a moving average.
const maxWeight = 100

// An average is a moving average whose samples lose weight with time, and with the
// number of later samples.
type average struct {
	mean      float64
	weight    float64 // the effective number of samples, at updatedAt
	updatedAt time.Duration
}

// getFreshness falls linearly from 1 at the latest sample to 0 a horizon later.
func (a *average) getFreshness(now time.Duration) float64 {
	if a.weight == 0 {
		return 0
	}
	return 1 - getHorizonFraction(now-a.updatedAt)
}

// getWeight returns the effective number of samples at now.
func (a *average) getWeight(now time.Duration) float64 {
	freshness := a.getFreshness(now)
	return a.weight * freshness * freshness
}

func (a *average) add(sample float64, now time.Duration) {
	a.weight = min(a.getWeight(now)+1, maxWeight)
	a.mean += (sample - a.mean) / a.weight
	a.updatedAt = now
}

// getHorizonFraction returns d/horizon, clamped to [0, 1].
func getHorizonFraction(d time.Duration) float64 {
	return min(max(float64(d)/float64(horizon), 0), 1)
}

// A variance is the moving mean of squared deviations.
type variance struct{ mean, count float64 }

func (v *variance) add(deviation float64) {
	v.count = min(v.count+1, maxWeight)
	v.mean += (deviation*deviation - v.mean) / v.count
}

// getUpperBound overestimates the variance while there are few samples, so that
// those samples move no traffic.
func (v *variance) getUpperBound() float64 { return v.mean + 4/((v.count+1)*(v.count+1)) }

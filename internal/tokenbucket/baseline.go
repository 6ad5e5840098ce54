package tokenbucket

import "time"

const (
	// A success is slow if its latency is above slowFactor*baseline + slowMargin.
	slowFactor = 1.5
	slowMargin = 100 * time.Millisecond

	// The baseline starts as the mean of this many successes that are not slow.
	initialSampleCount = 50
	// It is then a moving average with one of these time constants. The long one
	// applies while there may be a queue at the server. A baseline that followed the
	// queue upward would allow the retries that sustain it.
	shortTimeConstant = 15 * time.Second
	longTimeConstant  = 200 * time.Second
	// A sample is weighted by the time since the previous one, up to this limit.
	maxSampleInterval = 2 * time.Second
	// A sample is clamped to this multiple of the threshold, so that one long poll or
	// upload does not replace the baseline.
	maxSampleFactor = 8
)

// A baseline estimates the latency of a service that has no queue.
type baseline struct {
	latency        time.Duration
	sampleCount    int // up to initialSampleCount
	lastSampleTime time.Duration
}

func (b *baseline) getThreshold() time.Duration {
	return time.Duration(slowFactor*float64(b.latency)) + slowMargin
}

func (b *baseline) isSlow(latency time.Duration) bool {
	return b.sampleCount > 0 && latency > b.getThreshold()
}

// addSample adds the latency of a success that ended at now to the average.
func (b *baseline) addSample(latency, now, timeConstant time.Duration) {
	weight := float64(min(max(now-b.lastSampleTime, 0), maxSampleInterval)) / float64(timeConstant)
	if b.sampleCount < initialSampleCount && !b.isSlow(latency) {
		b.sampleCount++
		weight = max(weight, 1/float64(b.sampleCount))
	}
	b.moveToward(latency, weight)
	b.lastSampleTime = now
}

// moveToward moves the baseline by a fraction, weight, of its distance from latency.
func (b *baseline) moveToward(latency time.Duration, weight float64) {
	if weight < 1 { // the first sample has no threshold
		latency = min(latency, maxSampleFactor*b.getThreshold())
	}
	b.latency += time.Duration(weight * float64(latency-b.latency))
}

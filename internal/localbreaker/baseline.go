package localbreaker

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A window ends once it has both this length and this many samples.
	baselineWindow     = 10 * time.Second
	baselineMinSamples = 32
	// After a success that is faster than samplingThreshold, only one call in
	// samplingPeriod is timed. Reading the clock is a negligible part of slower calls.
	samplingThreshold = 100 * time.Microsecond
	samplingPeriod    = 64
)

// A Baseline is the latency of the fastest recent success: the minimum over the current
// window and the one before. A mean would be too high for a service's fast routes. The
// zero value is ready for use, and safe for concurrent use.
type Baseline struct {
	isSampling atomic.Bool
	latency    atomic.Int64

	mu            sync.Mutex
	windowStart   time.Duration
	windowSamples int
	windowMin     time.Duration
}

// ShouldTime reports whether to time a call that is starting. It is always true while
// the latency is samplingThreshold or more.
func (b *Baseline) ShouldTime() bool {
	return !b.isSampling.Load() || rand.Uint32()%samplingPeriod == 0
}

// Latency returns the baseline latency, or 0 before the first success.
func (b *Baseline) Latency() time.Duration { return time.Duration(b.latency.Load()) }

// RecordSuccess adds the latency of a call that succeeded at now, on any monotonic clock.
func (b *Baseline) RecordSuccess(latency, now time.Duration) {
	if !b.mu.TryLock() {
		return // under contention there are enough other samples
	}
	defer b.mu.Unlock()
	if isFast := latency < samplingThreshold; isFast != b.isSampling.Load() {
		b.isSampling.Store(isFast)
	}
	baseline := b.Latency()
	switch {
	case b.windowSamples == 0:
		baseline, b.windowMin, b.windowStart = latency, latency, now
	case b.windowSamples >= baselineMinSamples && now-b.windowStart >= baselineWindow:
		baseline, b.windowMin, b.windowStart, b.windowSamples = b.windowMin, latency, now, 0
	}
	b.windowSamples, b.windowMin = min(b.windowSamples+1, baselineMinSamples), min(b.windowMin, latency)
	b.latency.Store(int64(min(baseline, latency)))
}

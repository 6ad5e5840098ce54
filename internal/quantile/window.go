// Package quantile computes exact quantiles over a sliding window of durations.
package quantile

import (
	"slices"
	"time"
)

// WindowSize is the number of samples that a Window keeps.
const WindowSize = 500

// A Window holds the latest WindowSize samples. The zero value is empty. It is not
// safe for concurrent use.
type Window struct {
	ring        []time.Duration // in order of arrival
	oldestIndex int             // into ring, once it is full
	sorted      []time.Duration
}

// Add records sample, and evicts the oldest sample if the window is full.
func (w *Window) Add(sample time.Duration) {
	if len(w.ring) < WindowSize {
		w.ring = append(w.ring, sample)
	} else {
		evictedIndex, _ := slices.BinarySearch(w.sorted, w.ring[w.oldestIndex])
		w.sorted = slices.Delete(w.sorted, evictedIndex, evictedIndex+1)
		w.ring[w.oldestIndex] = sample
		w.oldestIndex = (w.oldestIndex + 1) % WindowSize
	}
	index, _ := slices.BinarySearch(w.sorted, sample)
	w.sorted = slices.Insert(w.sorted, index, sample)
}

// GetUpperQuantile returns the smallest sample that at most tailFraction of the
// samples exceed. It returns false if the window is empty.
func (w *Window) GetUpperQuantile(tailFraction float64) (time.Duration, bool) {
	count := len(w.sorted)
	if count == 0 {
		return 0, false
	}
	tailCount := min(int(tailFraction*float64(count)), count-1)
	return w.sorted[count-1-tailCount], true
}

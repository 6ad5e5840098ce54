package circuit

import (
	"slices"
	"time"
)

// A Window says which calls a WindowCounter counts: those within a Span of time, or the
// Last so many. The zero Window counts consecutive failures.
type Window struct {
	Span  time.Duration `json:"span"`
	Fixed bool          `json:"fixed"`
	Last  int           `json:"last,omitzero"`
}

const (
	// A sliding window is divided into bucketCount buckets. It keeps one more, for
	// the interval in progress, so it never drops a call too early.
	bucketCount = 10
	// maxRingSize is the longest window of calls that keeps a bit for each call.
	// A longer one slides by buckets.
	maxRingSize = 1024
)

func (w Window) isConsecutive() bool { return w == Window{} }

func (w Window) isExact() bool { return 0 < w.Last && w.Last <= maxRingSize }

func (w Window) hasSlidingBuckets() bool { return w.Span > 0 && !w.Fixed || w.Last > maxRingSize }

// getBucketWidth is the time that one bucket covers.
func (w Window) getBucketWidth() time.Duration {
	if w.Span > 0 && !w.Fixed {
		return (w.Span-1)/bucketCount + 1
	}
	return w.Span
}

// A Count is a number of calls, and how many of them failed.
type Count struct {
	Calls    int64 `json:"calls"`
	Failures int64 `json:"failures"`
}

func (c *Count) add(o Count) {
	c.Calls += o.Calls
	c.Failures += o.Failures
}

// subtract returns the counts added to c since base.
func (c *Count) subtract(base Count) Count {
	calls := max(c.Calls-base.Calls, 0)
	return Count{calls, min(max(c.Failures-base.Failures, 0), calls)}
}

// A WindowCounter holds the counts of a window, in constant memory.
type WindowCounter struct {
	Window
	// Start is when the newest bucket began. Sliding buckets begin at multiples
	// of their width, so that those of different processes are aligned.
	Start   Time    `json:"start"`
	Buckets []Count `json:"buckets"` // the newest first

	// These are for a window of calls. Seen counts every call since it was last
	// emptied. If it is exact, bit n%Last of Ring says whether call n failed.
	Seen Count  `json:"seen,omitzero"`
	Ring []byte `json:"ring,omitempty"`

	// resetCount counts the successes that reset the consecutive failures. It tells
	// Merge that one came between two copies.
	resetCount uint64
}

// NewWindowCounter returns an empty WindowCounter.
func NewWindowCounter(w Window) WindowCounter {
	t := WindowCounter{Window: w, Buckets: make([]Count, 1)}
	if w.hasSlidingBuckets() {
		t.Buckets = make([]Count, bucketCount+1)
	}
	if w.isExact() {
		t.Ring = make([]byte, (w.Last+7)/8)
	}
	return t
}

// IsValid reports whether t has the buckets and ring that its Window requires.
func (t *WindowCounter) IsValid() bool {
	expected := NewWindowCounter(t.Window)
	return t.Start >= 0 && t.Seen.Calls >= 0 && len(t.Buckets) == len(expected.Buckets) && len(t.Ring) == len(expected.Ring)
}

// Total sums the buckets.
func (t *WindowCounter) Total() (sum Count) {
	for _, c := range t.Buckets {
		sum.add(c)
	}
	return sum
}

func (t *WindowCounter) reset() {
	clear(t.Buckets)
	clear(t.Ring)
	t.Seen = Count{}
}

// advance drops what has left the window by now.
func (t *WindowCounter) advance(now Time) {
	bucketWidth := t.getBucketWidth()
	if bucketWidth == 0 || now-t.Start < bucketWidth {
		return
	}
	if t.Fixed {
		t.reset()
		return
	}
	t.slide(int(min((now-t.Start)/bucketWidth, bucketCount+1)))
	t.Start = now - now%bucketWidth
}

// slide drops the oldest buckets, and begins as many new ones.
func (t *WindowCounter) slide(buckets int) {
	copy(t.Buckets[buckets:], t.Buckets)
	clear(t.Buckets[:buckets])
}

// count adds a call to a counter that has been advanced to now.
func (t *WindowCounter) count(now Time, failed bool) {
	call := Count{Calls: 1}
	if failed {
		call.Failures = 1
	}
	if t.Fixed && t.Buckets[0].Calls == 0 {
		t.Start = now
	}
	switch {
	case t.isExact():
		t.addToRing(failed)
	case t.Last > 0:
		t.addToBuckets(call)
	case t.isConsecutive() && !failed:
		t.reset()
		t.resetCount++
	default:
		t.Buckets[0].add(call)
	}
}

// countSuccesses adds successes that reset no counter, and belong in the newest bucket.
func (t *WindowCounter) countSuccesses(n int64) {
	switch {
	case t.isExact():
		pushed := min(n, int64(t.Last))
		for range pushed {
			t.addToRing(false)
		}
		t.Seen.Calls += n - pushed
	case t.Last > 0:
		t.addToBuckets(Count{Calls: n})
	case t.Span > 0:
		t.Buckets[0].Calls += n
	}
}

// locateBit returns the position of call n in the ring.
func (t *WindowCounter) locateBit(n int64) (ringByte *byte, mask byte) {
	index := uint64(n) % uint64(t.Last)
	return &t.Ring[index/8], 1 << (index % 8)
}

// addToRing adds a call to an exact window, in place of the oldest.
func (t *WindowCounter) addToRing(failed bool) {
	total := &t.Buckets[0]
	ringByte, mask := t.locateBit(t.Seen.Calls)
	if *ringByte&mask != 0 {
		*ringByte &^= mask
		total.Failures--
	}
	if failed {
		*ringByte |= mask
		total.Failures++
		t.Seen.Failures++
	}
	total.Calls = min(total.Calls+1, int64(t.Last))
	t.Seen.Calls++
}

// addToBuckets adds calls to a long window of calls, with their failures spread evenly.
func (t *WindowCounter) addToBuckets(calls Count) {
	t.Seen.add(calls)
	size := int64((t.Last-1)/bucketCount + 1)
	for calls.Calls > 0 {
		if t.Buckets[0].Calls >= size {
			t.slide(1)
		}
		part := calls
		if capacity := size - max(t.Buckets[0].Calls, 0); part.Calls > capacity {
			part = Count{capacity, int64(float64(calls.Failures) / float64(calls.Calls) * float64(capacity))}
		}
		t.Buckets[0].add(part)
		calls = calls.subtract(part)
	}
}

// merge adds what local has counted since it was base, and reports whether
// that changed the counts. All three must have been advanced to the same time.
func (t *WindowCounter) merge(base, local *WindowCounter) (changed bool) {
	switch {
	case t.Last > 0:
		return t.mergeCalls(base, local)
	case local.resetCount != base.resetCount:
		t.resetCount++
		changed = t.Buckets[0] != local.Buckets[0]
		t.Buckets[0] = local.Buckets[0]
		return changed
	case t.Fixed && t.Buckets[0].Calls == 0:
		t.Start = local.Start
	}
	for i, c := range local.Buckets {
		added := c.subtract(base.Buckets[i])
		t.Buckets[i].add(added)
		changed = changed || added.Calls > 0
	}
	return changed
}

// mergeCalls is merge for a window of calls. Those of local count as the newest.
func (t *WindowCounter) mergeCalls(base, local *WindowCounter) (changed bool) {
	added := local.Seen.subtract(base.Seen)
	if t.isExact() {
		for back := min(added.Calls, int64(t.Last)); back > 0; back-- {
			ringByte, mask := local.locateBit(local.Seen.Calls - back)
			t.addToRing(*ringByte&mask != 0)
		}
	} else {
		t.addToBuckets(added)
	}
	return added.Calls > 0
}

// copyFrom makes t a copy of other, in the memory that t has.
func (t *WindowCounter) copyFrom(other *WindowCounter) {
	buckets, ring := t.Buckets[:0], t.Ring[:0]
	buckets, ring = append(buckets, other.Buckets...), append(ring, other.Ring...)
	*t = *other
	t.Buckets, t.Ring = buckets, ring
}

// findCounter returns the counter of a window, or else an empty one.
func findCounter(counters []WindowCounter, w Window) *WindowCounter {
	if i := slices.IndexFunc(counters, func(t WindowCounter) bool { return t.Window == w }); i >= 0 {
		return &counters[i]
	}
	return new(NewWindowCounter(w))
}

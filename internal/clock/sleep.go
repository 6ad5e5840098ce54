package clock

import (
	"context"
	"math"
	"time"
)

// Forever is the longest Duration. It stands for no time limit.
const Forever = time.Duration(math.MaxInt64)

// A Sleeper reuses one timer for a series of sleeps. The zero value is ready for
// use. Timers aren't pooled, because one that crosses synctest bubbles panics.
type Sleeper struct{ timer *time.Timer }

// Sleep blocks for d, until ctx ends, or until it receives from wake, which may be
// nil. It reports whether it found wake closed.
func (s *Sleeper) Sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) (isWakeClosed bool) {
	switch {
	case d <= 0 || wake == nil && ctx.Done() == nil:
		time.Sleep(d)
		return false
	case s.timer == nil:
		s.timer = time.NewTimer(d)
	default:
		s.timer.Reset(d)
	}
	defer s.timer.Stop()
	select {
	case <-s.timer.C:
	case <-ctx.Done():
	case _, isOpen := <-wake:
		return !isOpen
	}
	return false
}

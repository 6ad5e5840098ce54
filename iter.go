package retry

import (
	"context"
	"iter"
	"math/rand/v2"
	"time"

	"github.com/retry/retry/internal/clock"
)

// Delays yields each retry number, from 1, with its delay. It never sleeps,
// and each range over it starts from the beginning.
func (s Schedule) Delays() iter.Seq2[int, time.Duration] {
	s.applyDefault()
	return func(yield func(int, time.Duration) bool) {
		n := 1
		if s.source == exponential || s.source == fibonacci {
			// A running value, with one random seed, takes half the instructions of
			// computing each delay from the start.
			seed, seeded := s.getSeed()
			if !seeded && s.jitter != 0 {
				seed = rand.Uint64()
			}
			g := growth{value: float64(s.first)}
			for ; n > 0 && s.hasRetry(n) && (n <= maxIteratedSteps || g.value > float64(s.ceiling)); n++ {
				d := s.clampDelay(roundSaturating(g.value))
				if s.jitter != 0 {
					lo, hi := s.getJitterRange(d)
					d = sampleRange(lo, hi, getRandomKey(seed, n))
				}
				if !yield(n, d) {
					return
				}
				g = s.advanceGrowth(g)
			}
		}
		for ; n > 0; n++ {
			d, ok := s.sampleDelay(n)
			if !ok || !yield(n, d) {
				return
			}
		}
	}
}

// Attempts is a retry loop that you write yourself. It yields the attempt
// number, from 1, and the wait that it has just slept; break on success.
//
// The body always runs once, even if ctx has ended, so the loop can't finish
// without having tried. After that it ends when the schedule or ctx does.
func (s Schedule) Attempts(ctx context.Context) iter.Seq2[int, time.Duration] {
	return func(yield func(int, time.Duration) bool) { s.yieldAttempts(ctx, yield) }
}

func (s Schedule) yieldAttempts(ctx context.Context, yield func(int, time.Duration) bool) {
	if !yield(1, 0) {
		return
	}
	var sleeper clock.Sleeper
	for n, d := range s.Delays() {
		sleeper.Sleep(ctx, d, nil)
		if ctx.Err() != nil || !yield(n+1, d) {
			return
		}
	}
}

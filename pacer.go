package retry

import (
	"context"
	"iter"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Pacer backs off a loop that has no single call to retry, such as a supervisor
// that restarts a worker. Most callers want [Pacer.Wait] at the top of the loop.
// Each call takes one step. Time spent between steps counts toward the next delay.
//
// The zero value uses the default schedule, which ends after five steps. A Pacer
// is safe for concurrent use. Its steps don't queue, so it is not a rate limiter.
type Pacer struct {
	// Schedule gives the delays between steps.
	Schedule Schedule

	mu        sync.Mutex
	stepCount int
	epoch     time.Time     // of the first step
	waitEnd   time.Duration // when the last step's wait ends, from epoch
}

// Next takes a step and returns how long to wait: 0 at first, then the
// schedule's delay less the time since the last step's wait ended. It returns
// false once the schedule has ended.
func (p *Pacer) Next() (d time.Duration, ok bool) {
	_, d, ok = p.takeStep()
	return d, ok
}

func (p *Pacer) takeStep() (n int, d time.Duration, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.Schedule
	s.applyDefault()
	d, ok = s.sampleDelay(p.stepCount)
	switch {
	case !ok:
		return 0, 0, false
	case p.epoch.IsZero():
		p.epoch = time.Now()
	case p.stepCount == 0: // after Reset
		d = s.getFirstPositiveDelay()
	}
	now := max(time.Since(p.epoch), 0)
	idle := max(now-p.waitEnd, 0)
	d = max(d-idle, 0)
	p.waitEnd = addSaturating(now, d)
	p.stepCount++
	return p.stepCount, d, true
}

// Wait takes a step and sleeps. It returns [ErrExhausted] once the schedule
// has ended, or the error of ctx. A finished context takes no step.
func (p *Pacer) Wait(ctx context.Context) error {
	if err := getContextError(ctx); err != nil {
		return err
	}
	d, ok := p.Next()
	if !ok {
		return ErrExhausted
	}
	var sleeper clock.Sleeper
	sleeper.Sleep(ctx, d, nil)
	return getContextError(ctx)
}

// Delays takes a step for each iteration of the loop, and yields its number, from
// 1, with what [Pacer.Next] would return. It never sleeps.
func (p *Pacer) Delays() iter.Seq2[int, time.Duration] {
	return func(yield func(int, time.Duration) bool) {
		for {
			n, d, ok := p.takeStep()
			if !ok || !yield(n, d) {
				return
			}
		}
	}
}

// Count returns the number of steps taken since the last Reset.
func (p *Pacer) Count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stepCount
}

// Reset starts the schedule again. The next step waits only if it would follow
// the last one by less than the schedule's first delay above zero.
func (p *Pacer) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stepCount = 0
}

package concurrencylimit

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// A Deferral is the context of a run whose op acquires its own slots, because it learns
// the endpoints only during an attempt. The retry loop calls Begin before each attempt in
// place of acquiring a slot.
type Deferral struct {
	context.Context
	isClaimed atomic.Bool

	mu        sync.Mutex // hedged attempts call Acquire concurrently
	limiter   *Limiter
	maxWait   time.Duration
	semaphore *Semaphore // of the latest Acquire
	waited    time.Duration
}

type deferralKey struct{}

// Value implements context.Context.
func (d *Deferral) Value(key any) any {
	if key == (deferralKey{}) {
		return d
	}
	return d.Context.Value(key)
}

// ClaimDeferral returns ctx if it is a Deferral that no run has claimed, and otherwise nil.
// A loop that the run's op or hook starts with the same context acquires its own slots.
func ClaimDeferral(ctx context.Context) *Deferral {
	if d, ok := ctx.(*Deferral); ok && !d.isClaimed.Swap(true) {
		return d
	}
	return nil
}

// Begin gives the next attempt its limiter and its longest wait.
func (d *Deferral) Begin(limiter *Limiter, maxWait time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.limiter, d.maxWait, d.waited = limiter, maxWait, 0
}

// GetSemaphore is [Limiter.GetSemaphore] for the current attempt.
func (d *Deferral) GetSemaphore(key *Key) *Semaphore {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.semaphore = d.limiter.GetSemaphore(key)
	return d.semaphore
}

// Acquire is [Semaphore.Acquire] for the current attempt.
func (d *Deferral) Acquire(ctx context.Context, semaphore *Semaphore, selectEndpoint Selector) (*Slot, *RejectionError) {
	d.mu.Lock()
	maxWait := d.maxWait
	d.mu.Unlock()
	slot, waited, rejection := semaphore.Acquire(ctx, maxWait, selectEndpoint)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waited = max(d.waited, waited)
	return slot, rejection
}

// GetQueueWait returns how long the current attempt has waited.
func (d *Deferral) GetQueueWait() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.waited
}

// isFull reports whether the semaphore of the latest attempt has no free slot.
func (d *Deferral) isFull() bool {
	d.mu.Lock()
	semaphore := d.semaphore
	d.mu.Unlock()
	if semaphore == nil {
		return false
	}
	semaphore.mu.Lock()
	defer semaphore.mu.Unlock()
	return semaphore.queue.Len() > 0 || semaphore.inFlight >= semaphore.getLimit()
}

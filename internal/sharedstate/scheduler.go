package sharedstate

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/localbreaker"
)

const (
	syncInterval = time.Second
	syncTimeout  = 2 * time.Second
	// maxStoreWait leaves a margin for late timers within the documented 100ms.
	maxStoreWait = 90 * time.Millisecond
)

var errStoreSlow = fmt.Errorf("no response from the store within %v", maxStoreWait)

// A scheduler is the part of a Link that decides when to sync. Syncs run one at a
// time, each on its own goroutine, so that a caller can stop waiting for a store
// that ignores its context.
type scheduler struct {
	running *syncRequest
	queued  *syncRequest
	refresh *syncRequest // the one that calls wait for, because the snapshot is stale
	timer   *time.Timer  // started by a call, to request the next batch

	lastSync       time.Time // when the latest sync started
	lastCall       time.Time // of those that the link has seen
	lastWakeup     time.Time // when a call last found the snapshot stale
	wasIdle        bool      // no call has been admitted or rejected since lastWakeup
	hasSentOutcome bool      // the first outcome is sent at once, for one-shot programs
	batchSuccesses int       // those that the link has seen since lastSync

	storeErr       error // nil while the store works
	lastErrorEvent time.Time
}

// A syncRequest is the future result of one sync.
type syncRequest struct {
	startTime time.Time
	done      chan struct{}
	err       error // set before done is closed
	isDone    bool  // set under the lock, before the hooks run and done is closed
	isLate    bool  // errStoreSlow has been recorded for it
}

// isFresh reports whether calls can be admitted without waiting for the store: no
// refresh is pending, and the next sync is scheduled.
func (s *scheduler) isFresh() bool { return s.refresh == nil && (s.timer != nil || s.queued != nil) }

func (s *scheduler) isStoreUnresponsive() bool {
	return s.storeErr != nil || s.running != nil && time.Since(s.lastSync) >= syncInterval
}

// Sync syncs now. If ctx ends first, it returns with isDone false.
func (l *Link) Sync(ctx context.Context) (isDone bool, err error) {
	r := l.startSync(ctx)
	select {
	case <-r.done:
		return true, r.err
	case <-ctx.Done():
		return false, nil
	}
}

func (l *Link) startSync(ctx context.Context) (r *syncRequest) {
	l.update(ctx, func(*localbreaker.Core) { r = l.requestSync() })
	return r
}

// Refresh syncs an idle instance, and waits for at most maxStoreWait.
func (l *Link) Refresh(ctx context.Context) {
	if r := l.startRefresh(ctx); r != nil {
		l.waitForSync(ctx, r)
	}
}

// Prefetch starts a Refresh, so that several links can sync concurrently.
func (l *Link) Prefetch(ctx context.Context) { l.startRefresh(ctx) }

func (l *Link) startRefresh(ctx context.Context) (r *syncRequest) {
	if l.fastPath.Load() >= bypassAdmit {
		return nil
	}
	l.update(ctx, func(c *localbreaker.Core) {
		if l.state == verifying && l.storeErr == nil && l.refresh == nil && !l.isSucceeding(c) {
			l.refresh = l.requestSync() // the sync will open the breaker
		}
		l.scheduleSync()
		r = l.refresh
	})
	return r
}

// scheduleSync ensures that a sync is scheduled. The lock must be held.
func (l *Link) scheduleSync() {
	switch age := time.Since(l.lastSync); {
	case l.timer != nil || l.queued != nil || l.refresh != nil: // it already is
	case age < syncInterval:
		// The jitter keeps the instances from writing at the same time.
		delay := syncInterval - age + rand.N(syncInterval/10)
		l.timer = time.AfterFunc(delay, func() { l.startSync(context.Background()) })
	case l.storeErr != nil:
		l.requestSync()
	default:
		l.refresh, l.lastWakeup, l.wasIdle = l.requestSync(), time.Now(), true
	}
}

// requestSync returns a sync that will include every change so far. The lock must
// be held.
func (l *Link) requestSync() *syncRequest {
	if l.queued == nil {
		l.queued = &syncRequest{startTime: time.Now(), done: make(chan struct{})}
	}
	if l.running == nil {
		l.running = l.queued
		go l.runSync(l.running)
	}
	return l.queued
}

// waitForSync waits for r until maxStoreWait after its start, and for at most half
// of the time to the deadline of ctx.
func (l *Link) waitForSync(ctx context.Context, r *syncRequest) {
	timeout := maxStoreWait - time.Since(r.startTime)
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	select {
	case <-r.done:
	case <-ctx.Done():
	case <-time.After(timeout):
		l.update(ctx, func(c *localbreaker.Core) {
			if !r.isDone && !r.isLate && time.Since(r.startTime) >= maxStoreWait {
				r.isLate, l.refresh = true, nil
				l.recordStoreError(ctx, c, errStoreSlow)
			}
		})
	}
}

func (l *Link) runSync(r *syncRequest) {
	ctx := context.Background()
	var b batch
	// No hook may run here: one that called Sync would wait for itself.
	l.breaker.Apply(ctx, func(c *localbreaker.Core) {
		l.apply(c, func(c *localbreaker.Core) { b = l.takeBatch(c) })
	})
	// Waiters are released last, so that the hook has run when Sync returns.
	defer close(r.done)

	offset := l.client.offset
	result, err := l.client.syncRecord(&b)

	l.update(ctx, func(c *localbreaker.Core) {
		l.finishSync(ctx, c, &b, err)
		if l.state == detached {
			return
		}
		c.AdvanceClock(l.client.offset - offset)
		if err != nil {
			return
		}
		hasUnsent := l.reconcile(c, result)
		l.client.base = l.base.Clone()
		if !hasUnsent {
			l.precedence = circuit.StoredWins
		} else if l.isPublishing(c) {
			l.requestSync()
		}
	})
}

// takeBatch collects the changes for the sync that is starting.
func (l *Link) takeBatch(c *localbreaker.Core) batch {
	if l.timer != nil {
		l.timer.Stop()
	}
	b := batch{
		config: *c.Config(), local: c.Circuit.Clone(), precedence: l.precedence,
		isPublished: l.isPublishing(c), mustOverrule: l.mustOverrule(), reservation: l.computeReservation(c),
	}
	l.queued, l.timer, l.lastSync = nil, nil, time.Now()
	l.precedence, l.overruledEpoch, l.batchSuccesses = circuit.StoredWins, 0, 0
	return b
}

func (l *Link) finishSync(ctx context.Context, c *localbreaker.Core, b *batch, err error) {
	r := l.running
	l.running, r.isDone = nil, true
	if l.refresh == r {
		l.refresh = nil
	}
	if l.storeErr != nil || err != nil {
		l.precedence = max(l.precedence, circuit.LaterWins)
	}
	if b.decodeErr != nil {
		l.postError(ctx, c, b.decodeErr)
	}
	if err != nil {
		r.err, l.precedence = l.wrapError(err), max(l.precedence, b.precedence)
		l.recordStoreError(ctx, c, err)
	}
	l.storeErr = err
	if l.queued != nil {
		l.requestSync()
	}
}

// recordStoreError reports the first error at once. A later one is reported only
// after a call, and once per syncInterval. Otherwise a hook that calls Sync or Stats
// would cause the next error, in an infinite loop.
func (l *Link) recordStoreError(ctx context.Context, c *localbreaker.Core, err error) {
	if l.storeErr == nil || l.lastCall.After(l.lastErrorEvent) && time.Since(l.lastErrorEvent) >= syncInterval {
		l.lastErrorEvent = time.Now()
		l.postError(ctx, c, err)
	}
	l.storeErr = err
}

func (l *Link) postError(ctx context.Context, c *localbreaker.Core, err error) {
	c.Post(func() { l.onError(ctx, l.wrapError(err)) })
}

func (l *Link) wrapError(err error) error {
	return fmt.Errorf("retry: syncing breaker %q: %w", l.name, err)
}

package tokenbucket

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/outcome"
)

// A queueFixture is a queue whose bucket allows no retry for 10s, or until refill.
type queueFixture struct {
	mu     sync.Mutex
	bucket Bucket
	queue  RetryQueue
	start  time.Duration

	waiters      sync.WaitGroup
	releaseOrder []string
	releaseTimes []time.Duration
}

func newQueueFixture() *queueFixture {
	now := clock.Now()
	f := &queueFixture{bucket: New(defaultSettings, now), start: now}
	for range overloadTimeoutCount {
		f.bucket.BeginAttempt(now)
		f.bucket.EndAttempt(outcome.Timeout, false, now, now)
	}
	return f
}

func (f *queueFixture) enqueue(ctx context.Context, name string, isFirstRetry bool, maxWait time.Duration) {
	f.waiters.Go(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.queue.Acquire(ctx, &f.mu, &f.bucket, isFirstRetry, maxWait) {
			f.releaseOrder, f.releaseTimes = append(f.releaseOrder, name), append(f.releaseTimes, clock.Now()-f.start)
		}
	})
	synctest.Wait()
}

// recordSuccess ends the outage with a first attempt that succeeds.
func (f *queueFixture) recordSuccess() {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := clock.Now()
	f.bucket.BeginAttempt(now)
	f.bucket.EndAttempt(outcome.Success, false, now, now)
}

// refill gives every waiter a token, and returns when the queue is empty.
func (f *queueFixture) refill() {
	f.mu.Lock()
	f.bucket.Configure(Settings{Burst: 1000})
	f.queue.Wake()
	f.mu.Unlock()
	f.waiters.Wait()
}

func TestRetryQueue_ReplaysArrivalsFaster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newQueueFixture()
		for _, pause := range []time.Duration{sec, 0, 500 * ms, 6 * sec, 500 * ms} {
			f.enqueue(t.Context(), "", true, clock.Forever)
			time.Sleep(pause)
		}
		f.bucket.health = health{} // with no outage, the backlog is not spread
		f.refill()
		assert.Equal(t, []time.Duration{8 * sec, 8500 * ms, 8500 * ms, 8750 * ms, 9750 * ms}, f.releaseTimes)
	})
}

func TestRetryQueue_SpreadsGroupAfterOutage(t *testing.T) {
	const waiterCount = 100
	for name, c := range map[string]struct{ outage, maxWait, expectedDuration time.Duration }{
		"over the outage's duration": {6 * sec, clock.Forever, 6 * sec},
		"over the remaining wait":    {6 * sec, 8 * sec, 2*sec - drainMargin},
		"with no outage":             {0, clock.Forever, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newQueueFixture()
			for range waiterCount {
				f.enqueue(t.Context(), "", true, c.maxWait)
			}
			time.Sleep(c.outage)
			f.recordSuccess()
			f.refill()
			require.Len(t, f.releaseTimes, waiterCount, name)
			for i, releaseTime := range f.releaseTimes {
				expected := c.outage + c.expectedDuration*time.Duration(i)/waiterCount
				assert.InDelta(t, expected, releaseTime, float64(150*ms), "%s, waiter %d", name, i)
			}
		})
	}
}

func TestRetryQueue_SpreadingDoesNotFailWaiterWithShortLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newQueueFixture()
		f.enqueue(t.Context(), "front", true, clock.Forever)
		f.enqueue(t.Context(), "long limit", true, clock.Forever)
		f.enqueue(t.Context(), "short limit", true, 7*sec)
		f.enqueue(t.Context(), "back", true, clock.Forever)
		time.Sleep(6 * sec)
		f.recordSuccess()
		f.refill()
		assert.Equal(t, []string{"front", "short limit", "long limit", "back"}, f.releaseOrder)
	})
}

func TestRetryQueue_SharesTokensBySuccess(t *testing.T) {
	for successCount, expected := range []string{"FLFFFFLFLL", "LLFLFFFFLF", "LLLLFFFFFF"} {
		synctest.Test(t, func(t *testing.T) {
			f := newQueueFixture()
			for _, name := range "LLLLFFFFFF" { // later and first retries
				f.enqueue(t.Context(), string(name), name == 'F', clock.Forever)
			}
			for range successCount {
				f.queue.RecordLaterSuccess()
			}
			f.refill()
			assert.Equal(t, expected, strings.Join(f.releaseOrder, ""))
		})
	}
}

func TestRetryQueue_KeepsTokenForFirstRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newQueueFixture()
		f.enqueue(t.Context(), "later 1", false, clock.Forever)
		f.enqueue(t.Context(), "later 2", false, clock.Forever)
		f.enqueue(t.Context(), "first 1", true, clock.Forever)
		time.Sleep(sec)
		f.enqueue(t.Context(), "first 2", true, clock.Forever)
		f.refill()
		assert.Equal(t, []string{"first 1", "later 1", "first 2", "later 2"}, f.releaseOrder)
	})
}

func TestRetryQueue_RemovesWaitersThatStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newQueueFixture()
		ctx, cancel := context.WithCancel(t.Context())
		f.enqueue(t.Context(), "never blocks", true, 0)
		assert.Zero(t, f.queue.Len())
		f.enqueue(ctx, "canceled", true, clock.Forever)
		f.enqueue(t.Context(), "expired", true, sec)
		f.enqueue(t.Context(), "probe", true, clock.Forever)
		cancel()
		f.waiters.Wait()
		assert.Equal(t, []string{"probe"}, f.releaseOrder)
		assert.Equal(t, []time.Duration{maxProbeInterval}, f.releaseTimes)
		assert.Zero(t, f.queue.Len())
	})
}

// The time for one enqueue and removal must not depend on the length of the queue.
func BenchmarkRetryQueue_Enqueue(b *testing.B) {
	for _, length := range []int{10, 10_000} {
		b.Run(strconv.Itoa(length), func(b *testing.B) {
			f := newQueueFixture()
			for range length {
				f.queue.laterRetries.enqueue(f.start, 0)
			}
			for b.Loop() {
				f.queue.Acquire(b.Context(), &f.mu, &f.bucket, false, 0)
			}
		})
	}
}

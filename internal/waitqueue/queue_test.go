package waitqueue_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/waitqueue"
)

func TestQueue_ReleasesWaitersInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu       sync.Mutex
			queue    waitqueue.Queue[int]
			released []int
			group    sync.WaitGroup
		)
		first := queue.Enqueue(0)
		for i := 1; i <= 4; i++ {
			group.Go(func() {
				mu.Lock()
				defer mu.Unlock()
				w := queue.Enqueue(i)
				defer queue.Remove(w)
				for queue.Front() != w {
					w.Wait(t.Context(), clock.Forever, &mu)
				}
				released = append(released, w.Value)
			})
			synctest.Wait()
		}
		mu.Lock()
		assert.Equal(t, 5, queue.Len())
		queue.Remove(first)
		mu.Unlock()
		group.Wait()
		assert.Equal(t, []int{1, 2, 3, 4}, released)
		assert.Nil(t, queue.Front())
	})
}

func TestWaiter_WaitEndsAtTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var queue waitqueue.Queue[struct{}]
		start := time.Now()
		mu.Lock()
		queue.Enqueue(struct{}{}).Wait(t.Context(), time.Second, &mu)
		assert.False(t, mu.TryLock())
		assert.Equal(t, time.Second, time.Since(start))
	})
}

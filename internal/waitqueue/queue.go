// Package waitqueue is a FIFO queue of blocked goroutines. Every operation takes
// constant time. The mutex of the queue's owner guards it.
//
// A goroutine enqueues itself, and then alternates between checking its owner's
// condition and calling [Waiter.Wait]. The owner calls [Queue.WakeFront] whenever
// that condition may have changed.
package waitqueue

import (
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Queue holds waiters that each carry a T. The zero value is an empty queue.
type Queue[T any] struct{ waiters list.List }

// A Waiter is one goroutine's entry in a Queue.
type Waiter[T any] struct {
	Value T

	element *list.Element
	wake    chan struct{}
	sleeper clock.Sleeper
}

// Len returns the number of waiters.
func (q *Queue[T]) Len() int { return q.waiters.Len() }

// Enqueue adds a waiter at the back. The caller must Remove it.
func (q *Queue[T]) Enqueue(value T) *Waiter[T] {
	w := &Waiter[T]{Value: value, wake: make(chan struct{}, 1)}
	w.element = q.waiters.PushBack(w)
	return w
}

// Front returns the oldest waiter, or nil if the queue is empty.
func (q *Queue[T]) Front() *Waiter[T] {
	if q.waiters.Len() == 0 {
		return nil
	}
	return q.waiters.Front().Value.(*Waiter[T])
}

// Remove takes w out of the queue. If w was at the front, it wakes the next waiter.
func (q *Queue[T]) Remove(w *Waiter[T]) {
	wasFront := q.Front() == w
	q.waiters.Remove(w.element)
	if wasFront {
		q.WakeFront()
	}
}

// WakeFront ends the current or the next Wait of the oldest waiter, if there is one.
func (q *Queue[T]) WakeFront() {
	if w := q.Front(); w != nil {
		w.Wake()
	}
}

// Wake ends the current or the next Wait of w.
func (w *Waiter[T]) Wake() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// Wait unlocks mu, blocks until timeout passes, w is woken or ctx ends, and then
// locks mu again.
func (w *Waiter[T]) Wait(ctx context.Context, timeout time.Duration, mu *sync.Mutex) {
	mu.Unlock()
	defer mu.Lock()
	w.sleeper.Sleep(ctx, timeout, w.wake)
}

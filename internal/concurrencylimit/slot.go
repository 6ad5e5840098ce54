package concurrencylimit

import (
	"container/list"
	"context"
	"time"

	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/waitqueue"
)

// A Slot is the permission for one attempt, and is that attempt's context.
type Slot struct {
	context.Context
	semaphore *Semaphore // its mutex guards the fields after parent
	parent    *Slot      // the innermost slot of Context, which may be of another semaphore

	// A slot is either lent by lender, or counted by rule.
	lender *Slot
	rule   *Rule
	ticket Ticket
	start  time.Time

	isLent    bool
	borrowers list.List // the waiters that this slot could be lent to

	isReleased bool
	class      outcome.Class
	latency    time.Duration
}

type slotKey struct{}

func getSlot(ctx context.Context) *Slot {
	slot, _ := ctx.Value(slotKey{}).(*Slot)
	return slot
}

// Value implements context.Context.
func (s *Slot) Value(key any) any {
	if key == (slotKey{}) {
		return s
	}
	return s.Context.Value(key)
}

func (s *Semaphore) newSlot(ctx context.Context) *Slot {
	return &Slot{Context: ctx, semaphore: s, parent: getSlot(ctx)}
}

// findLender returns the innermost enclosing slot of the same semaphore that has not
// been released, or nil.
func (s *Slot) findLender() *Slot {
	for parent := s.parent; parent != nil; parent = parent.parent {
		if parent.semaphore == s.semaphore && !parent.isReleased {
			return parent
		}
	}
	return nil
}

// Release ends the attempt. A slot that is lent stays occupied until the nested attempt
// ends. Release does nothing if s is nil or has been released.
func (s *Slot) Release(class outcome.Class) {
	if s == nil {
		return
	}
	now := time.Now()
	s.semaphore.mu.Lock()
	defer s.semaphore.mu.Unlock()
	if s.isReleased {
		return
	}
	s.isReleased, s.class, s.latency = true, class, now.Sub(s.start)
	for element := s.borrowers.Front(); element != nil; element = element.Next() {
		wakeBorrower(element) // each needs another lender
	}
	if !s.isLent {
		s.free(now)
	}
}

// free returns a slot that is released and not lent to where it came from.
func (s *Slot) free(now time.Time) {
	if lender := s.lender; lender != nil {
		lender.isLent = false
		if lender.isReleased {
			lender.free(now)
		}
		wakeBorrower(lender.borrowers.Front())
		return
	}
	semaphore := s.semaphore
	semaphore.updateRule(s.rule, now).Finish(s.ticket, s.class, s.latency)
	semaphore.inFlight--
	if s.class.IsResponse() || s.class == outcome.Timeout && float64(s.latency) > semaphore.latency.mean {
		semaphore.latency.add(s.latency)
	}
	semaphore.queue.WakeFront()
}

func (s *Slot) removeBorrower(element *list.Element) {
	s.borrowers.Remove(element)
	if !s.isLent {
		wakeBorrower(s.borrowers.Front()) // the removed waiter may not take the slot
	}
}

func wakeBorrower(element *list.Element) {
	if element != nil {
		element.Value.(*waitqueue.Waiter[struct{}]).Wake()
	}
}

// TryAcquireNested is for one of several concurrent attempts under ctx, such as a hedged
// attempt. If ctx holds a slot, it borrows that or takes a free one, and never waits. It
// returns a nil slot and true if no limiter applies.
func TryAcquireNested(ctx context.Context) (slot *Slot, ok bool) {
	if deferral, ok := ctx.Value(deferralKey{}).(*Deferral); ok && deferral.isFull() {
		return nil, false
	}
	parent := getSlot(ctx)
	if parent == nil || parent.semaphore.isPerEndpoint {
		return nil, true
	}
	s := parent.semaphore
	slot = s.newSlot(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.tryAdmit(slot, time.Now(), s.queue.Len() == 0, nil) {
		return nil, false
	}
	return slot, true
}

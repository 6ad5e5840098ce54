package concurrencylimit

import (
	"maps"
	"sync"
	"sync/atomic"
	"weak"
)

// A Limiter is the state of a retry.Limiter: its bounds, the semaphore for attempts that
// have no endpoint, and a semaphore for each set of endpoints. Call SetBounds first.
type Limiter struct {
	bounds    atomic.Pointer[Bounds]
	semaphore Semaphore

	mu       sync.Mutex
	children map[weak.Pointer[Key]]*Semaphore
}

// A Key identifies a set of endpoints. Its semaphore is dropped once it is unreachable.
type Key struct{ _ *byte } // not empty, so that each has its own address

// IsInitialized reports whether SetBounds has been called.
func (l *Limiter) IsInitialized() bool { return l.bounds.Load() != nil }

// SetBounds sets the bounds of every limit. It may be called at any time.
func (l *Limiter) SetBounds(bounds Bounds) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.IsInitialized() {
		l.semaphore.bounds = &l.bounds
	}
	l.bounds.Store(&bounds)
	l.semaphore.wakeFront()
	for _, child := range l.children {
		child.wakeFront()
	}
}

// GetSemaphore returns the semaphore for the endpoints of key, or the one for attempts
// that have no endpoint if key is nil.
func (l *Limiter) GetSemaphore(key *Key) *Semaphore {
	if key == nil {
		return &l.semaphore
	}
	weakKey := weak.Make(key)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.children[weakKey] == nil {
		if l.children == nil {
			l.children = map[weak.Pointer[Key]]*Semaphore{}
		}
		l.dropUnreachable()
		l.children[weakKey] = &Semaphore{bounds: &l.bounds, isPerEndpoint: true, endpointRules: map[any]*Rule{}}
	}
	return l.children[weakKey]
}

func (l *Limiter) dropUnreachable() {
	maps.DeleteFunc(l.children, func(key weak.Pointer[Key], _ *Semaphore) bool { return key.Value() == nil })
}

// Stats is a snapshot of a Limiter. retry.LimiterStats documents the fields.
type Stats struct{ Limit, InFlight, Queued int }

// GetStats returns the sums over the semaphores that are in use.
func (l *Limiter) GetStats() (stats Stats) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropUnreachable()
	for _, child := range l.children {
		child.addStats(&stats, false)
	}
	l.semaphore.addStats(&stats, len(l.children) > 0)
	return stats
}

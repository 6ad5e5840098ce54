package balancing

import (
	"context"
	"slices"
	"sync"
)

// maxHistory is the number of endpoints that a History holds. It bounds the time of a selection.
const maxHistory = 32

// A History holds the endpoints that the attempts of one call have used, in any
// number of pools. The zero value is empty, and it is safe for concurrent use.
type History struct {
	mu   sync.Mutex
	used []*state // least recently used first
}

// add makes e the most recently used endpoint. The caller holds h.mu.
func (h *History) add(e *state) {
	h.used = append(slices.DeleteFunc(h.used, func(used *state) bool { return used == e }), e)
	h.used = h.used[max(len(h.used)-maxHistory, 0):]
}

// appendUsed appends the endpoints that belong to pool. The caller holds h.mu.
func (h *History) appendUsed(used []*state, pool *baseline) []*state {
	for _, e := range h.used {
		if e.pool == pool {
			used = append(used, e)
		}
	}
	return used
}

// Merge adds the endpoints of other to h.
func (h *History) Merge(other *History) {
	other.mu.Lock()
	used := slices.Clone(other.used)
	other.mu.Unlock()

	h.mu.Lock()
	defer h.mu.Unlock()
	for _, e := range used {
		h.add(e)
	}
}

// ClearHistory removes the pool's endpoints from history, which may be nil. Call it after a
// success, so that later calls with the same context are not treated as retries.
func (p *Pool[E]) ClearHistory(history *History) {
	if history == nil {
		return
	}
	history.mu.Lock()
	defer history.mu.Unlock()
	history.used = slices.DeleteFunc(history.used, func(e *state) bool { return e.pool == &p.baseline })
}

// HasEndpointOutside reports whether the pool has an endpoint that is not in history.
func (p *Pool[E]) HasEndpointOutside(history *History) bool {
	history.mu.Lock()
	defer history.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.all, func(e *endpoint[E]) bool { return !slices.Contains(history.used, &e.state) })
}

type historyKey struct{}

// A historyContext carries a History in one allocation.
type historyContext struct {
	context.Context
	history History
}

func (c *historyContext) Value(key any) any {
	if key == (historyKey{}) {
		return &c.history
	}
	return c.Context.Value(key)
}

// GetHistory returns the History of ctx, or nil.
func GetHistory(ctx context.Context) *History {
	history, _ := ctx.Value(historyKey{}).(*History)
	return history
}

// WithHistory returns ctx if it has a History, and otherwise a child with an empty one.
func WithHistory(ctx context.Context) context.Context {
	if GetHistory(ctx) != nil {
		return ctx
	}
	return &historyContext{Context: ctx}
}

package retry

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/retry/retry/internal/localbreaker"
	"github.com/retry/retry/internal/lru"
)

const defaultMaxKeys = 10_000

// A Group has a [Breaker] for each key, such as a host or a tenant, in bounded
// memory. The zero value is ready for use, and safe for concurrent use.
type Group struct {
	// New builds the breaker for a key, at its first use and again after an eviction.
	// It may call Get for other keys, but not in a cycle. The default is a zero
	// Breaker named key.
	New func(key string) *Breaker
	// MaxKeys is how many breakers are kept. The default is 10,000. A full group evicts
	// the least recently used breaker for each new key. One that another depends on, or
	// that was open in the last 10 minutes, is evicted last. One whose mode has changed
	// since New built it is never evicted. Above 128 keys the order can be approximate,
	// so that Get never stalls.
	MaxKeys int
	// Keep reports whether the breaker for a key must never be evicted. It must
	// not call the Group. Nil keeps none.
	Keep func(key string) bool

	table    lru.Table[groupEntry]
	evicting sync.Map // from key to the *Breaker whose hook is receiving BreakerDropped
}

type groupEntry struct {
	key         string
	breaker     *Breaker
	initialMode Mode // when New returned
}

// Get returns the breaker for key. For a known key it takes no lock. Call it
// for each use, since that is how the group tracks which breakers are idle.
func (g *Group) Get(key string) *Breaker {
	if e := g.table.Find(key); e != nil {
		return e.breaker
	}
	return g.addBreaker(key)
}

// All yields the keys and their breakers, in no particular order.
func (g *Group) All() iter.Seq2[string, *Breaker] {
	return func(yield func(string, *Breaker) bool) {
		for key, e := range g.table.All() {
			if !yield(key, e.breaker) {
				return
			}
		}
	}
}

func (g *Group) addBreaker(key string) *Breaker {
	checkField("Group.MaxKeys", g.MaxKeys)
	// A hook may Get the key that is being evicted. Adding it again would evict
	// another, in an infinite loop.
	if b, ok := g.evicting.Load(key); ok {
		return b.(*Breaker)
	}
	e, evicted := g.table.Add(key, cmp.Or(g.MaxKeys, defaultMaxKeys), g.buildEntry, g.rankEntry)
	for _, old := range evicted {
		g.evictEntry(old)
	}
	e.breaker.markInserted()
	return e.breaker
}

func (g *Group) buildEntry(key string) *groupEntry {
	newBreaker := g.New
	if newBreaker == nil {
		newBreaker = func(key string) *Breaker { return &Breaker{Name: key} }
	}
	b := newBreaker(key)
	if b == nil {
		panicInvalidArgument("it returned nil", "Group.New", strconv.Quote(key))
	}
	b.isInGroup.Store(true)
	return &groupEntry{key: key, breaker: b, initialMode: b.loadMode()}
}

// rankEntry ranks a breaker by the state that its eviction would lose. A dependency is
// in use, even if nothing calls Get for it.
func (g *Group) rankEntry(e *groupEntry) int {
	switch {
	case e.breaker.loadMode() != e.initialMode || g.Keep != nil && g.Keep(e.key):
		return lru.Pinned
	case e.breaker.dependentCount.Load() > 0 || e.breaker.isRecentlyOpen():
		return 1
	default:
		return 0
	}
}

func (g *Group) evictEntry(e *groupEntry) {
	g.evicting.Store(e.key, e.breaker)
	defer g.evicting.Delete(e.key)
	ctx, b := context.Background(), e.breaker
	b.local.Update(ctx, func(c *localbreaker.Core) {
		b.isEvicted.Store(true)
		b.countDependencies(nil)
		b.postEvent(ctx, c, BreakerDropped)
	})
}

// markInserted records that a Group's New has returned b, which it may have evicted before.
func (b *Breaker) markInserted() {
	wasEvicted := b.isEvicted.Swap(false)
	b.local.Inspect(func(*localbreaker.Core) {
		if s := b.settings.Load(); s != nil {
			b.countDependencies(s.dependsOn)
		} else if !slices.Contains(b.DependsOn, nil) { // otherwise the first use panics
			b.countDependencies(slices.Clone(b.DependsOn))
		}
	})
	if ctx := context.Background(); wasEvicted && b.settings.Load() != nil {
		b.local.Update(ctx, func(c *localbreaker.Core) { b.postEvent(ctx, c, BreakerStarted) })
	}
}

// countDependencies adds b to the dependentCount of each of dependencies, in place of
// the previous list. The lock must be held.
func (b *Breaker) countDependencies(dependencies []*Breaker) {
	for _, d := range dependencies {
		d.dependentCount.Add(1)
	}
	for _, d := range b.countedDependencies {
		d.dependentCount.Add(-1)
	}
	b.countedDependencies = dependencies
}

// isRecentlyOpen reports whether b is not closed, and was active or in its cooldown
// recently. Without that limit, unused open breakers would fill the group.
func (b *Breaker) isRecentlyOpen() (isOpen bool) {
	const maxIdleTime = 10 * time.Minute
	b.local.Inspect(func(c *localbreaker.Core) {
		isOpen = !c.Circuit.IsClosed() && c.Now()-max(c.Circuit.Until, c.Circuit.Last) <= maxIdleTime
	})
	return isOpen
}

// Budgets has a [Budget] for each key, such as each target of a client, in
// bounded memory: past 10,000 keys the least recently used is evicted. The zero value
// is ready for use, and safe for concurrent use.
type Budgets struct {
	// New builds the budget for a key. The default is a zero Budget.
	New func(key string) *Budget

	table lru.Table[Budget]
}

// Get returns the budget for key. For a known key it takes no lock.
func (s *Budgets) Get(key string) *Budget {
	if b := s.table.Find(key); b != nil {
		return b
	}
	build := s.New
	if build == nil {
		build = func(string) *Budget { return new(Budget) }
	}
	b, _ := s.table.Add(key, defaultMaxKeys, build, nil)
	return b
}

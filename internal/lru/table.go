// Package lru is a bounded map from strings to values that are built on first use.
// A lookup takes no lock, and an insertion does a bounded amount of work.
//
// A lookup only stores a timestamp in its entry. The eviction order is a min-heap of
// cached priorities, which an eviction refreshes from the top until it finds one
// that is current. If that takes too many steps, it evicts the best of a random
// sample instead.
package lru

import (
	"cmp"
	"container/heap"
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// Pinned is the rank of a value that is never evicted.
const Pinned = math.MaxInt

// These bound the work of one insertion.
const (
	maxEvictions = 2   // more than 1, so that a table over its limit shrinks
	maxRefreshes = 128 // from the top of the heap, per eviction
	sampleSize   = 64  // once maxRefreshes is reached
	scanLength   = 4   // entries checked per eviction for a rank that has fallen
)

// A Table is ready for use as its zero value, and safe for concurrent use.
type Table[V any] struct {
	entries sync.Map      // from string to *entry[V]
	clock   atomic.Uint64 // advances for each new key

	mu        sync.Mutex // held to add or remove an entry
	queue     evictionQueue[V]
	newest    *entry[V] // nil once it is evicted
	scanIndex int
}

type entry[V any] struct {
	key     string
	value   atomic.Pointer[V] // nil until it is built
	lastUse atomic.Uint64     // on the table's clock
	buildMu sync.Mutex

	// The table's mutex guards these.
	cached priority
	index  int // in the queue
}

// The entry with the lowest priority is evicted first.
type priority struct {
	rank    int
	lastUse uint64
}

func (p priority) isLess(other priority) bool {
	return p.rank < other.rank || p.rank == other.rank && p.lastUse < other.lastUse
}

// Find returns the value of key, or nil.
func (t *Table[V]) Find(key string) *V {
	found, ok := t.entries.Load(key)
	if !ok {
		return nil
	}
	e, now := found.(*entry[V]), t.clock.Load()
	if e.lastUse.Load() != now { // a redundant write would slow down other readers
		e.lastUse.Store(now)
	}
	return e.value.Load()
}

// Add returns the value of key, and calls build if there is none. It calls build
// once per key, and build may use the table for other keys.
//
// A table that has limit keys first evicts the least recently used value of the
// lowest rank, and returns it in evicted. A rank is 0 or more, and may change at
// any time. With a nil rank, all are 0. Only Pinned values can exceed limit.
func (t *Table[V]) Add(key string, limit int, build func(key string) *V, rank func(*V) int) (value *V, evicted []*V) {
	e, evicted := t.insertEntry(key, limit, rank)
	e.buildMu.Lock()
	defer e.buildMu.Unlock()
	if e.value.Load() == nil {
		e.value.Store(build(e.key))
	}
	return e.value.Load(), evicted
}

func (t *Table[V]) insertEntry(key string, limit int, rank func(*V) int) (e *entry[V], evicted []*V) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if found, ok := t.entries.Load(key); ok {
		return found.(*entry[V]), nil
	}
	for range min(len(t.queue)+1-max(limit, 1), maxEvictions) {
		victim := t.selectVictim(rank)
		if victim.cached.rank == Pinned {
			break
		}
		heap.Remove(&t.queue, victim.index)
		t.entries.Delete(victim.key)
		if victim == t.newest {
			t.newest = nil
		}
		if v := victim.value.Load(); v != nil {
			evicted = append(evicted, v)
		}
	}
	e = &entry[V]{key: strings.Clone(key)} // key may be a substring of a large string
	// The new key is newer than every use so far, and older than the next.
	e.cached.lastUse = t.clock.Add(2) - 1
	e.lastUse.Store(e.cached.lastUse)
	heap.Push(&t.queue, e)
	t.entries.Store(e.key, e)
	t.newest = e
	return e, evicted
}

// selectVictim returns the entry to evict, with its cached priority refreshed.
func (t *Table[V]) selectVictim(rank func(*V) int) *entry[V] {
	// An entry whose rank has fallen would never reach the top of the heap by itself.
	for range scanLength {
		t.scanIndex = (t.scanIndex + 1) % len(t.queue)
		if e := t.queue[t.scanIndex]; e.cached.rank > 0 {
			t.refreshPriority(e, rank)
		}
	}
	for range maxRefreshes {
		top := t.queue[0]
		if t.refreshPriority(top, rank); top.index == 0 {
			return top
		}
	}
	victim := cmp.Or(t.newest, t.queue[0]) // the likeliest to have rank 0, if few do
	t.refreshPriority(victim, rank)
	for range sampleSize {
		e := t.queue[rand.N(len(t.queue))]
		if t.refreshPriority(e, rank); e.cached.isLess(victim.cached) {
			victim = e
		}
	}
	return victim
}

func (t *Table[V]) refreshPriority(e *entry[V], rank func(*V) int) {
	e.cached = priority{lastUse: e.lastUse.Load()}
	if v := e.value.Load(); v != nil && rank != nil {
		e.cached.rank = rank(v)
	}
	heap.Fix(&t.queue, e.index)
}

// All yields each key with its value, in no particular order.
func (t *Table[V]) All() iter.Seq2[string, *V] {
	return func(yield func(string, *V) bool) {
		for _, found := range t.entries.Range {
			e := found.(*entry[V])
			if v := e.value.Load(); v != nil && !yield(e.key, v) {
				return
			}
		}
	}
}

// An evictionQueue implements heap.Interface, ordered by cached priority.
type evictionQueue[V any] []*entry[V]

func (q *evictionQueue[V]) Len() int { return len(*q) }

func (q *evictionQueue[V]) Less(i, j int) bool { return (*q)[i].cached.isLess((*q)[j].cached) }

func (q *evictionQueue[V]) Swap(i, j int) {
	entries := *q
	entries[i], entries[j] = entries[j], entries[i]
	entries[i].index, entries[j].index = i, j
}

func (q *evictionQueue[V]) Push(x any) {
	e := x.(*entry[V])
	e.index = len(*q)
	*q = append(*q, e)
}

func (q *evictionQueue[V]) Pop() any {
	last := len(*q) - 1
	e := (*q)[last]
	*q = slices.Delete(*q, last, last+1)
	return e
}

package retryotel

import (
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"weak"
)

// A weakRegistry holds named values without keeping them alive. A value leaves
// the registry when it is removed or garbage collected. The zero value is empty.
type weakRegistry[T any] struct {
	mu         sync.Mutex
	entries    map[registryKey[T]]registryEntry
	addedCount uint64 // how many entries there have been
}

type registryKey[T any] struct {
	name  string // sanitized
	value weak.Pointer[T]
}

type registryEntry struct {
	order       uint64 // a later entry has a higher one
	hasPriority bool   // it is listed ahead of the others
	cleanup     runtime.Cleanup
}

// add registers value. If it is there already, only hasPriority is updated.
func (w *weakRegistry[T]) add(name string, value *T, hasPriority bool) {
	if value == nil {
		return
	}
	key := registryKey[T]{sanitizeName(name), weak.Make(value)}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.entries == nil {
		w.entries = map[registryKey[T]]registryEntry{}
	}
	e, known := w.entries[key]
	if !known {
		w.addedCount++
		e.order = w.addedCount
		e.cleanup = runtime.AddCleanup(value, w.removeKey, key)
	}
	e.hasPriority = hasPriority
	w.entries[key] = e
}

func (w *weakRegistry[T]) remove(name string, value *T) {
	w.removeKey(registryKey[T]{sanitizeName(name), weak.Make(value)})
}

func (w *weakRegistry[T]) removeKey(key registryKey[T]) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.entries[key].cleanup.Stop()
	delete(w.entries, key)
}

// update sets hasPriority for a registered value, and adds none.
func (w *weakRegistry[T]) update(name string, value *T, hasPriority bool) {
	key := registryKey[T]{sanitizeName(name), weak.Make(value)}
	w.mu.Lock()
	defer w.mu.Unlock()
	if e, known := w.entries[key]; known {
		e.hasPriority = hasPriority
		w.entries[key] = e
	}
}

type namedValue[T any] struct {
	name  string
	value *T
	registryEntry
}

// listValues returns the newest value of each name. An older one has usually been
// replaced, as when a registry is rebuilt, and is waiting to be collected. The
// values with hasPriority come first, and then the order is by name.
func (w *weakRegistry[T]) listValues() []namedValue[T] {
	newest := map[string]namedValue[T]{}
	w.mu.Lock()
	for key, e := range w.entries {
		if value := key.value.Value(); value != nil && e.order > newest[key.name].order {
			newest[key.name] = namedValue[T]{key.name, value, e}
		}
	}
	w.mu.Unlock()
	return slices.SortedFunc(maps.Values(newest), func(a, b namedValue[T]) int {
		switch {
		case a.hasPriority == b.hasPriority:
			return strings.Compare(a.name, b.name)
		case a.hasPriority:
			return -1
		default:
			return 1
		}
	})
}

package retryconfig

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/retry/retry"
)

// Options are the settings that a file can't hold.
type Options struct {
	// Stores are the stores that a breaker's "store" key may name.
	Stores map[string]retry.Store
	// IsFailure reports whether an error is a failure of the service. It becomes the
	// IsFailure of every breaker. Set it so that an error such as "not found"
	// doesn't open one. If it is nil, the default rules of [retry.Breaker] apply.
	IsFailure func(service string, err error) bool
	// OnEvent is the hook of every policy and breaker. It may call any method of
	// the registry except Update. Build doesn't call it. At the registry's first
	// use it gets a BreakerStarted for each service in the file, so that a gauge
	// can show the breakers before their first calls.
	OnEvent func(context.Context, retry.Event)
}

// A Registry provides the policy and the breaker for each service. Ask it on
// every call, so that each call follows the latest [Registry.Update]. It is safe
// for concurrent use.
//
// All spellings of one HTTP origin, such as "HTTP://API.test:80/" and
// "http://api.test", name the same service. Any other name must match exactly.
type Registry struct {
	options  Options
	file     atomic.Pointer[File]
	states   sync.Map    // from a name to its *serviceState
	breakers retry.Group // decides when a name that isn't in the file is dropped

	hasEmittedStartedEvents atomic.Bool

	mu       sync.Mutex // held to change file or states, so that no state misses an update
	updateMu sync.Mutex // held for a whole Update
}

// Build returns a registry with breakers, budgets, throttles and limiters of its
// own. It fails if the file names a store that isn't in the options.
func (f File) Build(options Options) (*Registry, error) {
	if err := f.checkStores(options.Stores); err != nil {
		return nil, err
	}
	options.Stores = maps.Clone(options.Stores)
	r := &Registry{options: options}
	r.breakers.New = r.newBreaker
	r.breakers.Keep = r.isListed
	r.breakers.MaxKeys = max(10_000, 2*len(f.services)) // names outside a large file still fit
	r.installFile(&f)
	return r, nil
}

// Update applies all of f, or returns an error and changes nothing. It fails if
// f names a store that wasn't in the options.
//
// Breakers take their new settings, including those that were fetched earlier.
// They keep their state, their mode and the counts that still apply. Budgets,
// throttles and limiters keep their state. A run in progress finishes on its old policy.
func (r *Registry) Update(f File) error {
	if err := f.checkStores(r.options.Stores); err != nil {
		return err
	}
	r.updateMu.Lock()
	defer r.updateMu.Unlock()
	r.installFile(&f)
	r.reconfigure(&f)
	return nil
}

func (f *File) checkStores(stores map[string]retry.Store) error {
	for _, s := range f.listServices() {
		if s.store != "" && stores[s.store] == nil {
			return s.storeValue.errorf("unknown store %q; the program has %q", s.store, slices.Sorted(maps.Keys(stores)))
		}
	}
	return nil
}

// Policy returns the policy for name. All policies for one name share a budget,
// a throttle and a limiter, if the file gives it those. Set If on the result to
// choose which errors are retried.
//
// The result has no Breaker, since a caller that also uses [Registry.Breaker] or
// [Registry.Breakers] would count each attempt twice. To have [retry.Do] apply
// it, set Breaker on the result.
//
// Use this method as the PolicyFor of an HTTP or gRPC client.
func (r *Registry) Policy(name string) retry.Policy {
	r.emitStartedEvents()
	name = normalizeName(name)
	s := r.file.Load().findService(name)
	p := s.policy
	p.Name, p.OnEvent = name, r.options.OnEvent
	if !s.hasBudget && !s.hasThrottle && !s.hasLimiter {
		return p
	}
	st := r.getState(name)
	if s.hasBudget {
		p.Budget = st.budget
	}
	if s.hasThrottle {
		p.Throttle = &st.throttle
	}
	if s.hasLimiter {
		p.Limiter = st.limiter
	}
	return p
}

// Breaker returns the breaker for name, the same one each time.
//
// A name that isn't in the file gets a breaker at its first use. Past 10,000
// names, idle ones of those are dropped, as in a [retry.Group].
func (r *Registry) Breaker(name string) *retry.Breaker {
	return r.Breakers().Get(normalizeName(name))
}

// Breakers returns the breakers as a group keyed by name, for an HTTP or gRPC
// client. The group has every service in the file, even before its first call.
// Don't change the group's fields.
func (r *Registry) Breakers() *retry.Group {
	r.emitStartedEvents()
	return &r.breakers
}

// emitStartedEvents sends BreakerStarted, once, for the file's breakers that have
// not sent it. Build can't, since a hook may use the registry that Build has yet
// to return. The breakers stay unused, so none of them reads its store.
func (r *Registry) emitStartedEvents() {
	if r.options.OnEvent == nil || r.hasEmittedStartedEvents.Load() {
		return
	}
	isFirst := r.hasEmittedStartedEvents.CompareAndSwap(false, true)
	if !isFirst {
		return
	}
	for _, s := range r.file.Load().services {
		if st := r.findState(s.name); st != nil && !st.started.Load() {
			r.options.OnEvent(context.Background(), retry.Event{Kind: retry.BreakerStarted, Name: s.name, Breaker: st.breaker, To: retry.Closed})
		}
	}
}

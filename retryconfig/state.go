package retryconfig

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/retry/retry"
)

// A serviceState is what a Registry keeps for one name, through every update.
type serviceState struct {
	breaker  *retry.Breaker
	budget   *retry.Budget
	limiter  *retry.Limiter
	throttle retry.Throttle
	disabled bool        // by the latest file that was applied to it
	started  atomic.Bool // its breaker has sent BreakerStarted
}

// isListed reports whether the current file has name, in any spelling.
func (r *Registry) isListed(name string) bool {
	return r.file.Load().byName[normalizeName(name)] != nil
}

// findState returns the state of name, or nil.
func (r *Registry) findState(name string) *serviceState {
	found, _ := r.states.Load(name)
	st, _ := found.(*serviceState)
	return st
}

// getState returns the state of name, and marks the name as recently used in the group.
func (r *Registry) getState(name string) *serviceState {
	r.breakers.Get(name)
	if st := r.findState(name); st != nil {
		return st
	}
	// The group has dropped the name again already.
	s := r.file.Load().findService(name)
	return &serviceState{budget: s.newBudget(), limiter: s.newLimiter()}
}

// newBreaker is the group's New. A name that isn't in the file always gets a new
// state, since any that it has is about to be removed.
func (r *Registry) newBreaker(name string) *retry.Breaker {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isListed(name) {
		return r.findState(normalizeName(name)).breaker
	}
	return r.addState(name, r.file.Load()).breaker
}

// removeState removes a state whose breaker the group has dropped.
func (r *Registry) removeState(name string, st *serviceState) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.isListed(name) {
		r.states.CompareAndDelete(name, st)
	}
}

// installFile makes f the current file, and gives each of its services a state and
// an entry in the group. Existing states still have their old settings.
func (r *Registry) installFile(f *File) {
	r.mu.Lock()
	for _, s := range f.services {
		r.addStateIfMissing(s.name, f)
	}
	r.file.Store(f)
	r.mu.Unlock()

	for _, s := range f.services {
		r.breakers.Get(s.name)
	}
}

func (r *Registry) addStateIfMissing(name string, f *File) {
	if r.findState(name) == nil {
		r.addState(name, f)
	}
}

// addState creates the state for name, and for the services that it depends on. The
// caller holds r.mu.
func (r *Registry) addState(name string, f *File) *serviceState {
	s := f.findService(normalizeName(name))
	for _, dependency := range s.dependsOn {
		r.addStateIfMissing(dependency, f)
	}
	st := &serviceState{budget: s.newBudget(), limiter: s.newLimiter(), disabled: f.isBreakerDisabled(s)}
	st.breaker = r.buildBreaker(st, name, s)
	if st.disabled {
		st.breaker.SetMode(retry.Disabled)
	}
	r.states.Store(name, st)
	return st
}

// reconfigure gives every state the settings in f, which is the current file.
func (r *Registry) reconfigure(f *File) {
	var modeChanges sync.WaitGroup // concurrent, since reading a mode may wait for a store
	defer modeChanges.Wait()
	for _, found := range r.states.Range {
		st := found.(*serviceState)
		name := st.breaker.Name
		s := f.findService(normalizeName(name))
		st.breaker.Reconfigure(r.buildBreaker(st, name, s))
		st.budget.Reconfigure(s.newBudget())
		st.limiter.Reconfigure(s.newLimiter())
		if st.disabled != f.isBreakerDisabled(s) {
			st.disabled = f.isBreakerDisabled(s)
			modeChanges.Go(st.updateMode)
		}
	}
}

// buildBreaker returns a new breaker with the settings of s, for st to use or to copy.
func (r *Registry) buildBreaker(st *serviceState, name string, s *service) *retry.Breaker {
	b := s.newBreaker(name)
	if s.store != "" && name != "" { // with no name there is nothing to share under
		b.Store = r.options.Stores[s.store]
	}
	for _, dependency := range s.dependsOn {
		b.DependsOn = append(b.DependsOn, r.findState(dependency).breaker)
	}
	if r.options.IsFailure != nil {
		b.IsFailure = func(err error) bool { return r.options.IsFailure(name, err) }
	}
	b.OnEvent = func(ctx context.Context, e retry.Event) {
		switch e.Kind {
		case retry.BreakerStarted:
			st.started.Store(true)
		case retry.BreakerDropped:
			r.removeState(name, st)
		}
		if r.options.OnEvent != nil {
			r.options.OnEvent(ctx, e)
		}
	}
	return b
}

// updateMode follows a change of st.disabled. It keeps a mode that an
// operator has set.
func (st *serviceState) updateMode() {
	mode := st.breaker.Stats().Mode
	switch {
	case st.disabled && mode == retry.Enforce:
		st.breaker.SetMode(retry.Disabled)
	case !st.disabled && mode == retry.Disabled:
		st.breaker.SetMode(retry.Enforce)
	}
}

// Package circuit is the state machine of a breaker. It has no clock, lock or
// goroutine, so the same code runs over a process's own state and over a
// stored copy.
package circuit

import (
	"math"
	"slices"
	"time"
)

// A Time is a Unix time in nanoseconds.
type Time = time.Duration

// Forever is the latest Time.
const Forever Time = math.MaxInt64

// Add returns t+d, and saturates.
func Add(t Time, d time.Duration) Time {
	if sum := t + d; d <= 0 || sum > t {
		return sum
	}
	return Forever
}

// A Rule defines when a closed breaker opens: when the window holds at least
// MinFailures and MinCalls, and failures make up at least Rate of the calls.
type Rule struct {
	Window
	MinFailures, MinCalls int
	Rate                  float64
}

// Trips reports whether a window with these counts meets the rule.
func (r *Rule) Trips(c Count) bool {
	return c.Failures >= int64(r.MinFailures) && c.Calls >= int64(r.MinCalls) &&
		float64(c.Failures)/float64(c.Calls) >= r.Rate
}

// Config is a breaker's settings, with the defaults filled in.
type Config struct {
	Rules        []Rule // any one of them opens it
	Cooldown     func(opening int) time.Duration
	Probes       int // successes that close it
	MaxLeases    int // probes at a time
	ProbeTimeout time.Duration
	ForgetAfter  time.Duration // 0 is never
}

// A Lease allows one probe.
type Lease struct {
	ID      uint32 `json:"id"`
	Expires Time   `json:"expires"`
}

// State is the complete state of a breaker. It is closed while Openings is 0.
// Otherwise it is open before Until and half-open from then on, so nothing has
// to happen for a cooldown to end.
//
// A method that takes a Config expects the state to have its counters; see CloneForConfig. One that
// takes the time expects Advance to have been called with it.
type State struct {
	// Epoch is the time of the last transition to open or closed. It increases with
	// each transition, so it identifies the transition and orders two copies.
	Epoch          Time            `json:"era"`
	Last           Time            `json:"last"` // the latest activity
	Until          Time            `json:"until"`
	Openings       int             `json:"openings"` // consecutive
	ProbeSuccesses int             `json:"passed"`   // probes that have succeeded
	Leases         []Lease         `json:"leases"`
	Counters       []WindowCounter `json:"tallies"` // one for each rule
	IsManual       bool            `json:"-"`       // it is within a cooldown that OpenFor set

	expiryCount uint64 // how often ForgetAfter has emptied it, for Merge
}

// New returns the state of a breaker with no counts.
func New(c *Config) State { return new(State).CloneForConfig(c) }

// CloneForConfig returns a copy of s with a counter for each of c's rules. It keeps the counts
// of the windows that s has too.
func (s *State) CloneForConfig(c *Config) State {
	clone := *s
	clone.Leases, clone.Counters = slices.Clone(s.Leases), make([]WindowCounter, len(c.Rules))
	for i, rule := range c.Rules {
		clone.Counters[i].copyFrom(findCounter(s.Counters, rule.Window))
	}
	return clone
}

// Clone returns a copy that shares no memory with s.
func (s *State) Clone() (clone State) {
	clone.CopyFrom(s)
	return clone
}

// CopyFrom makes s a copy of other. It reuses the memory that s has.
func (s *State) CopyFrom(other *State) {
	leases, counters := s.Leases[:0], s.Counters
	leases = append(leases, other.Leases...)
	if len(counters) != len(other.Counters) {
		counters = make([]WindowCounter, len(other.Counters))
	}
	for i := range counters {
		counters[i].copyFrom(&other.Counters[i])
	}
	*s = *other
	s.Leases, s.Counters = leases, counters
}

// IsClosed reports whether the breaker is closed.
func (s *State) IsClosed() bool { return s.Openings == 0 }

// IsInCooldown reports whether s is open and within its cooldown.
func (s *State) IsInCooldown(now Time) bool { return !s.IsClosed() && now < s.Until }

// Advance applies the expiries up to now. The result depends on s and now alone,
// so copies that agreed still agree.
func (s *State) Advance(c *Config, now Time) {
	s.IsManual = s.IsManual && s.IsInCooldown(now)
	for _, l := range slices.Backward(s.Leases) {
		if now >= l.Expires {
			s.ReleaseLease(l.Expires, l.ID)
		}
	}
	if c.ForgetAfter > 0 && len(s.Leases) == 0 && now-max(s.Last, s.Until) >= c.ForgetAfter {
		s.expire()
	}
	for i := range s.Counters {
		s.Counters[i].advance(now)
	}
}

func (s *State) expire() {
	if !s.IsClosed() {
		*s = State{Counters: s.Counters, expiryCount: s.expiryCount + 1}
	} else if s.hasCounts() {
		s.expiryCount++
		s.ClearCounts()
	}
}

func (s *State) hasCounts() bool {
	return slices.ContainsFunc(s.Counters, func(t WindowCounter) bool { return t.Total().Calls > 0 })
}

// ClearCounts empties every window.
func (s *State) ClearCounts() {
	for i := range s.Counters {
		s.Counters[i].reset()
	}
}

// Count records the outcome of a call that a closed breaker admitted.
func (s *State) Count(c *Config, now Time, failed bool) {
	s.Last = now
	for i := range s.Counters {
		s.Counters[i].count(now, failed)
	}
	s.openIfTripped(c, now)
}

// IgnoresSuccess reports whether a success would leave the counts as they are.
func (s *State) IgnoresSuccess() bool {
	for i := range s.Counters {
		if t := &s.Counters[i]; !t.isConsecutive() || t.Buckets[0].Calls > 0 {
			return false
		}
	}
	return true
}

// DeferUntil returns the time before which successes can't open the breaker, and
// their exact time doesn't matter. A caller may count those on its own, and pass
// them to CountDeferred later. It is 0 if there is no such time.
func (s *State) DeferUntil(c *Config) Time {
	until := Forever
	for i := range s.Counters {
		until = min(until, s.deferUntil(c, &c.Rules[i], &s.Counters[i]))
	}
	return until
}

func (s *State) deferUntil(c *Config, rule *Rule, t *WindowCounter) Time {
	total := t.Total()
	switch {
	case t.isConsecutive():
		if total.Calls > 0 {
			return 0
		}
		return Forever
	case t.Last > 0:
		if rule.Trips(Count{int64(t.Last), total.Failures}) {
			return 0
		}
		if c.ForgetAfter == 0 {
			return Forever
		}
		// Deferred calls aren't activity, so the breaker may expire this much early.
		return Add(s.Last, c.ForgetAfter/1000)
	default:
		// Deferred calls aren't activity. That is harmless only if the window is much
		// shorter than ForgetAfter.
		expiresFirst := c.ForgetAfter > 0 && c.ForgetAfter/2 < t.Span
		next := Count{max(total.Calls+1, int64(rule.MinCalls)), total.Failures}
		if expiresFirst || t.Buckets[0].Calls == 0 || rule.Trips(next) {
			return 0
		}
		return Add(t.Start, t.getBucketWidth())
	}
}

// CountDeferred records successes from before DeferUntil. Call it before Advance.
func (s *State) CountDeferred(successes int64) {
	if !s.IsClosed() {
		return
	}
	for i := range s.Counters {
		s.Counters[i].countSuccesses(successes)
	}
}

// AcquireLease gives the probe id a lease, if the breaker is half-open and has one free.
func (s *State) AcquireLease(c *Config, now Time, id uint32) bool {
	return s.addLease(c, now, Lease{id, Add(now, c.ProbeTimeout)})
}

func (s *State) addLease(c *Config, now Time, l Lease) bool {
	// ProbeSuccesses can be too high for c.Probes if it was reached under other settings.
	if s.IsClosed() || s.IsInCooldown(now) || len(s.Leases) >= min(max(c.Probes-s.ProbeSuccesses, 1), c.MaxLeases) {
		return false
	}
	s.Last, s.Leases = now, append(s.Leases, l)
	return true
}

// HoldsLease reports whether the probe id has a lease.
func (s *State) HoldsLease(id uint32) bool {
	return slices.ContainsFunc(s.Leases, func(l Lease) bool { return l.ID == id })
}

// ReleaseLease frees the lease of the probe id, if it still has one. The breaker was
// not idle until the probe ended, whatever its outcome.
func (s *State) ReleaseLease(ended Time, id uint32) {
	if i := slices.IndexFunc(s.Leases, func(l Lease) bool { return l.ID == id }); i >= 0 {
		s.Last, s.Leases = max(s.Last, ended), slices.Delete(s.Leases, i, i+1)
	}
}

// RecordProbe records the outcome of a probe. It counts even if the probe has lost
// its lease, or a healthy service that is slow could never close the breaker.
func (s *State) RecordProbe(c *Config, now Time, failed bool) {
	if failed {
		s.open(c, now)
	} else {
		s.addProbeSuccesses(c, now, 1)
	}
}

func (s *State) addProbeSuccesses(c *Config, now Time, probes int) {
	s.Last = now
	s.ProbeSuccesses += probes
	if s.ProbeSuccesses >= c.Probes {
		s.Reset(now)
	}
}

// Reset closes the breaker and empties its counts.
func (s *State) Reset(now Time) {
	s.ClearCounts()
	*s = State{Epoch: max(now, Add(s.Epoch, 1)), Last: now, Counters: s.Counters, expiryCount: s.expiryCount}
}

// OpenFor opens the breaker manually, with d in place of any cooldown that it has.
func (s *State) OpenFor(now Time, d time.Duration) {
	openings := max(s.Openings, 1)
	s.Reset(now)
	s.Openings, s.Until, s.IsManual = openings, Add(now, d), d > 0
}

func (s *State) openIfTripped(c *Config, now Time) {
	for i := range c.Rules {
		if c.Rules[i].Trips(s.Counters[i].Total()) {
			s.open(c, now)
			return
		}
	}
}

func (s *State) open(c *Config, now Time) {
	opening := min(s.Openings, math.MaxInt32-1) + 1
	until := Add(now, c.Cooldown(opening))
	s.Reset(now)
	s.Openings, s.Until = opening, until
}

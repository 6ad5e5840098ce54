package balancing

import "time"

// A load tracks an endpoint's recent attempts in flight, in constant space. An attempt
// stops counting one to two horizons after its start, so a long poll or a call that
// never returns doesn't divert traffic permanently.
type load struct {
	// The attempts that started since periodStart, and in the horizon before it.
	current, previous attemptSet
	periodStart       time.Duration
}

type attemptSet struct {
	count    int
	startSum time.Duration // may overflow, which differences of sums tolerate
}

// advance starts a new period if the current one has ended.
func (l *load) advance(now time.Duration) {
	switch elapsed := now - l.periodStart; {
	case elapsed >= 2*horizon || elapsed < 0: // the clock is negative in a synctest bubble
		*l = load{periodStart: now}
	case elapsed >= horizon:
		*l = load{previous: l.current, periodStart: l.periodStart + horizon}
	}
}

// add counts an attempt that starts now.
func (l *load) add(now time.Duration) {
	l.advance(now)
	l.current.count++
	l.current.startSum += now
}

// remove ends an attempt that started at start.
func (l *load) remove(start time.Duration) {
	set := &l.current
	if start < l.periodStart {
		set = &l.previous
	}
	if start >= l.periodStart-horizon && set.count > 0 {
		set.count--
		set.startSum -= start
	}
}

// measure returns the number of recent attempts in flight, and the sum of their ages.
func (l *load) measure(now time.Duration) (count int, totalAge time.Duration) {
	l.advance(now)
	count = l.current.count + l.previous.count
	return count, time.Duration(count)*now - l.current.startSum - l.previous.startSum
}

package sharedstate

import (
	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/localbreaker"
)

// A syncState is the relation between the local breaker and the record. The package
// comment draws the transitions.
type syncState uint8

const (
	joining   syncState = iota // no sync has succeeded yet
	following                  // the local breaker has the state of the record
	tripped                    // it is open, because of the instance's own calls
	verifying                  // it is closed, and the record is open
	isolated                   // it ignores the record, and publishes nothing
	detached                   // it no longer uses this store
)

// isPublishing reports whether local changes are written to the record. An operator's
// command is written even by an isolated or observing instance.
func (l *Link) isPublishing(c *localbreaker.Core) bool {
	return l.state != detached && (l.precedence == circuit.LocalWins || l.state != isolated && !c.IsObserving())
}

func (l *Link) isSucceeding(c *localbreaker.Core) bool {
	return l.health.isSucceeding(c.Config(), &c.Circuit)
}

// predictShared returns the result of a sync, if no other instance has changed the
// record. The result is valid until the next call.
func (l *Link) predictShared(c *localbreaker.Core) *circuit.State {
	l.scratch.CopyFrom(&l.shared)
	l.scratch.Merge(c.Config(), c.Now(), &l.base, &c.Circuit, circuit.StoredWins)
	return &l.scratch
}

// wouldSyncOpen reports whether a sync would open the local breaker.
func (l *Link) wouldSyncOpen(c *localbreaker.Core) bool {
	if l.state == verifying {
		return !l.isSucceeding(c)
	}
	return l.shared.IsClosed() && !l.predictShared(c).IsClosed()
}

// reconcile makes the transition that follows a successful sync. It reports whether
// the local breaker has opened or closed in a way that the record does not have yet.
func (l *Link) reconcile(c *localbreaker.Core, result snapshot) (hasUnsent bool) {
	local, previous := &c.Circuit, l.shared
	l.snapshot = result
	l.Reconfigure(c)
	l.shared.AdvanceWithLocal(c.Config(), c.Now(), &l.base, local)
	l.base.AdvanceWithLocal(c.Config(), c.Now(), &l.base, local)
	isNewEpoch := l.shared.Epoch != l.base.Epoch
	if isNewEpoch {
		l.failedProbes = 0
	}
	hasMissedClose := !local.IsClosed() && hasClosedBetween(&previous, &l.shared)

	switch {
	case l.state != isolated && l.shared.AcceptsTransition(&l.base, local, l.precedence):
		hasUnsent = true
	case !isNewEpoch && (c.IsObserving() || l.state == isolated && !local.IsClosed()):
		// The local breaker continues on its own.
	case l.shared.IsClosed():
		l.followClosed(c, isNewEpoch)
	case hasMissedClose && l.health.status == unhealthy:
		l.isolate(c)
	case hasMissedClose && l.waiter.isStarved():
		l.closeLocal(c, l.shared.Epoch-1)
		l.state = verifying
	case local.IsClosed() && !l.shared.IsManual && l.isSucceeding(c):
		l.state = verifying
	default:
		hasUnsent = l.followOpen(c)
	}
	if l.state == joining || l.state == verifying && l.shared.IsClosed() {
		l.state = following
	}
	if l.state != verifying {
		l.health.trials = 0
	}
	return hasUnsent
}

// hasClosedBetween reports whether the record closed and opened again between two
// syncs. A failing instance that keeps restarting can reopen it faster than another
// instance makes calls.
func hasClosedBetween(previous, current *circuit.State) bool {
	return !current.IsClosed() && !current.IsManual &&
		current.Epoch != previous.Epoch && current.Openings <= previous.Openings
}

// followOpen copies the record's opening to the local breaker. It keeps the results
// of probes that ended during the sync, and reports whether they changed the state.
func (l *Link) followOpen(c *localbreaker.Core) (hasUnsent bool) {
	if l.state != tripped {
		l.state = following
	}
	c.Circuit.CopyFrom(l.predictShared(c))
	l.base = l.shared.Clone()
	return c.Circuit.Epoch != l.shared.Epoch
}

// followClosed makes the transition for a closed record.
func (l *Link) followClosed(c *localbreaker.Core, isNewEpoch bool) {
	local, epoch := &c.Circuit, l.shared.Epoch
	isFailing := l.state == tripped || l.health.status == unhealthy || l.health.failures >= failureThreshold
	// A probe or a Reset has closed the record, since this instance joined.
	hasRecovered := isNewEpoch && l.state != joining && !isOverruled(&l.shared)
	if hasRecovered && l.state == tripped && epoch >= local.Until {
		l.health.recordFalseOpening()
	}
	switch {
	case !local.IsClosed() && isFailing && isOverruled(&l.shared):
		l.isolate(c)
	case !local.IsClosed() || hasRecovered:
		l.closeLocal(c, epoch)
	case local.Epoch != l.base.Epoch: // it closed on its own, so all of its counts are unsent
		local.Epoch, l.base = epoch, newClosedState(c, epoch)
	default:
		local.Epoch, l.base.Epoch = epoch, epoch
	}
	// An unhealthy instance stays isolated even when it closes, until it has a success.
	// Otherwise it would reopen the record before the others have had theirs.
	if l.state = following; l.health.status == unhealthy {
		l.state = isolated
	}
}

// isolate leaves the local breaker open, with a cooldown of its own. Openings that it
// follows in the meantime do not postpone its probe.
func (l *Link) isolate(c *localbreaker.Core) {
	l.state, l.health.status = isolated, unhealthy
	l.base = newClosedState(c, l.shared.Epoch)
	l.isolationEnd = min(l.isolationEnd, c.Circuit.Until)
	c.Circuit.Until = l.isolationEnd
}

// closeLocal closes the local breaker after a recovery, and clears its counts. A
// starved instance is presumed healthy, so that it gets a call even if the record
// reopens at once.
func (l *Link) closeLocal(c *localbreaker.Core, epoch circuit.Time) {
	c.InvalidateTickets()
	c.Circuit, l.base = newClosedState(c, epoch), newClosedState(c, epoch)
	l.isolationEnd = circuit.Forever
	l.health.discardFailures()
	if l.waiter.isStarved() && l.health.status == untested {
		l.health.status = healthy
	}
}

func newClosedState(c *localbreaker.Core, epoch circuit.Time) circuit.State {
	s := circuit.New(c.Config())
	s.Epoch = epoch
	return s
}

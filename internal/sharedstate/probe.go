package sharedstate

import (
	"context"
	"time"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/localbreaker"
)

// A probe needs a lease from the record, and leases go to the first instance that
// asks. A busy failing instance would win them all, and keep the record open for
// ever. Two rules prevent that:
//   - An instance that may be at fault yields for the first part of the half-open
//     state. That lets short-lived programs probe.
//   - A starved instance reserves the next probe in the record. That works even if
//     the failing instance restarts, and so loses its history.
const (
	minYield, maxYield = 2 * syncInterval, 15 * time.Second

	// An instance is starved after this many rejections. Only the first call after
	// each sync is certain to be counted.
	starvationThreshold = 5
	// A reservation lasts for two of its holder's intervals between calls, within
	// these bounds.
	minReservation, maxReservation = 2 * syncInterval, 30 * time.Second
	// The longest wait wins the reservation. An instance that has ever succeeded adds
	// successBonus to its wait.
	successBonus = 5 * time.Minute
	// One opening in this many has no reservation, or failing instances could pass it
	// back and forth, and lock out short-lived programs.
	unreservedPeriod = 4
)

// probeState is the part of a Link that decides whether the instance may probe.
type probeState struct {
	waiter        waiter
	failedProbes  int // consecutive, with no probe of another instance between them
	pendingLeases []pendingLease
}

// A pendingLease was requested by a call that could not wait for the store's response.
// A later call uses it.
type pendingLease struct {
	probe   uint32
	request *syncRequest
}

// A waiter describes the rejections since the instance was last closed, or last
// failed a probe.
type waiter struct {
	rejections  int
	since       circuit.Time  // the first rejection, or the latest probe
	maxInterval time.Duration // between recent rejections
	bonus       time.Duration
}

func (w *waiter) isStarved() bool { return w.rejections >= starvationThreshold }

// admitWithLease admits or rejects a call under the lock. The local breaker grants a
// lease, and the sync revokes it if the record has none free.
func (l *Link) admitWithLease(ctx context.Context) (t localbreaker.Ticket, r *localbreaker.Rejection) {
	var request *syncRequest
	var leaseTime circuit.Time
	var mayProbeUnconfirmed bool
	l.update(ctx, func(c *localbreaker.Core) {
		probe := l.takePendingLease(c)
		if probe == 0 && !l.mustYield(c) {
			probe = c.AcquireLease()
			if probe != 0 && l.isPublishing(c) {
				// Busy instances all ask at once, so they must wait for a working store. One
				// that was idle has just seen the lease free, and may never call again.
				leaseTime, mayProbeUnconfirmed = c.Now(), l.isStoreUnresponsive() || l.wasIdle
				request = l.requestSync()
			}
		}
		if t, r = c.Admit(probe); request == nil {
			l.recordCall(c, &t)
		}
	})
	if request == nil {
		return t, r
	}
	l.waitForSync(ctx, request)
	l.update(ctx, func(c *localbreaker.Core) {
		probe := t.Probe
		if c.Now()-leaseTime >= c.Config().ProbeTimeout && l.breaker.IsCurrent(t) {
			c.Circuit.AcquireLease(c.Config(), c.Now(), probe) // the lease expired during the wait
		}
		if !request.isDone && !mayProbeUnconfirmed {
			l.pendingLeases = append(l.pendingLeases, pendingLease{probe, request})
			probe = 0
		}
		t, r = c.Admit(probe)
		l.recordCall(c, &t)
	})
	return t, r
}

// recordCall records an admission or a rejection, and annotates its ticket.
func (l *Link) recordCall(c *localbreaker.Core, t *localbreaker.Ticket) {
	switch w := &l.waiter; {
	case t.Probe != 0:
		w.since = c.Now()
	case t.IsCounted || c.Mode() != localbreaker.Enforce:
		w.rejections = 0
	case w.rejections == 0:
		w.rejections, w.since, w.maxInterval = 1, c.Now(), 0
	default:
		w.rejections++
		if interval := time.Since(l.lastCall); interval > 0 {
			w.maxInterval = max(interval, w.maxInterval-w.maxInterval/8)
		}
	}
	l.lastCall, l.wasIdle = time.Now(), false
	if t.IsTrial = t.IsCounted && l.state == verifying; t.IsTrial {
		l.health.startTrial()
	}
}

// recordProbe records the counted outcome of one of the instance's own probes.
func (l *Link) recordProbe(c *localbreaker.Core, outcome localbreaker.Outcome) {
	l.isolationEnd = circuit.Forever
	if outcome == localbreaker.Success {
		l.waiter.since = 0 // the highest priority for the remaining probes
		return
	}
	l.waiter.rejections = 0
	if l.isPublishing(c) {
		l.failedProbes++
	}
}

// mustYield reports whether the instance leaves the probes to others for now.
func (l *Link) mustYield(c *localbreaker.Core) bool {
	if !l.isPublishing(c) || l.storeErr != nil {
		return false
	}
	if c.Now() < l.reservation.expires {
		return !l.reservation.isHeldBy(l.client.token)
	}
	// The period grows with the cooldown, so that instances that seldom call can use it.
	period := min(max((c.Circuit.Until-c.Circuit.Epoch)/4, minYield), maxYield)
	var delay time.Duration
	if l.health.status == unhealthy {
		delay += period
	}
	// An instance that was busy when the cooldown ended would be the first to ask again.
	wasBusy := c.TimeOf(c.Circuit.Until).Sub(l.lastWakeup) > syncInterval
	if l.writerCount > 1 && (l.failedProbes >= 2 || l.failedProbes == 1 && wasBusy) {
		delay += period
	}
	return c.Now()-c.Circuit.Until < delay
}

// computeReservation returns the reservation that the next sync asks for. It is zero
// unless the instance is starved, and its next call may come after the cooldown.
func (l *Link) computeReservation(c *localbreaker.Core) reservation {
	w, shared, now := &l.waiter, &l.shared, c.Now()
	duration := min(minReservation+2*w.maxInterval, maxReservation)
	if !w.isStarved() || !l.isPublishing(c) || time.Since(l.lastCall) > duration {
		return reservation{}
	}
	// Since the wait began, another instance's probe has either failed or hung.
	hasFailed := w.since < shared.Epoch && shared.Openings%unreservedPeriod != 1
	hasHung := now-max(w.since, shared.Until) >= c.Config().ProbeTimeout
	if !hasFailed && !hasHung {
		return reservation{}
	}
	wait := now - w.since
	if l.health.status != unhealthy {
		wait += w.bonus
	}
	return newReservation(l.client.token, wait, now+duration)
}

// takePendingLease returns a pending lease that the store has granted, or 0.
func (l *Link) takePendingLease(c *localbreaker.Core) (probe uint32) {
	for len(l.pendingLeases) > 0 && c.State() == localbreaker.HalfOpen {
		first := l.pendingLeases[0]
		if !first.request.isDone && time.Since(first.request.startTime) < syncInterval {
			break
		}
		l.pendingLeases = l.pendingLeases[1:]
		if c.Circuit.HoldsLease(first.probe) {
			return first.probe
		}
	}
	return 0
}

package sharedstate

import (
	"cmp"
	"context"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/localbreaker"
)

// A Store has the methods of a retry.Store.
type Store interface {
	Get(ctx context.Context, key string) ([]byte, error)
	CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error)
}

// AdaptConfig returns config with the defaults and limits of a shared breaker.
func AdaptConfig(config circuit.Config) circuit.Config {
	config.ForgetAfter = cmp.Or(config.ForgetAfter, 14*24*time.Hour)
	config.MaxLeases = min(config.MaxLeases, MaxLeases)
	return config
}

// A Link connects a local breaker to a record. It is safe for concurrent use.
type Link struct {
	breaker  *localbreaker.Breaker
	name     string
	onError  func(context.Context, error)
	client   recordClient  // owned by the running sync
	fastPath atomic.Uint32 // what may bypass the link

	// The breaker's lock guards the rest.
	state  syncState
	health health
	snapshot
	scheduler
	probeState
	scratch      circuit.State // memory for predictShared
	isolationEnd circuit.Time  // when an unhealthy instance's own cooldown ends, or Forever

	// These are for the next sync.
	precedence     circuit.Precedence // of an unsent transition
	overruledEpoch circuit.Time       // of the opening during which a trial has succeeded
}

// The values of Link.fastPath.
const (
	bypassNothing = iota
	bypassAdmit
	bypassAdmitAndSuccess
)

// Join returns a link for b, and must be called within b.Update. onError receives the
// store's errors, in order with the breaker's events.
func Join(b *localbreaker.Breaker, c *localbreaker.Core, name string, store Store, onError func(context.Context, error)) *Link {
	origin, joinTime := c.Now(), c.TimeOf(c.Now())
	l := &Link{breaker: b, name: name, onError: onError, isolationEnd: circuit.Forever, client: recordClient{
		store: store, key: Key(name), token: newReservationToken(),
		clock: func() circuit.Time { return origin + time.Since(joinTime) },
	}}
	// The breaker may have been in use before it was given this store.
	if c.Circuit.IsClosed() {
		l.base.Epoch = c.Circuit.Epoch
	} else {
		l.state, l.precedence = tripped, circuit.LaterWins
	}
	l.Reconfigure(c)
	l.client.base = l.base.Clone()
	return l
}

// UsesStore reports whether store is comparable, and equal to the link's.
func (l *Link) UsesStore(store Store) bool {
	return reflect.ValueOf(store).Comparable() && l.client.store == store
}

// Reconfigure applies a change of the breaker's settings, within the same Update.
func (l *Link) Reconfigure(c *localbreaker.Core) {
	l.shared, l.base = l.shared.CloneForConfig(c.Config()), l.base.CloneForConfig(c.Config())
}

// Leave stops the link from changing its breaker or its store, and discards unsent
// counts. It must be called within the breaker's Update.
func (l *Link) Leave() { l.state = detached }

// update wraps the breaker's Update, for all access to the link.
func (l *Link) update(ctx context.Context, change func(*localbreaker.Core)) {
	l.breaker.Update(ctx, func(c *localbreaker.Core) { l.apply(c, change) })
}

func (l *Link) apply(c *localbreaker.Core, change func(*localbreaker.Core)) {
	if l.state == tripped && c.Circuit.IsClosed() {
		l.state = following
	}
	change(c)
	// The link sees at least the first call and the first success after each sync.
	switch {
	case !l.isFresh() || l.state == verifying || l.lastCall.Before(l.lastSync):
		l.fastPath.Store(bypassNothing)
	case l.batchSuccesses == 0 || l.health.failures > 0:
		l.fastPath.Store(bypassAdmit)
	default:
		l.fastPath.Store(bypassAdmitAndSuccess)
	}
}

// Admit wraps the breaker's Admit. An idle instance first waits for a sync.
func (l *Link) Admit(ctx context.Context) (localbreaker.Ticket, *localbreaker.Rejection) {
	if l.fastPath.Load() >= bypassAdmit || l.breaker.Mode() == localbreaker.ForceOpen {
		if t, ok := l.breaker.TryAdmit(); ok {
			return t, nil
		}
		if r := l.breaker.LoadRejection(); r != nil {
			return localbreaker.Ticket{}, r
		}
	}
	l.Refresh(ctx)
	return l.admitWithLease(ctx)
}

// Report wraps the breaker's Report. If the outcome cannot wait for the next batch,
// Report waits for it to be written. latency is 0 for a call that was not timed.
func (l *Link) Report(ctx context.Context, t localbreaker.Ticket, outcome localbreaker.Outcome, err error, latency time.Duration) {
	if outcome == localbreaker.Success && t.Probe == 0 && !t.IsTrial && l.fastPath.Load() == bypassAdmitAndSuccess {
		l.breaker.Report(ctx, t, outcome, err, latency)
		return
	}
	var write *syncRequest
	l.update(ctx, func(c *localbreaker.Core) { write = l.recordOutcome(c, t, outcome, err, latency) })
	if write == nil {
		return
	}
	// A call whose context has ended still has its outcome written. Any other call
	// needs its remaining time for its retries, or to read its response.
	if deadline.Ended(ctx) {
		ctx = context.WithoutCancel(ctx)
	}
	l.waitForSync(ctx, write)
}

// recordOutcome counts an outcome, and returns the sync to wait for, if any.
func (l *Link) recordOutcome(c *localbreaker.Core, t localbreaker.Ticket, outcome localbreaker.Outcome, err error, latency time.Duration) *syncRequest {
	epoch := c.Circuit.Epoch
	isCounted := c.Report(t, outcome, err)
	hasTransition := c.Circuit.Epoch != epoch
	if hasTransition && !c.Circuit.IsClosed() && l.state != isolated && l.state != detached {
		l.state = tripped
	}
	if isCounted || t.IsTrial {
		l.updateHealth(c, t, outcome, latency)
	}
	if isCounted && t.Probe != 0 {
		l.recordProbe(c, outcome)
	}
	if isCounted && outcome == localbreaker.Success {
		l.batchSuccesses++
	}
	switch {
	case !l.isPublishing(c):
	case t.Probe != 0 || hasTransition || isCounted && !l.hasSentOutcome:
		l.hasSentOutcome = true
		return l.requestSync()
	case l.storeErr != nil: // the rest can wait for a working store
	case l.mustOverrule():
		write := l.requestSync()
		if !c.Circuit.IsClosed() { // it opened during the trial, and the write will close it
			return write
		}
	case isCounted && outcome == localbreaker.Failure && l.wouldSyncOpen(c):
		return l.requestSync()
	}
	l.scheduleSync()
	return nil
}

func (l *Link) updateHealth(c *localbreaker.Core, t localbreaker.Ticket, outcome localbreaker.Outcome, latency time.Duration) {
	switch {
	case outcome == localbreaker.Success:
		l.health.recordSuccess(latency)
		l.failedProbes, l.waiter.bonus = 0, successBonus
		if t.IsTrial && l.state != tripped && l.isSucceeding(c) {
			l.overruledEpoch = l.shared.Epoch
		}
	case outcome == localbreaker.Failure:
		l.health.recordFailure()
	case t.IsTrial:
		l.health.cancelTrial()
	}
}

// mustOverrule reports whether a trial has succeeded during the record's opening.
func (l *Link) mustOverrule() bool { return !l.shared.IsClosed() && l.overruledEpoch == l.shared.Epoch }

// ApplyCommand makes an operator's transition, which takes precedence over the record.
func (l *Link) ApplyCommand(change func(*localbreaker.Core)) {
	ctx := context.Background()
	l.Refresh(ctx)
	var write *syncRequest
	l.update(ctx, func(c *localbreaker.Core) {
		change(c)
		if l.state != detached {
			l.state = following
		}
		l.precedence, l.overruledEpoch, l.isolationEnd = circuit.LocalWins, 0, circuit.Forever
		if l.health.discardFailures(); l.health.status == unhealthy {
			l.health.status = untested
		}
		write = l.requestSync()
	})
	l.waitForSync(ctx, write)
}

// Counts returns the shared counts for the first rule, or the local counts while the
// breaker and the record disagree. It must be called within the breaker's Update.
func (l *Link) Counts(c *localbreaker.Core) circuit.Count {
	if l.state != detached && l.state != isolated && c.Circuit.IsClosed() {
		if shared := l.predictShared(c); shared.IsClosed() {
			return shared.Counters[0].Total()
		}
	}
	return c.Circuit.Counters[0].Total()
}

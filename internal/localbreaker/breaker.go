// Package localbreaker is a breaker within one process. It adds a lock, a clock and
// events to the state machine of package circuit.
//
// Every change goes through [Breaker.Update], which ends by publishing a summary.
// Most calls are admitted or rejected from that summary, without the lock.
package localbreaker

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/circuit"
)

// A Breaker is safe for concurrent use. Only SetMode and Post may come before
// [Core.Configure].
type Breaker struct {
	// The summary.
	status     atomic.Uint32             // the flags, the mode and the generation
	rejection  atomic.Pointer[Rejection] // for every call, while it is valid
	deferUntil atomic.Int64              // since started; see circuit.State.DeferUntil

	started time.Time

	mu           sync.Mutex
	deferred     atomic.Int64 // successes counted without the lock, and not yet in core
	core         Core
	isDelivering bool
}

// The layout of Breaker.status.
const (
	flagClosed         = 1 << 0 // closed, and counting calls
	flagIgnoresSuccess = 1 << 1 // flagClosed, and a success would change nothing
	modeShift          = 2
	modeMask           = 3
	generationShift    = 4
)

// A Ticket ties the outcome of a call to the state that admitted it. The zero
// Ticket is for a call that isn't counted.
type Ticket struct {
	// Probe is the id of the call's lease, or 0 for an ordinary call.
	Probe      uint32
	generation uint32
	IsCounted  bool
	// IsTrial is set by package sharedstate, for a call that began while the record was open.
	IsTrial bool
}

// An Outcome is how a call ended.
type Outcome uint8

// The outcomes.
const (
	Success Outcome = iota
	Failure
	Excluded
)

// TryAdmit returns a ticket if the breaker is closed and counting calls. It takes no lock.
func (b *Breaker) TryAdmit() (t Ticket, ok bool) {
	status := b.status.Load()
	if status&flagClosed == 0 {
		return Ticket{}, false
	}
	return Ticket{generation: status >> generationShift, IsCounted: true}, true
}

// LoadRejection returns the rejection of every call while the breaker is open, or else nil.
// It takes no lock.
func (b *Breaker) LoadRejection() *Rejection {
	if r := b.rejection.Load(); r != nil && (r.Reason == Forced || time.Until(r.Until) > 0) {
		return r
	}
	return nil
}

// Admit admits or rejects a call. The Rejection is nil if the call may proceed.
func (b *Breaker) Admit(ctx context.Context) (t Ticket, r *Rejection) {
	if ticket, ok := b.TryAdmit(); ok {
		return ticket, nil
	}
	if cached := b.LoadRejection(); cached != nil {
		return Ticket{}, cached
	}
	b.Update(ctx, func(c *Core) { t, r = c.Admit(c.AcquireLease()) })
	return t, r
}

// Report records the outcome of a call, with the error of a failure. Only a shared
// breaker uses the call's latency.
func (b *Breaker) Report(ctx context.Context, t Ticket, outcome Outcome, err error, _ time.Duration) {
	if outcome == Success && b.IsCurrent(t) {
		if b.IgnoresSuccess() {
			return
		}
		if until := time.Duration(b.deferUntil.Load()); until == circuit.Forever || b.readClock() < until {
			b.deferred.Add(1)
			return
		}
	}
	b.Update(ctx, func(c *Core) { c.Report(t, outcome, err) })
}

// IgnoresSuccess reports whether a success would change nothing.
func (b *Breaker) IgnoresSuccess() bool { return b.status.Load()&flagIgnoresSuccess != 0 }

// IsCurrent reports whether the state and the mode are those under which t was issued.
func (b *Breaker) IsCurrent(t Ticket) bool { return b.status.Load()>>generationShift == t.generation }

// Mode returns the mode. It takes no lock.
func (b *Breaker) Mode() Mode { return Mode(b.status.Load() >> modeShift & modeMask) }

// readClock returns the time since the first Update.
func (b *Breaker) readClock() time.Duration { return time.Since(b.started) }

// Update runs change under the lock, with the state brought up to now. It then
// delivers the events, which get ctx.
func (b *Breaker) Update(ctx context.Context, change func(*Core)) {
	hasEvents := b.Apply(ctx, change)
	if hasEvents {
		b.deliverEvents()
	}
}

// Inspect runs read under the lock. Unlike Update, it calls no hook. It may come
// before the first Update.
func (b *Breaker) Inspect(read func(*Core)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.started.IsZero() {
		b.core.elapsed = b.readClock()
	}
	read(&b.core)
}

// Apply is Update, but leaves the events for the next Update to deliver.
func (b *Breaker) Apply(ctx context.Context, change func(*Core)) (hasEvents bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := &b.core
	if b.started.IsZero() {
		b.started = time.Now()
		c.started, c.origin = b.started, circuit.Time(b.started.UnixNano())
	}
	c.elapsed = b.readClock()
	if b.deferred.Load() != 0 {
		successes := b.deferred.Swap(0)
		c.Circuit.CountDeferred(successes)
	}
	c.Circuit.Advance(&c.config, c.Now())
	c.detectTransitions(ctx)
	change(c)
	c.detectTransitions(ctx)
	b.publishStatus()
	return len(c.events) > 0
}

func (b *Breaker) publishStatus() {
	c := &b.core
	status := c.generation<<generationShift | uint32(c.mode)<<modeShift
	var deferUntil time.Duration
	var rejection *Rejection
	switch {
	case c.mode == ForceOpen, c.mode == Enforce && c.Circuit.IsInCooldown(c.Now()):
		rejection = c.buildRejection()
	case c.mode != Disabled && c.Circuit.IsClosed():
		status |= flagClosed
		if c.Circuit.IgnoresSuccess() {
			status |= flagIgnoresSuccess
		}
		deferUntil = c.Circuit.DeferUntil(&c.config)
		if deferUntil != circuit.Forever {
			deferUntil -= c.origin
		}
	}
	// A redundant store would invalidate the cache line for every reader.
	if b.deferUntil.Load() != int64(deferUntil) {
		b.deferUntil.Store(int64(deferUntil))
	}
	if b.rejection.Load() != rejection {
		b.rejection.Store(rejection)
	}
	if b.status.Load() != status {
		b.status.Store(status)
	}
}

// deliverEvents empties the queue of events, unless that is already being done: by
// another goroutine, or by this one, further up the stack in a hook.
func (b *Breaker) deliverEvents() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isDelivering {
		return
	}
	b.isDelivering = true
	defer func() { b.isDelivering = false }()
	for len(b.core.events) > 0 {
		next := b.core.events[0]
		b.core.events = b.core.events[1:]
		b.callUnlocked(next)
	}
	b.core.events = nil
}

func (b *Breaker) callUnlocked(hook func()) {
	b.mu.Unlock()
	defer b.mu.Lock() // also if the hook panics
	hook()
}

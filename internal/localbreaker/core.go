package localbreaker

import (
	"context"
	"math"
	"math/rand/v2"
	"time"

	"github.com/retry/retry/internal/circuit"
)

// A Core is the part of a Breaker that its lock guards.
type Core struct {
	// Circuit may be changed freely. The breaker detects when it opens or closes.
	Circuit circuit.State

	config      circuit.Config
	onChange    OnChange
	mode        Mode
	isObserving bool

	started time.Time
	origin  circuit.Time  // the circuit's time at started
	elapsed time.Duration // since started, read once for each Update

	// The generation goes up with each change of state or mode. The outcome of a
	// call from an earlier generation is dropped.
	generation    uint32
	epoch         circuit.Time // of Circuit, at the last detectTransitions
	wasOpen       bool         // Circuit wasn't closed, at the last detectTransitions
	reportedState State
	cause         error // the latest failure
	tripped       bool  // by cause, in this Update
	rejection     *Rejection
	events        []func()
}

// OnChange receives each change of state, in order and outside the lock. An
// opening comes with its cooldown, and with its cause if that is the call of ctx.
type OnChange func(ctx context.Context, from, to State, cooldown time.Duration, cause error)

// A Rejection describes why calls are rejected. One serves many calls, so it is read-only.
type Rejection struct {
	Reason Reason
	Until  time.Time // the end of the cooldown; zero if Forced or Probing
	Cause  error
}

// A Reason is the kind of a Rejection.
type Reason uint8

// The reasons.
const (
	Tripped     Reason = iota // by the calls that it counted
	ProbeFailed               // and so it opened again
	Manual                    // by OpenFor
	Remote                    // by another instance, with no local failure
	Probing                   // half-open, with no lease free
	Forced                    // by the mode
)

// Configure gives the breaker its settings, for the first time or again. It keeps
// the state, and the counts of the windows that remain. onChange may be nil.
func (c *Core) Configure(config circuit.Config, onChange OnChange) {
	c.config, c.onChange, c.rejection = config, onChange, nil
	c.Circuit = c.Circuit.CloneForConfig(&c.config)
}

// Config returns the settings. They must not be changed.
func (c *Core) Config() *circuit.Config { return &c.config }

// Now returns the time on the circuit's clock.
func (c *Core) Now() circuit.Time { return c.origin + c.elapsed }

// TimeOf converts a time on the circuit's clock to one on the process's.
func (c *Core) TimeOf(t circuit.Time) time.Time { return c.started.Add(t - c.origin) }

// AdvanceClock moves the circuit's clock forward.
func (c *Core) AdvanceClock(d time.Duration) { c.origin += d }

// Mode returns the mode.
func (c *Core) Mode() Mode { return c.mode }

// IsObserving reports whether the mode has been ObserveOnly since it was last Enforce.
func (c *Core) IsObserving() bool { return c.isObserving }

// SetMode changes the mode, and drops the outcomes of calls in flight.
func (c *Core) SetMode(mode Mode) {
	if c.mode != mode {
		c.mode, c.isObserving = mode, mode == ObserveOnly || c.isObserving && mode != Enforce
		c.InvalidateTickets()
	}
}

// Reset closes the breaker, and drops the outcomes of calls in flight.
func (c *Core) Reset() {
	c.Circuit.Reset(c.Now())
	c.InvalidateTickets()
}

// InvalidateTickets makes the breaker ignore the outcomes of the calls now in flight.
func (c *Core) InvalidateTickets() {
	c.generation = (c.generation + 1) & (math.MaxUint32 >> generationShift)
}

// State returns the state as callers see it.
func (c *Core) State() State {
	switch {
	case c.mode == ForceOpen:
		return Open
	case c.mode == Disabled || c.Circuit.IsClosed():
		return Closed
	case c.Circuit.IsInCooldown(c.Now()):
		return Open
	default:
		return HalfOpen
	}
}

// AcquireLease takes a lease for a probe, and returns its id. It returns 0 unless the
// breaker is half-open and has a lease free.
func (c *Core) AcquireLease() (probe uint32) {
	if c.State() != HalfOpen {
		return 0
	}
	probe = rand.Uint32() | 1
	isAcquired := c.Circuit.AcquireLease(&c.config, c.Now(), probe)
	if !isAcquired {
		return 0
	}
	return probe
}

// Admit admits or rejects a call that has the lease probe, or 0 for none. A call that
// passes only because of the mode isn't counted.
func (c *Core) Admit(probe uint32) (Ticket, *Rejection) {
	switch {
	case c.mode == Disabled:
		return Ticket{}, nil
	case c.mode == ForceOpen:
		return Ticket{}, c.buildRejection()
	case c.Circuit.IsClosed():
		return Ticket{generation: c.generation, IsCounted: true}, nil
	case c.Circuit.HoldsLease(probe):
		return Ticket{Probe: probe, generation: c.generation, IsCounted: true}, nil
	case c.mode == ObserveOnly:
		return Ticket{}, nil
	default:
		return Ticket{}, c.buildRejection()
	}
}

// Report records the outcome of a call, and reports whether it counted.
func (c *Core) Report(t Ticket, outcome Outcome, err error) (counted bool) {
	if t.Probe != 0 {
		c.Circuit.ReleaseLease(c.Now(), t.Probe)
	}
	if outcome == Excluded || t.generation != c.generation {
		return false
	}
	failed := outcome == Failure
	if failed {
		c.cause = err
	}
	if t.Probe != 0 {
		c.Circuit.RecordProbe(&c.config, c.Now(), failed)
	} else {
		c.Circuit.Count(&c.config, c.Now(), failed)
	}
	c.tripped = failed && c.Circuit.Epoch != c.epoch
	return true
}

// Post queues a call of hook, to be made outside the lock and in order with the
// changes of state.
func (c *Core) Post(hook func()) { c.events = append(c.events, hook) }

// buildRejection returns the Rejection for the state as it is. It makes a new one only if
// that has changed.
func (c *Core) buildRejection() *Rejection {
	r := Rejection{Until: c.TimeOf(c.Circuit.Until), Cause: c.cause}
	switch {
	case c.mode == ForceOpen:
		r = Rejection{Reason: Forced}
	case !c.Circuit.IsInCooldown(c.Now()):
		r = Rejection{Reason: Probing, Cause: c.cause}
	case c.Circuit.IsManual:
		r = Rejection{Reason: Manual, Until: r.Until}
	case c.cause == nil:
		r.Reason = Remote
	case c.Circuit.Openings > 1:
		r.Reason = ProbeFailed
	}
	if c.rejection == nil || c.rejection.Reason != r.Reason || !c.rejection.Until.Equal(r.Until) {
		c.rejection = new(r)
	}
	return c.rejection
}

// detectTransitions posts the events for changes to the circuit, by time or by a caller.
func (c *Core) detectTransitions(ctx context.Context) {
	if open := !c.Circuit.IsClosed(); c.epoch != c.Circuit.Epoch || open != c.wasOpen {
		if open || c.wasOpen {
			c.InvalidateTickets()
		}
		c.epoch, c.wasOpen, c.rejection = c.Circuit.Epoch, open, nil
		if !open {
			c.cause = nil
		} else if c.mode != Disabled {
			c.postTransition(ctx, Open) // even if the cooldown is over already
		}
	}
	if state := c.State(); state != c.reportedState {
		c.postTransition(ctx, state)
	}
	c.tripped = false
}

func (c *Core) postTransition(ctx context.Context, to State) {
	from, onChange := c.reportedState, c.onChange
	c.reportedState = to
	if from == to || onChange == nil {
		return
	}
	var cooldown time.Duration
	if to == Open && c.mode != ForceOpen {
		cooldown = max(c.Circuit.Until-c.Now(), 0)
	}
	var cause error
	if to == Open && c.tripped { // otherwise ctx is another caller's, who mustn't see it
		cause = c.cause
	}
	c.Post(func() { onChange(ctx, from, to, cooldown, cause) })
}

package retry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/localbreaker"
	"github.com/retry/retry/internal/sharedstate"
)

// A Breaker stops calls to a service that keeps failing, so that callers fail fast and
// the service can recover. Most callers set [Policy.Breaker], or call [Breaker.Do].
//
// It starts closed, and counts outcomes until its Trip opens it. It then rejects
// calls with an [*OpenError] for a cooldown. After that it is half-open, and admits
// a few calls as probes. If they succeed it closes. If one fails it opens again. The
// outcome of a call that began before the last change of state is ignored.
//
// The first of these rules that applies gives a call's outcome:
//   - A call that panics, or is slower than SlowCall, is a failure.
//   - A call that returns no error is a success.
//   - A call that the caller canceled, or that another breaker rejected, isn't counted.
//   - A timeout isn't counted if the deadline allowed less time than the fastest recent
//     success took. Recent covers at least the last 10s of traffic, and 32 successes.
//   - If IsFailure is set, it decides.
//   - Under [Policy.Breaker], an error that the policy's If declines isn't a failure.
//   - A call that timed out is a failure.
//   - A [Permanent] error isn't counted.
//   - Any other error is a failure.
//
// The zero value is ready for use, and safe for concurrent use. The first use
// panics if a field is invalid. After that, don't copy the Breaker or change its
// fields; use [Breaker.Reconfigure]. An idle one owns no goroutine or timer.
type Breaker struct {
	// Name appears in errors and events, and identifies the breaker in a Store.
	Name string
	// Trip says when to open. The default is Consecutive(10).
	Trip Trip
	// Cooldown says how long to stay open. The nth consecutive opening lasts for the
	// nth delay, and the last delay repeats. The default is
	// Exponential(2).From(5s).Cap(1m).Jitter(0.2).
	Cooldown Schedule
	// Probes is how many calls are admitted when half-open. All of them must succeed
	// for the breaker to close. The default is 1.
	Probes int
	// ProbeTimeout is how long a probe may run before another is admitted. Its result
	// still counts. The default is 30s.
	ProbeTimeout time.Duration
	// IsFailure reports whether an error, or a timeout, is the service's fault. An
	// error that it declines, such as "not found", counts as a success. A timeout or
	// a Permanent error that it declines isn't counted.
	IsFailure func(error) bool
	// SlowCall makes a call that takes longer a failure, even if it succeeds or
	// is canceled. 0 is off.
	SlowCall time.Duration
	// ForgetAfter is how long the breaker must be idle, after any cooldown, before it
	// resets. A call in flight isn't activity, so set it above the longest call.
	// The default is never, or 14 days with a Store.
	ForgetAfter time.Duration
	// DependsOn lists the breakers of services that this one needs. Calls are
	// rejected while one of them is open, or one that they depend on.
	DependsOn []*Breaker
	// Store shares the state with all breakers of this Name; see [Store].
	Store Store
	// OnEvent receives rejections, changes of state and other events; see [EventKind].
	// All but rejections arrive in order. It may call the breaker. With a Store it may
	// run on a background goroutine, so a panic in it is recovered and logged. If it is
	// nil, a [Policy] with this Breaker reports to its own hook, except for a [Group].
	OnEvent func(context.Context, Event)

	local       localbreaker.Breaker
	baseline    localbreaker.Baseline
	settings    atomic.Pointer[breakerSettings] // nil until the first use
	lastError   atomic.Pointer[cachedError]
	hasFastPath atomic.Bool // there is no SlowCall, DependsOn or Store

	// policyState is 1 + the state that a policy's hook last received, or 0 at first.
	policyState atomic.Uint32

	// These are for a Group.
	isInGroup           atomic.Bool
	isEvicted           atomic.Bool
	dependentCount      atomic.Int32 // the breakers that have this one in countedDependencies
	countedDependencies []*Breaker   // guarded by the lock of local
}

// A State is the state of a [Breaker]. As text and in JSON it is "closed", "open" or
// "half-open".
type State uint8

// The states of a [Breaker].
const (
	Closed   State = iota // calls are admitted
	Open                  // calls are rejected
	HalfOpen              // probes are admitted
)

var stateNames = []string{"closed", "open", "half-open"}

// String returns the state's name.
func (s State) String() string { return formatEnum(s, "State", stateNames) }

// MarshalText returns the state's name.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText parses a state's name.
func (s *State) UnmarshalText(text []byte) error { return parseEnum(s, text, "State", stateNames) }

// A Mode is an operator's override of a [Breaker]. As text and in JSON it is "enforce",
// "force open", "disabled" or "observe only".
type Mode uint8

// The modes of a [Breaker].
const (
	Enforce     Mode = iota // the default
	ForceOpen               // reject every call
	Disabled                // admit every call, and count none
	ObserveOnly             // count and change state as usual, but reject nothing
)

var modeNames = []string{"enforce", "force open", "disabled", "observe only"}

// String returns the mode's name.
func (m Mode) String() string { return formatEnum(m, "Mode", modeNames) }

// MarshalText returns the mode's name.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText parses a mode's name.
func (m *Mode) UnmarshalText(text []byte) error { return parseEnum(m, text, "Mode", modeNames) }

func formatEnum[E ~uint8](value E, typeName string, names []string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", typeName, uint8(value))
}

func parseEnum[E ~uint8](value *E, text []byte, typeName string, names []string) error {
	index := slices.Index(names, string(text))
	if index < 0 {
		return fmt.Errorf("retry: unknown %s %.40q; expected one of %q", typeName, text, names)
	}
	*value = E(index)
	return nil
}

// Stats is a snapshot of a [Breaker].
type Stats struct {
	State State
	Mode  Mode
	// Calls and Failures are those in the trip's window, which a change of state
	// clears. Under Consecutive, both are the consecutive failures. After Trip.Or, they
	// are those of the first trip. With a Store, they cover all instances.
	Calls, Failures int
	// Openings is the number of consecutive openings. It is 0 once it has closed.
	Openings int
	// OpenUntil is when the last cooldown ends. It is zero once it has closed.
	OpenUntil time.Time
}

// State returns the state, which is Open under ForceOpen and Closed under Disabled.
func (b *Breaker) State() State {
	if _, isClosed := b.local.TryAdmit(); isClosed && b.loadSettings().link == nil {
		return Closed
	}
	return b.Stats().State
}

// Stats returns the state and its counts. A shared breaker that has been idle first
// syncs with its Store, and waits for up to 100ms. So does State.
func (b *Breaker) Stats() (stats Stats) {
	ctx := context.Background()
	link := b.loadSettings().link
	if link != nil {
		link.Refresh(ctx)
	}
	b.local.Update(ctx, func(c *localbreaker.Core) {
		counts := c.Circuit.Counters[0].Total()
		if link != nil {
			counts = link.Counts(c)
		}
		stats = Stats{State: State(c.State()), Mode: Mode(c.Mode()), Calls: int(counts.Calls), Failures: int(counts.Failures)}
		if !c.Circuit.IsClosed() {
			stats.Openings, stats.OpenUntil = c.Circuit.Openings, c.TimeOf(c.Circuit.Until)
		}
	})
	return stats
}

// SetMode overrides the breaker in this process, until it is called with
// Enforce. The breaker then continues from the state that it had.
func (b *Breaker) SetMode(mode Mode) {
	if mode > ObserveOnly {
		panicInvalidArgument("mode must be Enforce, ForceOpen, Disabled or ObserveOnly", "SetMode", mode)
	}
	// Only ForceOpen changes the state of an unused breaker. The other modes leave
	// it unused, so that a Group's New can set them without calling the hook.
	if mode == ForceOpen {
		b.loadSettings()
	}
	b.local.Update(context.Background(), func(c *localbreaker.Core) { c.SetMode(localbreaker.Mode(mode)) })
}

func (b *Breaker) loadMode() Mode { return Mode(b.local.Mode()) }

// Reset closes the breaker and clears its counts. It does not change the mode.
// With a Store it closes every instance.
func (b *Breaker) Reset() { b.applyCommand((*localbreaker.Core).Reset) }

// OpenFor opens the breaker now, with a cooldown of d in place of any that it has.
// After that it is half-open, as usual. [Breaker.Reset] ends it early. It panics if
// d is negative.
//
// With a Store it opens every instance, even those whose calls succeed. Follow it
// with [Breaker.Sync] to know that it was stored.
func (b *Breaker) OpenFor(d time.Duration) {
	checkDelay("OpenFor", d)
	b.applyCommand(func(c *localbreaker.Core) { c.Circuit.OpenFor(c.Now(), d) })
}

// applyCommand makes an operator's change of state.
func (b *Breaker) applyCommand(change func(*localbreaker.Core)) {
	if link := b.loadSettings().link; link != nil {
		link.ApplyCommand(change)
	} else {
		b.local.Update(context.Background(), change)
	}
}

// Reconfigure gives the breaker the fields of settings, except for Name, so a field
// that is zero returns to its default. It may be called while the breaker is in use.
// It only reads settings, and panics if one of its fields is invalid.
//
// The breaker keeps its state, its mode and its current cooldown. It keeps the counts
// of each window that the new Trip has too: going from Consecutive(5) to
// Consecutive(20) keeps them, and going from a window of 1m to one of 5m does not.
// Its own fields aren't written to, and no longer apply.
func (b *Breaker) Reconfigure(settings *Breaker) {
	if settings == nil {
		panicInvalidArgument("settings must not be nil", "Reconfigure", "nil")
	}
	settings.validateFields(b.Name)
	ctx := context.Background()
	b.local.Update(ctx, func(c *localbreaker.Core) { b.applySettings(ctx, c, settings) })
}

// breakerSettings is a validated copy of a Breaker's fields. It is read-only.
type breakerSettings struct {
	trip      Trip
	isFailure func(error) bool
	slowCall  time.Duration
	dependsOn []*Breaker
	onEvent   func(context.Context, Event)
	link      *sharedstate.Link // nil without a Store
	admitter  admitter          // the link, or else the local breaker
}

// loadSettings returns the settings, which it copies from the fields at the first use.
func (b *Breaker) loadSettings() *breakerSettings {
	if s := b.settings.Load(); s != nil {
		return s
	}
	return b.initSettings()
}

func (b *Breaker) initSettings() *breakerSettings {
	b.validateFields(b.Name)
	ctx := context.Background()
	b.local.Update(ctx, func(c *localbreaker.Core) {
		if b.settings.Load() == nil {
			b.applySettings(ctx, c, b)
		}
	})
	return b.settings.Load()
}

// validateFields panics if a field is invalid for a breaker with this name.
func (b *Breaker) validateFields(name string) {
	checkField("Breaker.Probes", b.Probes)
	checkField("Breaker.ProbeTimeout", b.ProbeTimeout)
	checkField("Breaker.SlowCall", b.SlowCall)
	checkField("Breaker.ForgetAfter", b.ForgetAfter)
	if b.Store != nil && name == "" {
		panic(&argumentError{"Breaker.Name is empty", "a breaker with a Store needs a name"})
	}
	if slices.Contains(b.DependsOn, nil) {
		panic(&argumentError{"Breaker.DependsOn has a nil", "each element must point to a breaker"})
	}
}

// applySettings copies the settings from the fields of source, which may be b itself.
func (b *Breaker) applySettings(ctx context.Context, c *localbreaker.Core, source *Breaker) {
	s := &breakerSettings{
		trip: source.Trip, isFailure: source.IsFailure, slowCall: source.SlowCall,
		dependsOn: slices.Clone(source.DependsOn), onEvent: source.OnEvent, admitter: &b.local,
	}
	var onChange localbreaker.OnChange
	if s.onEvent != nil {
		onChange = func(ctx context.Context, from, to localbreaker.State, cooldown time.Duration, cause error) {
			b.notifyHook(ctx, Event{Kind: StateChanged, From: State(from), To: State(to), Delay: cooldown, Err: cause})
		}
	}
	c.Configure(source.buildCircuitConfig(), onChange)
	if s.link = b.updateLink(c, source.Store); s.link != nil {
		s.admitter = s.link
	}
	b.settings.Store(s)
	b.hasFastPath.Store(s.slowCall == 0 && len(s.dependsOn) == 0 && s.link == nil)
	if !b.isEvicted.Load() {
		b.countDependencies(s.dependsOn)
		b.postEvent(ctx, c, BreakerStarted)
	}
}

// buildCircuitConfig returns the state machine's settings, with the defaults applied.
func (b *Breaker) buildCircuitConfig() circuit.Config {
	cooldown := b.Cooldown
	if cooldown.IsZero() {
		cooldown = Exponential(2).From(5 * time.Second).Cap(time.Minute).Jitter(0.2)
	}
	probes := cmp.Or(b.Probes, 1)
	config := circuit.Config{
		Rules: b.Trip.listRules(), Probes: probes, MaxLeases: probes,
		ProbeTimeout: cmp.Or(b.ProbeTimeout, 30*time.Second), ForgetAfter: b.ForgetAfter,
		Cooldown: func(opening int) time.Duration {
			if length, isFinite := cooldown.Len(); isFinite {
				opening = min(opening, length)
			}
			delay, _ := cooldown.Delay(opening)
			return delay
		},
	}
	if b.Store != nil {
		return sharedstate.AdaptConfig(config)
	}
	return config
}

// postEvent queues an event that has the current state, in order with the changes of state.
func (b *Breaker) postEvent(ctx context.Context, c *localbreaker.Core, kind EventKind) {
	if onEvent, _ := b.loadHook(); onEvent != nil {
		e := Event{Kind: kind, To: State(c.State())}
		c.Post(func() { b.notifyHook(ctx, e) })
	}
}

// notifyHook calls OnEvent, if it is set. The lock must not be held.
func (b *Breaker) notifyHook(ctx context.Context, e Event) {
	onEvent, isShared := b.loadHook()
	if onEvent == nil {
		return
	}
	if isShared {
		defer b.logPanic(ctx) // this may be a sync's goroutine, where no caller can recover
	}
	e.Name, e.Breaker = b.Name, b
	onEvent(ctx, e)
}

// loadHook returns OnEvent, and does not count as a use of the breaker.
func (b *Breaker) loadHook() (onEvent func(context.Context, Event), isShared bool) {
	if s := b.settings.Load(); s != nil {
		return s.onEvent, s.link != nil
	}
	return b.OnEvent, b.Store != nil
}

// notifyPolicyHook stands in for OnEvent, if that is nil. It gives a policy's hook the
// change of state since the last call, and then rejection if that isn't nil. cause is the
// error of the policy's own attempt.
func (b *Breaker) notifyPolicyHook(ctx context.Context, hook func(context.Context, Event), cause, rejection error) {
	if ownHook, _ := b.loadHook(); ownHook != nil || b.isInGroup.Load() {
		return
	}
	if _, isClosed := b.local.TryAdmit(); !isClosed || b.policyState.Load() != 1+uint32(Closed) {
		stats := b.Stats()
		e := Event{Kind: BreakerStarted, Name: b.Name, Breaker: b, To: stats.State}
		previous := b.policyState.Swap(1 + uint32(stats.State))
		if previous != 0 {
			e.Kind, e.From = StateChanged, State(previous-1)
		}
		if e.Kind == StateChanged && e.To == Open {
			e.Delay, e.Err = max(time.Until(stats.OpenUntil), 0), cause
		}
		if previous != 1+uint32(stats.State) {
			hook(ctx, e)
		}
	}
	if rejection != nil {
		hook(ctx, Event{Kind: Rejected, Name: b.Name, Breaker: b, Err: rejection})
	}
}

func (b *Breaker) logPanic(ctx context.Context) {
	if value := recover(); value != nil {
		slog.ErrorContext(ctx, "retry: a breaker's OnEvent panicked", "name", b.Name, "panic", value, "stack", string(debug.Stack()))
	}
}

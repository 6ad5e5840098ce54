package retry

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/localbreaker"
	"github.com/retry/retry/internal/outcome"
)

// Do calls op once, and counts its outcome. If the breaker is open, it returns an
// [*OpenError] instead, and if ctx has already ended, the error of ctx. One breaker can
// guard ops of any result types. To retry too, set [Policy.Breaker].
func (b *Breaker) Do[T any](ctx context.Context, op Op[T]) (value T, err error) {
	var c breakerCall
	if err := c.begin(ctx, b); err != nil {
		return value, err
	}
	defer c.abort()
	value, err = op(c.ctx)
	c.endWithError(err)
	return value, err
}

// Run is [Breaker.Do] for a function that returns only an error.
func (b *Breaker) Run(ctx context.Context, op func(context.Context) error) error {
	_, err := b.Do(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, op(ctx) })
	return err
}

// Guard returns an Op that calls [Breaker.Do], to pass to another combinator. To
// count a whole run as one call, guard the result of [With].
func Guard[T any](b *Breaker, op Op[T]) Op[T] {
	return func(ctx context.Context) (T, error) { return b.Do(ctx, op) }
}

// Guard is the function [Guard] for a call that returns only an error.
func (b *Breaker) Guard(op func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error { return b.Run(ctx, op) }
}

// Allow asks to make one call, for code that can't be put in a function for
// [Breaker.Do]. It returns an [*OpenError] if the breaker rejects the call, or the
// context's error if that has ended. Otherwise, make the call and then call Done.
//
// The call must not go through this breaker again. If it were a probe, it would be
// rejected there. Do has no such limit.
func (b *Breaker) Allow(ctx context.Context) (permit Permit, err error) {
	err = permit.call.begin(ctx, b)
	return // go vet would report "return permit" as a copy
}

// A Permit allows one call. It is for one goroutine at a time. Pass it by pointer:
// a copy could count the call twice, and go vet reports one.
type Permit struct {
	_    noCopy
	call breakerCall
}

// noCopy makes go vet report a copy of the struct that holds it.
type noCopy struct{}

func (*noCopy) Lock()   {}
func (*noCopy) Unlock() {}

// Done reports the outcome of the call. A second Done does nothing. Neither does
// Done for a call that began before the last change of state.
func (p *Permit) Done(err error) { p.call.endWithError(err) }

// An admitter admits calls and counts their outcomes.
type admitter interface {
	Admit(context.Context) (localbreaker.Ticket, *localbreaker.Rejection)
	Report(context.Context, localbreaker.Ticket, localbreaker.Outcome, error, time.Duration)
}

// A breakerCall is one call through a breaker: begin, the op, and end.
type breakerCall struct {
	ctx     context.Context // for the op
	breaker *Breaker
	ticket  localbreaker.Ticket // zero once the outcome has been counted
	start   time.Duration       // on clock.Now, if isTimed
	isTimed bool
}

// probeKey finds the ticket of the probe that a context belongs to.
type probeKey struct{ breaker *Breaker }

var (
	errPanicked = errors.New("the call panicked")
	errSlow     = errors.New("the call took longer than SlowCall")
)

// begin returns nil if the call may proceed.
func (c *breakerCall) begin(ctx context.Context, b *Breaker) error {
	c.ctx, c.breaker = ctx, b
	if ctx.Err() != nil {
		return getContextError(ctx)
	}
	if b.hasFastPath.Load() { // the fast path of a closed breaker
		if c.ticket, _ = b.local.TryAdmit(); c.ticket.IsCounted {
			if c.isTimed = b.baseline.ShouldTime(); c.isTimed {
				c.start = clock.Now()
			}
			return nil
		}
	}
	if err := c.admit(); err != nil {
		if b.loadSettings().onEvent != nil {
			b.notifyHook(ctx, Event{Kind: Rejected, Err: err})
		}
		return err
	}
	if ctx.Err() != nil { // it ended while admit was waiting for the store
		c.report(localbreaker.Excluded, nil, 0)
		return getContextError(ctx)
	}
	return nil
}

// admit gets the call its ticket, or returns a rejection.
func (c *breakerCall) admit() error {
	b, s := c.breaker, c.breaker.loadSettings()
	if s.link == nil { // a shared breaker may first need to sync
		if rejection := b.local.LoadRejection(); rejection != nil {
			return b.buildOpenError(rejection)
		}
	}
	mode := b.loadMode()
	if mode == Disabled {
		return nil
	}
	if mode == Enforce && len(s.dependsOn) > 0 {
		// The admitter makes b's own rejections, since a shared breaker counts them.
		if open, rejection := b.findOpenBreaker(c.ctx); open != nil && open != b {
			return open.buildOpenError(rejection)
		}
	}
	if c.isInsideProbe() {
		return nil // rejecting it would make every such probe fail
	}
	ticket, rejection := s.admitter.Admit(c.ctx)
	if rejection != nil {
		return b.buildOpenError(rejection)
	}
	c.ticket = ticket
	if ticket.Probe != 0 {
		c.ctx = context.WithValue(c.ctx, probeKey{b}, ticket)
	}
	if c.isTimed = s.slowCall > 0 || b.baseline.ShouldTime(); c.isTimed {
		c.start = clock.Now()
	}
	return nil
}

// checkOpen returns the rejection of a call if b or a dependency is open. It returns nil
// otherwise, and the call must still be admitted later.
func (b *Breaker) checkOpen(ctx context.Context) error {
	if open, _ := b.findOpenBreaker(ctx); open == nil {
		return nil
	}
	var c breakerCall
	err := c.begin(ctx, b)
	c.report(localbreaker.Excluded, nil, 0) // the mode, or the end of the cooldown, may have admitted it
	return err
}

// findOpenBreaker returns b if it is open, or else the nearest open breaker that it
// depends on, with its rejection. It returns nil if none is open.
func (b *Breaker) findOpenBreaker(ctx context.Context) (*Breaker, *localbreaker.Rejection) {
	// A breadth-first search. Its result isn't cached, since a chain of breakers would
	// then take quadratic memory. The initial capacity is on the stack.
	breakers := append(make([]*Breaker, 0, 32), b)
	for i := 0; i < len(breakers); i++ {
		s := breakers[i].loadSettings()
		if s.link != nil && breakers[i].loadMode() == Enforce {
			s.link.Prefetch(ctx)
		}
		for _, d := range s.dependsOn {
			if !slices.Contains(breakers, d) {
				breakers = append(breakers, d)
			}
		}
	}
	for _, d := range breakers {
		if link := d.loadSettings().link; link != nil && d.loadMode() == Enforce {
			link.Refresh(ctx)
		}
		if rejection := d.local.LoadRejection(); rejection != nil {
			return d, rejection
		}
	}
	return nil, nil
}

// isInsideProbe reports whether the call is made by one of the breaker's probes.
func (c *breakerCall) isInsideProbe() bool {
	if _, isClosed := c.breaker.local.TryAdmit(); isClosed {
		return false
	}
	probe, ok := c.ctx.Value(probeKey{c.breaker}).(localbreaker.Ticket)
	return ok && c.breaker.local.IsCurrent(probe)
}

// endWithError classifies and counts a call that returned err.
func (c *breakerCall) endWithError(err error) {
	if !c.ticket.IsCounted {
		return
	}
	if err == nil && !c.isTimed && c.breaker.hasFastPath.Load() && c.breaker.local.IgnoresSuccess() { // the fast path
		c.ticket.IsCounted = false
		return
	}
	m := readMarks(err)
	facts := errorFacts{isExpired: err != nil && deadline.Passed(c.ctx)}
	c.end(classifyError(c.ctx, err, &m, facts, c.breaker.loadSettings().isFailure), err, 0)
}

// abort counts a call that hasn't ended, and so has panicked, as a failure.
func (c *breakerCall) abort() {
	if c.ticket.IsCounted {
		c.report(localbreaker.Failure, errPanicked, 0)
	}
}

// end counts a call that returned err, with the outcome o. The call spent queueWait
// in a queue, which is not part of its latency.
func (c *breakerCall) end(o outcome.Outcome, err error, queueWait time.Duration) {
	if !c.ticket.IsCounted {
		return
	}
	s, isProbe := c.breaker.loadSettings(), c.ticket.Probe != 0
	var latency time.Duration
	if c.isTimed {
		now := clock.Now()
		switch latency = now - c.start - queueWait; {
		case s.slowCall > 0 && latency > s.slowCall && o.Class != outcome.Excluded:
			o.Health, err = outcome.Unhealthy, cmp.Or(err, errSlow)
		case o.Class == outcome.Success:
			c.breaker.baseline.RecordSuccess(latency, now)
		case o.Class == outcome.Timeout && c.isDeadlineBelowBaseline(latency):
			o.Health = outcome.Unknown
		}
	}
	switch {
	case o.Health == outcome.Healthy && (!o.IsProvisional || isProbe):
		c.report(localbreaker.Success, nil, latency)
	case o.Health == outcome.Unhealthy && (!o.IsRepeatedFailure || isProbe || s.trip != Trip{}):
		c.report(localbreaker.Failure, err, latency)
	default:
		c.report(localbreaker.Excluded, nil, 0)
	}
}

// isDeadlineBelowBaseline reports whether the deadline of a call that has run for latency
// allowed it less time than the fastest recent success took.
func (c *breakerCall) isDeadlineBelowBaseline(latency time.Duration) bool {
	end, hasDeadline := c.ctx.Deadline()
	baseline := c.breaker.baseline.Latency()
	return hasDeadline && baseline > 0 && time.Until(end) < baseline-latency
}

// report gives the result to the breaker, once. cause matters only to a failure.
func (c *breakerCall) report(result localbreaker.Outcome, cause error, latency time.Duration) {
	ticket := c.ticket
	c.ticket = localbreaker.Ticket{}
	if ticket.IsCounted {
		c.breaker.loadSettings().admitter.Report(c.ctx, ticket, result, cause, latency)
	}
}

// An OpenError is a [Breaker]'s rejection of a call. It matches [ErrOpen]. Its message
// names the breaker, the rest of the cooldown and the reason for the opening. Several
// callers may be given the same one, so don't change it.
type OpenError struct {
	// Name is that of the breaker that is open, which may be a dependency.
	Name string
	// Cause is the latest failure that this process counted. It is nil if there
	// was none, or if the breaker is forced open. It is another call's error, and
	// may hold that call's secrets, so the message leaves it out and errors.Is
	// doesn't find it.
	Cause error `json:"-"`

	reason string
	until  time.Time // the end of the cooldown, if that is what it waits for
}

func (e *OpenError) Error() string {
	text := "breaker "
	if e.Name != "" {
		text += strconv.Quote(e.Name) + " "
	}
	text += "is open, try again in " + e.RetryAfter().Round(time.Millisecond).String()
	if e.reason != "" {
		text += ": " + e.reason
	}
	return text
}

// Is makes errors.Is match [ErrOpen].
func (e *OpenError) Is(target error) bool { return target == ErrOpen }

// RetryAfter returns what is left of the cooldown, and is always above 0. While
// probes are running or the breaker is forced open, it is a second.
func (e *OpenError) RetryAfter() time.Duration {
	if e.until.IsZero() {
		return time.Second
	}
	return max(time.Until(e.until), time.Millisecond)
}

// A cachedError is the error for a rejection. It is cached, so that rejecting a call
// allocates nothing.
type cachedError struct {
	rejection *localbreaker.Rejection
	err       OpenError
}

func (b *Breaker) buildOpenError(rejection *localbreaker.Rejection) error {
	if last := b.lastError.Load(); last != nil && last.rejection == rejection {
		return &last.err
	}
	reason := rejectionReasons[rejection.Reason]
	if rejection.Reason == localbreaker.Tripped {
		reason = b.loadSettings().trip.String() + " tripped"
	}
	r := &cachedError{rejection, OpenError{Name: b.Name, Cause: rejection.Cause, until: rejection.Until, reason: reason}}
	b.lastError.Store(r)
	return &r.err
}

var rejectionReasons = map[localbreaker.Reason]string{
	localbreaker.ProbeFailed: "a probe failed",
	localbreaker.Manual:      "it was opened by OpenFor",
	localbreaker.Remote:      "it was opened through its store",
	localbreaker.Probing:     "it is waiting on a probe",
	localbreaker.Forced:      "it was forced open",
}

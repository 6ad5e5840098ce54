package retry

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/outcome"
)

// Permanent marks err as never to be retried, by this [Do] or by any outer one.
//
// Like every mark, it keeps the message and turns nil into nil. [errors.Is] and
// [errors.As] see through it, and it is still found after the error is wrapped.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &permanentError{mark{err}}
}

// IsPermanent reports whether err, or any error that it wraps, was marked with
// [Permanent].
func IsPermanent(err error) bool { return readMarks(err).isPermanent }

// After marks err with a Retry-After delay that the server sent. Any error with a
// method RetryAfter() time.Duration counts as marked too, if that returns more
// than 0.
//
// A Retry-After delay can lengthen the schedule's delay, but never shortens it or
// adds an attempt. Up to 10% is added at random, so that clients don't all
// retry at once. Outer loops obey it too.
func After(d time.Duration, err error) error {
	if err == nil {
		return nil
	}
	return &afterError{mark{err}, d}
}

// Progress marks err as coming after useful work, such as a connection that
// served for an hour. The schedule, its limit and MaxElapsed start again. Only
// the nearest loop is affected.
//
// A restart never brings two attempts closer together than the schedule's first
// delay above zero, so a server that drops every connection causes no hot loop.
func Progress(err error) error {
	if err == nil {
		return nil
	}
	return &progressError{mark: mark{err}}
}

// hideProgress returns err as outer loops should see it, with its Progress consumed.
func hideProgress(err error) error {
	if !readMarks(err).hasProgress {
		return err
	}
	return &progressError{mark: mark{err}, isConsumed: true}
}

type mark struct{ error }

func (m mark) Unwrap() error { return m.error }

type permanentError struct{ mark }

type progressError struct {
	mark
	isConsumed bool // cancels the Progress marks that it wraps
}

type afterError struct {
	mark
	delay time.Duration
}

func (e *afterError) RetryAfter() time.Duration { return e.delay }

// A retryAfterError is an error that may have a Retry-After delay.
type retryAfterError interface {
	error
	RetryAfter() time.Duration
}

// A routedError is the error of an op that chose among targets, as [Failover] and a
// [Balancer] do. The nearest loop consumes it.
type routedError struct {
	mark
	// deriveContext returns the context that directs the next attempt to another target.
	deriveContext func(context.Context) context.Context
	// reclassify, if set, receives the loop's classification of the attempt.
	reclassify func(outcome.Outcome)

	isConsumed atomic.Bool
}

// takeRoutes consumes the routedErrors in the tree of err, outermost first.
//
//nolint:errorlint // this is the traversal
func takeRoutes(err error) (routes []*routedError) {
	if route, ok := err.(*routedError); ok && !route.isConsumed.Swap(true) {
		routes = append(routes, route)
	}
	switch e := err.(type) {
	case wrapper:
		routes = append(routes, takeRoutes(e.Unwrap())...)
	case multiError:
		for _, member := range e.Unwrap() {
			routes = append(routes, takeRoutes(member)...)
		}
	}
	return routes
}

// stripRoutes returns the error that the routed op itself returned.
func stripRoutes(err error) error {
	if route, ok := err.(*routedError); ok { //nolint:errorlint // only the outermost can be removed
		return stripRoutes(route.error)
	}
	return err
}

// marks is all that an error, with those that it wraps, says about retrying.
type marks struct {
	retryAfter time.Duration // the longest
	cooldown   time.Duration // that remains, if isRejected

	hasRetryAfter bool // even one of 0
	hasProgress   bool
	isPermanent   bool
	isRouted      bool
	isRejected    bool // every failure in it is a breaker's rejection, or a run that ended in one
	isUnsent      bool // no attempt was sent, because of a breaker, a throttle or a limiter
}

// getMinDelay returns the delay that a server or a breaker requires, or 0.
func (m *marks) getMinDelay() time.Duration { return max(m.retryAfter, m.cooldown) }

// readMarks finds every mark in one traversal. errors.As would take a traversal for
// each, and stop at the first Retry-After delay.
//
//nolint:errorlint // this is the traversal
func readMarks(err error) (m marks) {
	switch e := err.(type) {
	case nil:
	case *sentinelError:
		m.isRejected, m.isUnsent = err == ErrOpen, err == ErrOpen
	case *OpenError:
		m.isRejected, m.isUnsent, m.cooldown = true, true, e.RetryAfter()
	case *Error:
		m = readRunMarks(e)
	case *permanentError:
		m = readMarks(e.error)
		m.isPermanent = true
	case *progressError:
		m = readMarks(e.error)
		m.hasProgress = !e.isConsumed
	case *routedError:
		m = readMarks(e.error)
		m.isRouted = true
	case *afterError:
		m = readMarks(e.error)
		m.retryAfter, m.hasRetryAfter = max(m.retryAfter, e.delay), true
	case retryAfterError:
		// A library's error type has the method for every error, so 0 means no delay.
		m = readWrappedMarks(err)
		m.retryAfter = max(m.retryAfter, e.RetryAfter())
		m.hasRetryAfter = m.hasRetryAfter || m.retryAfter > 0
	case multiError, matcher:
		m = readWrappedMarks(err)
	case wrapper:
		m = readMarks(e.Unwrap())
	}
	return m
}

// readRunMarks reads the error of a run that gave up. It is a rejection if a breaker
// stopped the run, even if attempts were sent before that.
func readRunMarks(e *Error) marks {
	m := readMarks(e.Last)
	m.isRejected, m.cooldown = errors.Is(e.Reason, ErrOpen), 0
	m.isUnsent = e.Attempts == 0 && (m.isRejected || errors.Is(e.Reason, ErrNotAdmitted))
	if open, ok := errors.AsType[*OpenError](e.Reason); ok {
		m.cooldown = open.RetryAfter()
	}
	return m
}

type (
	wrapper    interface{ Unwrap() error }
	multiError interface{ Unwrap() []error }
	matcher    interface{ As(target any) bool }
)

// readWrappedMarks reads the errors that err wraps.
func readWrappedMarks(err error) marks {
	var list markList
	if e, ok := err.(multiError); ok {
		for _, member := range e.Unwrap() {
			list.addError(member)
		}
		return list.marks
	}
	if e, ok := err.(wrapper); ok {
		list.addError(e.Unwrap())
	}
	// Some libraries' lists of errors expose their members only through As.
	if e, ok := err.(matcher); ok {
		var targets struct { // together, because each escapes to the heap
			first      error
			permanent  *permanentError
			progress   *progressError
			retryAfter retryAfterError
		}
		list.addError(findMember(e, &targets.first))
		list.addError(findMember(e, &targets.permanent))
		list.addError(findMember(e, &targets.progress))
		list.addError(findMember(e, &targets.retryAfter))
	}
	return list.marks
}

// findMember returns the first member of list that is an E, or nil. An As method
// may return the list itself, which is skipped.
func findMember[E error](list matcher, target *E) error {
	if !list.As(target) {
		return nil
	}
	if _, isList := error(*target).(matcher); isList {
		return nil
	}
	return *target
}

// A markList combines the marks of sibling errors.
type markList struct {
	marks
	errorCount int
}

func (l *markList) addError(err error) {
	if err == nil {
		return
	}
	m, isFirst := readMarks(err), l.errorCount == 0
	l.errorCount++
	l.isRejected = m.isRejected && (l.isRejected || isFirst)
	l.isUnsent = m.isUnsent && (l.isUnsent || isFirst)
	l.cooldown = max(l.cooldown, m.cooldown)
	if !l.isRejected {
		l.cooldown = 0
	}
	l.retryAfter = max(l.retryAfter, m.retryAfter)
	l.hasRetryAfter = l.hasRetryAfter || m.hasRetryAfter
	l.hasProgress = l.hasProgress || m.hasProgress
	l.isPermanent = l.isPermanent || m.isPermanent
	l.isRouted = l.isRouted || m.isRouted
}

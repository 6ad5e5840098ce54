package retry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/concurrencylimit"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/ratelimit"
)

// A run is the state of one call of the loop. This file begins, classifies and ends
// its attempts, and wait.go has the waits between them.
type run struct {
	Policy // the run's own copy, with the defaults applied

	isPolling   bool
	hasDeadline bool
	isTimed     bool // the three times below are set

	startTime    time.Duration
	limitStart   time.Duration // the time limit counts from here
	attemptStart time.Duration

	attempts int           // that were sent
	step     int           // of the schedule
	delay    time.Duration // before the current attempt
	sleeper  clock.Sleeper
	routes   []*routedError // from the last attempt, for the next

	reportedRetries int // RetryStarted events

	// What the current attempt holds.
	isAttemptActive bool
	hasToken        bool
	queueWait       time.Duration
	reservation     ratelimit.Reservation
	slot            *concurrencylimit.Slot
	deferral        *concurrencylimit.Deferral // if the op acquires the slot
	breakerCall     breakerCall
	earlyRejection  error // by the breaker, before the throttle and the limiter

	// How the latest attempt ended.
	wasSent      bool // no breaker rejected it
	marks        marks
	report       outcome.Report
	rejection    error // if a breaker rejected it
	admissionErr error // if the op waited for the limiter itself, and got no slot

	lastErr, previousErr error // of the last two attempts that were sent

	isLastPollScheduled bool
}

func (r *run) start(ctx context.Context, isPolling bool) {
	r.applyDefaults()
	r.isPolling, r.deferral = isPolling, concurrencylimit.ClaimDeferral(ctx)
	_, r.hasDeadline = ctx.Deadline()
	r.isTimed = !r.isSimple() || isPolling
	if r.isTimed {
		r.startTime = clock.Now()
		r.limitStart, r.attemptStart = r.startTime, r.startTime
	}
}

// beginAttempt returns the context for an attempt that starts now, or the error of
// a breaker that rejects it.
func (r *run) beginAttempt(ctx context.Context) (context.Context, error) {
	if r.isTimed && (r.step > 0 || r.queueWait > 0) {
		r.attemptStart = clock.Now()
	}
	isOverloaded := r.Budget != nil && r.Budget.beginAttempt(r.attemptStart, r.hasToken)
	r.isAttemptActive = true
	if r.slot != nil {
		ctx = r.slot
	}
	if r.Breaker != nil {
		err := r.earlyRejection
		if err == nil {
			err = r.breakerCall.begin(ctx, r.Breaker)
		}
		if err != nil {
			r.wasSent, r.marks, r.report, r.rejection = false, readMarks(err), outcome.Report{}, nil
			if r.marks.isRejected { // otherwise ctx has ended
				r.rejection = err
			}
			r.reportOutcome(err)
			r.emitBreakerEvents(ctx, nil, r.rejection)
			return nil, err
		}
		r.emitBreakerEvents(ctx, nil, nil)
		ctx = r.breakerCall.ctx
	}
	if r.attempts > r.reportedRetries { // a retry that a Guard in the op rejects is reported only once
		r.reportedRetries = r.attempts
		r.emitEvent(ctx, Event{Kind: RetryStarted, Delay: r.delay, Err: r.lastErr})
	}
	for _, route := range slices.Backward(r.routes) { // so that the outermost has precedence
		ctx = route.deriveContext(ctx)
	}
	if isOverloaded || r.Throttle != nil && r.Throttle.isLimiting() {
		ctx = context.WithValue(ctx, overloadKey{}, true)
	}
	return ctx, nil
}

type overloadKey struct{}

// isHedgingSuspended reports whether ctx is that of an attempt whose run has a Budget
// that is delaying retries, or a Throttle that is limiting.
func isHedgingSuspended(ctx context.Context) bool { return ctx.Value(overloadKey{}) != nil }

// endAttempt classifies an attempt that returned err, and records it. The report is
// nil unless the op has classified the attempt itself.
func (r *run) endAttempt(ctx context.Context, err error, report *outcome.Report) {
	if report != nil && r.Limiter != nil && r.endDeferredWait(ctx, err, report) {
		return
	}
	r.marks, r.routes = readMarks(err), nil
	if r.marks.isRouted {
		r.routes = takeRoutes(err)
		err = stripRoutes(err)
	}
	r.classifyAttempt(ctx, err, report)

	r.wasSent, r.rejection = !r.marks.isUnsent, nil
	sentErr := err
	if r.marks.isRejected && !r.report.IsFinal {
		r.rejection = err
		// An inner loop may have sent attempts before its breaker opened.
		if inner, ok := errors.AsType[*Error](err); ok {
			sentErr = inner.Last
		}
	} else {
		r.wasSent = true
	}
	if r.wasSent {
		r.attempts++
		r.previousErr, r.lastErr = r.lastErr, sentErr
	}
	r.reportOutcome(err)
	if len(r.routes) > 0 {
		r.classifyRoutes(ctx, err)
	}
	r.emitBreakerEvents(ctx, err, nil)
}

// classifyAttempt sets r.report.
func (r *run) classifyAttempt(ctx context.Context, err error, report *outcome.Report) {
	if report != nil {
		r.report = *report
		if r.marks.isRejected || r.marks.isUnsent { // by a client below this one
			r.report.Outcome = outcome.Outcome{Class: outcome.Excluded}
		} else if isFailure := r.getIsFailure(err); r.report.Health == outcome.Unhealthy && isFailure != nil && !isFailure(err) {
			r.report.Health = getNonFailureHealth(r.report.Class == outcome.Timeout)
		}
	} else {
		isDeclined := r.isDeclined(ctx, err, &r.marks)
		isExpired := err != nil && (r.hasDeadline && deadline.Passed(ctx) ||
			r.AttemptTimeout != 0 && clock.Now()-r.attemptStart >= r.AttemptTimeout)
		r.report = outcome.Report{IsFinal: isDeclined, IsDeclined: isDeclined}
		r.report.Outcome = classifyError(ctx, err, &r.marks, errorFacts{isDeclined, isExpired}, r.getIsFailure(err))
	}
	r.report.IsFinal = r.report.IsFinal || r.marks.isPermanent
}

// isDeclined reports whether the policy's If declines err, whose marks are m. If isn't
// called for a Permanent error, or once ctx has ended.
func (r *run) isDeclined(ctx context.Context, err error, m *marks) bool {
	return !m.isPermanent && r.If != nil && ctx.Err() == nil && r.declinesError(err, m)
}

// getIsFailure returns the IsFailure of the policy's breaker, or nil. A nil err needs none.
func (r *run) getIsFailure(err error) func(error) bool {
	if r.Breaker == nil || err == nil {
		return nil
	}
	return r.Breaker.loadSettings().isFailure
}

// classifyRoutes gives each Balancer that failed in the attempt its outcome. The error
// of a Failover joins those of several ops, so each of those is classified on its own.
func (r *run) classifyRoutes(ctx context.Context, err error) {
	failover, isFailover := errors.AsType[*failoverError](err)
	for _, route := range r.routes {
		switch {
		case route.reclassify == nil:
		case isFailover && len(failover.failures) > 1:
			m := readMarks(route.error)
			facts := errorFacts{isDeclined: r.isDeclined(ctx, route.error, &m)}
			route.reclassify(classifyError(ctx, route.error, &m, facts, r.getIsFailure(route.error)))
		default:
			route.reclassify(r.report.Outcome)
		}
	}
}

// errorFacts is what is known about a failed attempt, apart from its error.
type errorFacts struct {
	isDeclined bool // by a policy's If
	isExpired  bool // the attempt's deadline has passed
}

// classifyError returns the outcome of an attempt that returned err, whose marks are m.
// isFailure is that of a breaker, and may be nil.
func classifyError(ctx context.Context, err error, m *marks, facts errorFacts, isFailure func(error) bool) outcome.Outcome {
	switch {
	case err == nil:
		return outcome.Outcome{Class: outcome.Success, Health: outcome.Healthy}
	case m.isUnsent:
		return outcome.Outcome{Class: outcome.Excluded}
	case errors.Is(ctx.Err(), context.Canceled): // err may be the context's cause, which needn't say so
		return outcome.Outcome{Class: outcome.Canceled}
	}

	o := outcome.Outcome{Class: outcome.Failure, Health: outcome.Unhealthy}
	isTimeout := facts.isExpired || deadline.IsTimeout(err)
	switch {
	case m.hasProgress:
		o.Class = outcome.Progress
	case m.hasRetryAfter:
		o.Class = outcome.Throttled
	case isTimeout:
		o.Class = outcome.Timeout
	case m.isPermanent || facts.isDeclined:
		o.Class = outcome.ErrorResponse
	}
	switch {
	case m.isRejected:
		o.Health = outcome.Unknown
	case isFailure != nil && !isFailure(err),
		isFailure == nil && (facts.isDeclined || m.isPermanent && !facts.isExpired):
		o.Health = getNonFailureHealth(isTimeout || m.isPermanent)
	}
	return o
}

// getNonFailureHealth returns the Health of an error that is not a failure. One that
// is inconclusive, such as a timeout, doesn't show that the service works either.
func getNonFailureHealth(isInconclusive bool) outcome.Health {
	if isInconclusive {
		return outcome.Unknown
	}
	return outcome.Healthy
}

// reportOutcome gives r.report to the limiter, budget, throttle and breaker.
func (r *run) reportOutcome(err error) {
	r.attemptStart += r.report.QueueWait
	r.limitStart += r.report.QueueWait
	class := r.report.Class
	r.slot.Release(class)
	r.slot = nil
	if r.Budget != nil {
		r.Budget.endAttempt(class, r.hasToken, r.step, r.attemptStart, clock.Now())
	}
	r.isAttemptActive, r.hasToken, r.queueWait = false, false, 0
	if r.Throttle != nil {
		r.Throttle.endAttempt(r.reservation, class, min(r.marks.retryAfter, r.getMaxRetryAfter()))
	}
	r.breakerCall.end(r.report.Outcome, err, r.report.QueueWait) // last, since it may call a hook
}

// abortAttempt counts an attempt that is still active, and so has panicked, as a failure.
func (r *run) abortAttempt() {
	if r.isAttemptActive {
		r.report = outcome.Report{Class: outcome.Failure, Health: outcome.Unhealthy}
		r.reportOutcome(errPanicked)
	}
	r.slot.Release(outcome.Excluded) // if the attempt panicked before it became active
}

// errFinal is the reason for a run that returns the op's own error.
var errFinal = errors.New("not retryable")

// giveUp returns the error of a run that ends for this reason.
//
//nolint:errorlint // these reasons are the run's own, and are never wrapped
func (r *run) giveUp(ctx context.Context, reason error) error {
	err := r.lastErr
	if !r.marks.isPermanent {
		err = hideProgress(err)
	}
	switch {
	case reason == errFinal:
	case reason == ErrOpen:
		err = &Error{Attempts: r.attempts, Reason: r.rejection, Last: err, name: r.Name}
	case r.rejection != nil:
		err = &Error{Attempts: r.attempts, Reason: fmt.Errorf("%w: %w", reason, r.rejection), Last: err, name: r.Name}
	default:
		err = &Error{Attempts: r.attempts, Reason: reason, Last: err, name: r.Name}
	}
	r.emitEvent(ctx, Event{Kind: GaveUp, Err: err, isDeclined: r.report.IsDeclined})
	return err
}

// emitEvent adds the run's fields to e, and calls the hook if there is one.
func (r *run) emitEvent(ctx context.Context, e Event) {
	if r.OnEvent != nil {
		e.Name, e.Attempt, e.Elapsed, e.Throttle = r.Name, r.attempts, clock.Now()-r.startTime, r.Throttle
		e.Limiter = r.Limiter
		r.OnEvent(ctx, e)
	}
}

func (r *run) emitBreakerEvents(ctx context.Context, cause, rejection error) {
	if r.OnEvent != nil && r.Breaker != nil {
		r.Breaker.notifyPolicyHook(ctx, r.OnEvent, cause, rejection)
	}
}

package retryclient

import (
	"context"
	"sync/atomic"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/concurrencylimit"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/outcome"
)

// Idempotency says whether a request is safe to send more than once.
type Idempotency uint8

// The values of Idempotency.
const (
	NotIdempotent Idempotency = iota // it is resent only if it was [Unprocessed]
	Idempotent                       // a write that may be repeated
	ReadOnly                         // it has no effect
)

// A Call is one request with all of its attempts. Make one with [Services.NewCall], set
// its fields, and call Run once. Only NextAttempt and Route are safe for concurrent use.
type Call struct {
	// Policy is the call's policy, with the defaults and the service's state filled in.
	Policy retry.Policy
	// Idempotency is read after each failed attempt, so it may be set as late as that.
	Idempotency Idempotency
	// ManagesTimeout means that the protocol applies Policy.AttemptTimeout itself, as it
	// must if a body or a stream outlives the attempt. Otherwise Run applies it.
	ManagesTimeout bool
	// ResumedCall, if set, is the call whose failed body this call refetches. Route avoids
	// that call's endpoints. A success earns the budget nothing, since the same failure
	// may follow the response headers again.
	ResumedCall *Call
	// RoutesAttempts means that the protocol sends every attempt through Route or
	// SendUnrouted. Those then apply Policy.Limiter, with a limit for each endpoint.
	RoutesAttempts bool

	service      *service
	hedgeShare   float64
	attemptCount atomic.Int64
	routes       routeHistory
	deferral     *concurrencylimit.Deferral // if Route applies the limiter

	// What the earlier attempts may have done.
	mayHaveBeenApplied bool
	mayBeRunning       bool

	report           outcome.Report // of the latest attempt
	lastErr          error          // for the caller, from the latest attempt
	hasOwnConflict   bool
	isFailureCounted bool // by the breaker
}

// Run calls send for each attempt, until one succeeds or there is no further retry.
//
// An error that is not retried is returned as the Outcome had it, with a note if there
// is a reason to give. If a limit ends the call, the error is a [*retry.Error]. Either
// matches [retry.ErrOutcomeUnknown] if the request is a write that may have been applied.
func (c *Call) Run(ctx context.Context, send func(context.Context) Outcome) error {
	policy := c.Policy
	policy.If, policy.AttemptTimeout = nil, 0 // decideRetry and sendAttempt apply these
	if c.RoutesAttempts && policy.Limiter != nil {
		c.deferral = &concurrencylimit.Deferral{Context: ctx}
		ctx = c.deferral
	}
	_, err := retry.Do(ctx, policy, func(ctx context.Context) (*outcome.Report, error) {
		if c.deferral != nil {
			return &c.report, c.sendAndRecordRouted(ctx, send)
		}
		o := c.sendAttempt(ctx, send)
		return &c.report, c.recordOutcome(ctx, &o)
	})
	if err == nil {
		return c.lastErr // a definite error response ends the loop as a success does
	}
	return err
}

// sendAndRecordRouted makes an attempt that waits for its slot in Route. That also
// starts AttemptTimeout, so that the wait doesn't count against it.
func (c *Call) sendAndRecordRouted(ctx context.Context, send func(context.Context) Outcome) (err error) {
	if o := send(ctx); o.isNotAdmitted() {
		c.report, err = outcome.Report{}, o.Err
	} else {
		err = c.recordOutcome(ctx, &o)
	}
	c.report.QueueWait = c.deferral.GetQueueWait()
	return err
}

func (c *Call) sendAttempt(ctx context.Context, send func(context.Context) Outcome) Outcome {
	if c.ManagesTimeout || c.Policy.AttemptTimeout == 0 {
		return send(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, c.Policy.AttemptTimeout)
	defer cancel()
	o := send(ctx)
	o.Timeout = o.Timeout || deadline.Passed(ctx)
	return o
}

// recordOutcome sets c.report, and returns the error for the retry loop.
func (c *Call) recordOutcome(ctx context.Context, o *Outcome) error {
	c.mayHaveBeenApplied = c.mayHaveBeenApplied || o.Resent
	c.mayBeRunning = c.mayBeRunning || o.Resent
	isWrite := o.Err != nil && c.Idempotency != ReadOnly
	isInProgress := isWrite && o.InProgress && c.mayBeRunning
	c.hasOwnConflict = isInProgress || isWrite && o.Conflict && c.mayHaveBeenApplied
	o.Retryable = o.Retryable || isInProgress

	c.report = outcome.Report{Outcome: classifyOutcome(ctx, o), BeforeRetry: o.BeforeRetry}
	c.report.IsProvisional = o.HasBody && c.service.hasBodyFailure.Load()
	if c.report.Health == outcome.Unhealthy {
		c.report.IsRepeatedFailure, c.isFailureCounted = c.isFailureCounted, true
	}
	if o.Err == nil {
		if c.ResumedCall != nil {
			c.report.Class = outcome.Excluded
		}
		c.lastErr = nil
		return nil
	}

	decision := c.decideRetry(ctx, o)
	c.report.IsFinal, c.report.IsDeclined = !decision.isAllowed, decision.isDeclined
	c.mayHaveBeenApplied = c.mayHaveBeenApplied || o.mayHaveBeenApplied()
	c.mayBeRunning = c.mayBeRunning || o.Delivery == NoResponse
	c.lastErr = c.annotateError(o, decision.reason)
	if c.report.Class == outcome.ErrorResponse && !c.hasOwnConflict {
		return nil
	}
	if decision.isDeclined && c.report.Class == outcome.Failure {
		c.report.Class = outcome.ErrorResponse // as in retry.Do, so it refills the budget
	}
	return c.lastErr
}

// A retryDecision says whether the request may be sent again.
type retryDecision struct {
	isAllowed  bool
	isDeclined bool   // by Policy.If
	reason     string // why a Retryable outcome isn't retried
}

// decideRetry is the one decision function. The retry loop then applies its limits.
func (c *Call) decideRetry(ctx context.Context, o *Outcome) retryDecision {
	switch {
	case c.report.Class == outcome.ErrorResponse, c.report.Class == outcome.Excluded:
		return retryDecision{}
	case deadline.Ended(ctx):
		return retryDecision{isAllowed: true} // the loop stops, and its error says why
	case !o.Retryable:
		return retryDecision{}
	case o.RetryBlocker != "":
		return retryDecision{reason: o.RetryBlocker}
	case c.Idempotency == NotIdempotent && (o.Delivery != Unprocessed || c.mayHaveBeenApplied):
		return retryDecision{reason: "the request is not idempotent"}
	case c.Policy.If != nil && !c.Policy.If(o.Err):
		return retryDecision{isDeclined: true}
	default:
		return retryDecision{isAllowed: true}
	}
}

// annotateError returns o.Err with what the call knows about it.
func (c *Call) annotateError(o *Outcome, notRetriedReason string) error {
	err := o.Err
	isOutcomeUnknown := c.mayHaveBeenApplied && c.Idempotency != ReadOnly
	if isOutcomeUnknown || notRetriedReason != "" {
		err = &annotatedError{err, notRetriedReason, isOutcomeUnknown, c.hasOwnConflict}
	}
	if o.isThrottled() {
		err = retry.After(o.RetryAfter, err)
	}
	return err
}

// HasOwnConflict reports whether the last outcome was a conflict that an earlier attempt
// of this call may have caused. The protocol must then not return it as an ordinary
// response, from which the caller would conclude that the write had failed.
func (c *Call) HasOwnConflict() bool { return c.hasOwnConflict }

// NextAttempt counts one sending of the request, and returns its number, from 1. Run
// doesn't call it: a protocol that numbers its attempts calls it before each send.
func (c *Call) NextAttempt() int { return int(c.attemptCount.Add(1)) }

// AttemptCount returns how many times NextAttempt has been called.
func (c *Call) AttemptCount() int { return int(c.attemptCount.Load()) }

// Emit sends e to the policy's hook, if it has one, with the policy's name.
func (c *Call) Emit(ctx context.Context, e retry.Event) {
	if c.Policy.OnEvent != nil {
		e.Name = c.Policy.Name
		c.Policy.OnEvent(ctx, e)
	}
}

package retryclient

import (
	"context"
	"errors"
	"time"

	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/outcome"
)

// An Outcome describes how one attempt ended. The zero value is a success. If Err is
// nil, only HasBody is read.
type Outcome struct {
	// Err is nil for a success. For an error response, such as 503 or NOT_FOUND, it
	// describes that response. Events and Policy.If receive it, so it must hold no secrets.
	Err error
	// Delivery is what is known about the request's effect on the service.
	Delivery Delivery

	// Local means that the cause is in this process, as with a malformed request. The
	// attempt is not retried, and counts against neither the breaker nor the budget. If the
	// request was never sent, also set Delivery to [Unprocessed], or a write's error says
	// that it may have been applied.
	Local bool
	// Failure means that the service is at fault. The attempt counts against the breaker,
	// whether or not it is retried, and against the budget unless Policy.If declines it. A
	// closed breaker with the default Trip counts only the first failure of each call.
	Failure bool
	// Timeout marks a timeout for which [IsTimeout] of Err is false.
	Timeout bool
	// Throttled means that the service is over its limit, or sent a Retry-After delay.
	Throttled bool
	// RetryAfter is the Retry-After delay. If it is above 0, it implies Throttled.
	RetryAfter time.Duration

	// Retryable means that another attempt may end differently.
	Retryable bool
	// Persistent marks an error that would recur on this endpoint but perhaps not on
	// another, such as an expired certificate. Only [Call.Route] reads it.
	Persistent bool
	// RetryBlocker, if set, says why the request can't be sent again although the
	// outcome is Retryable, such as "the request body was consumed".
	RetryBlocker string

	// Conflict marks a response that a write also gets when an earlier attempt has
	// applied it, such as 412. See [Call.HasOwnConflict].
	Conflict bool
	// InProgress marks a response that a write also gets while an earlier attempt is
	// still running. If an earlier attempt had [NoResponse], it is retried.
	InProgress bool
	// Resent means that this attempt also sent the request another time, without a
	// response and without proof that it was unprocessed.
	Resent bool

	// Conclusive marks an error response that ends [Call.Hedge] as a success does.
	Conclusive bool
	// HasBody means that the response has a body that can still fail. If the caller
	// gets that body, the protocol must call [Call.EndBody].
	HasBody bool
	// BeforeRetry, if set, is called when a retry is scheduled, before its delay. It
	// should release the response's connection. The retry may still not be sent.
	BeforeRetry func(context.Context)
}

// A Delivery is what a failed attempt shows about the request's effect.
type Delivery uint8

// The values of Delivery.
const (
	// NoResponse means that the service did not respond. It may have applied the
	// request, and may still be running it. A gateway's own error is no response.
	NoResponse Delivery = iota
	// ServerError is a response that doesn't rule out an effect, such as 500.
	ServerError
	// Declined is a definite error response, such as "not found".
	Declined
	// Unprocessed means that there is proof that the service did not act: the request
	// was never sent, or the protocol guarantees it. Any request may be sent again.
	Unprocessed
)

// mayHaveBeenApplied reports whether a failed attempt may have had its effect.
func (o *Outcome) mayHaveBeenApplied() bool {
	return o.Delivery == NoResponse || o.Delivery == ServerError
}

func (o *Outcome) isThrottled() bool { return o.Throttled || o.RetryAfter > 0 }

// classifyOutcome is the one classification of an attempt that ran under ctx.
func classifyOutcome(ctx context.Context, o *Outcome) outcome.Outcome {
	if o.Err == nil {
		return outcome.Outcome{Class: outcome.Success, Health: outcome.Healthy}
	}
	isExpired := deadline.Passed(ctx)
	result := outcome.Outcome{Class: outcome.Failure, Health: outcome.Healthy}
	switch {
	case o.Delivery == Declined && !o.Local && !o.Failure && !o.Retryable && !o.isThrottled():
		result.Class = outcome.ErrorResponse
	case errors.Is(ctx.Err(), context.Canceled):
		return outcome.Outcome{Class: outcome.Canceled}
	case o.Local && !isExpired: // an expired deadline can look like a local cancellation
		return outcome.Outcome{Class: outcome.Excluded}
	case o.isThrottled():
		result.Class = outcome.Throttled
	case o.Timeout || isExpired || deadline.IsTimeout(o.Err):
		result = outcome.Outcome{Class: outcome.Timeout, Health: outcome.Unknown}
	case o.Delivery == Unprocessed: // such as an error from credentials, which is no sign of health
		result.Health = outcome.Unknown
	}
	if o.Failure {
		result.Health = outcome.Unhealthy
	}
	return result
}

package retryclient

import (
	"context"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/outcome"
)

// EndBody reports how the body of the call's response ended. Call it once, after Run.
// o.Err is nil if the body was read to its end or closed early. Otherwise EndBody sends
// a [retry.BodyFailed] event, and if o.Failure is set, it counts a failure against the
// breaker. An error after ctx has ended is the caller's own, and is treated as nil.
//
// A response normally counts as a success when its headers arrive, and that would hide a
// service whose bodies all fail. So after a body fails, a closed breaker counts each
// response with HasBody only when its body ends, until one ends without an error.
func (c *Call) EndBody(ctx context.Context, o Outcome) {
	hasFailed := o.Err != nil && !deadline.Ended(ctx)
	if hasFailed {
		c.Emit(ctx, retry.Event{Kind: retry.BodyFailed, Attempt: c.AttemptCount(), Err: o.Err})
	}
	switch {
	case hasFailed && o.Failure:
		c.service.hasBodyFailure.Store(true)
		c.RecordEndpointError()
		c.countBody(ctx, outcome.Unhealthy, o.Err)
	case !hasFailed && c.report.IsProvisional && c.report.Health == outcome.Healthy:
		c.service.hasBodyFailure.Store(false)
		c.countBody(ctx, outcome.Healthy, nil)
	}
}

// RecordEndpointError counts a failed body against the endpoint that sent it, once for
// each response. EndBody calls it, so a protocol needs it only before it resumes a body.
func (c *Call) RecordEndpointError() {
	if record := c.routes.recordBodyFailure.Swap(nil); record != nil {
		(*record)()
	}
}

// countBody counts one call against the breaker if it is closed. In any other state, the
// breaker has no use for a call that began earlier.
func (c *Call) countBody(ctx context.Context, health outcome.Health, err error) {
	breaker := c.Policy.Breaker
	if breaker == nil || breaker.State() != retry.Closed {
		return
	}
	report := &outcome.Report{Class: outcome.Progress, Health: health, IsFinal: true}
	_, _ = retry.Do(context.WithoutCancel(ctx), retry.Policy{Breaker: breaker}, func(context.Context) (*outcome.Report, error) {
		return report, err
	})
}

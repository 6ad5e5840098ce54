package retryhttp

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/retryclient"
	"github.com/retry/retry/retryhttp/internal/replay"
)

// A call is one request with all of its attempts.
type call struct {
	*retryclient.Call
	sender
	request       *http.Request
	origin        *origin
	attemptOffset int           // the attempts of earlier calls for the same response body
	start         time.Duration // a reading of clock.Now

	last attemptResult
}

// runCall sends req as a new call, with all of its attempts. resumed is nil, or the call
// whose body req refetches. defaultTimeout applies if the policy has no AttemptTimeout. If
// the error is nil, the response is in the call's last result, and the caller must close that.
func (t *Transport) runCall(req *http.Request, resumed *retryclient.Call, defaultTimeout time.Duration) (*call, error) {
	c := &call{transport: t, request: req, origin: t.getOrigin(req), start: clock.Now()}
	if hasBody(req) {
		c.body = replay.New(req, t.MaxBodyBuffer)
		defer c.body.Close()
	}
	var err error
	if c.Call, err = t.newEngineCall(req, c.origin); err != nil {
		return nil, err
	}
	c.ManagesTimeout, c.timeout = true, cmp.Or(c.Policy.AttemptTimeout, defaultTimeout)
	if resumed != nil {
		c.ResumedCall, c.attemptOffset = resumed, resumed.AttemptCount()
	}
	c.RoutesAttempts = t.Resolver != nil && req.URL != nil
	c.Idempotency = t.getIdempotency(req)
	c.idempotency = c.Idempotency
	ctx := req.Context()
	if c.Idempotency != retryclient.ReadOnly {
		ctx = shortenClientTimeout(req)
	}
	return c, c.finish(c.Run(ctx, c.sendNext))
}

// shortenClientTimeout returns a context for req that expires just before the Timeout of
// its http.Client, if that has one. After its Timeout, a Client keeps only the text of an
// error, which then can't match retry.ErrOutcomeUnknown.
func shortenClientTimeout(req *http.Request) context.Context {
	const maxMargin = 50 * time.Millisecond
	deadline, hasDeadline := req.Context().Deadline()
	if !hasDeadline || req.Cancel == nil { //nolint:staticcheck // a Client sets Cancel only if it has a Timeout
		return req.Context()
	}
	margin := min(time.Until(deadline)/10, maxMargin)
	ctx, cancel := context.WithDeadline(req.Context(), deadline.Add(-margin))
	_ = cancel // the response's body needs ctx, which ends with the request's context
	return ctx
}

// sendNext makes the next attempt, and keeps its result in place of the last.
func (c *call) sendNext(ctx context.Context) retryclient.Outcome {
	var result attemptResult
	var outcome retryclient.Outcome
	if c.canHedge() {
		result, outcome = c.sendHedged(ctx)
	} else {
		result, outcome = c.sendOnce(ctx, c.request)
	}
	if result.isNotAdmitted {
		return outcome
	}
	// If GetBody failed, the previous response is still the last.
	if !result.isBodyLost || errors.Is(result.err, replay.ErrChanged) || c.HasOwnConflict() {
		c.last.close()
		c.last = result
	}

	if c.body != nil && (outcome.Retryable || outcome.InProgress) {
		if err := c.body.Pause(); err != nil {
			outcome.RetryBlocker = err.Error()
		}
	}
	if outcome.Err != nil && outcome.HasBody {
		outcome.BeforeRetry = c.bufferLastResponse
	}
	return outcome
}

// sendOnce sends req, which is the call's request or a clone. Hedged attempts call it
// concurrently.
func (c *call) sendOnce(ctx context.Context, req *http.Request) (attemptResult, retryclient.Outcome) {
	ctx = withAttemptNumber(ctx, c.attemptOffset+c.NextAttempt())
	if c.RoutesAttempts {
		return c.sendRouted(ctx, req)
	}
	result := c.sendAttempt(ctx, req, c.transport.getBase(), c.origin)
	return result, c.buildOutcome(req, &result)
}

func (c *call) buildOutcome(req *http.Request, result *attemptResult) retryclient.Outcome {
	c.limitPredicateReads(req, result)
	return c.transport.buildOutcome(req, result)
}

// canHedge is false for an upgrade, as even a GET may start a session with one.
func (c *call) canHedge() bool {
	return c.CanHedge() && (c.body == nil || c.body.IsRepeatable()) && c.request.Header.Get("Upgrade") == ""
}

func (c *call) sendHedged(ctx context.Context) (attemptResult, retryclient.Outcome) {
	// A losing attempt can outlive RoundTrip, after which the caller may change its request.
	clone := c.request.Clone(c.request.Context())
	send := func(ctx context.Context) (attemptResult, retryclient.Outcome) { return c.sendOnce(ctx, clone) }
	return c.Hedge(ctx, send, attemptResult.close)
}

func (c *call) bufferLastResponse(ctx context.Context) {
	c.last.bufferAndClose(ctx, maxRetainedBytes, retainTimeout)
}

// finish returns nil if the caller gets the last response, and otherwise the error of
// RoundTrip. runErr is the result of the engine.
func (c *call) finish(runErr error) error {
	ctx, resp := c.request.Context(), c.last.response
	if resp != nil {
		c.last.restoreRequest(ctx)
	}
	if runErr == nil {
		return nil
	}
	if resp != nil && c.HasOwnConflict() && !isAlreadyDeleted(c.request, resp) {
		c.last.bufferAndClose(ctx, maxConflictBytes, conflictTimeout)
		return exposeTimeout(&ConflictError{Response: c.last.response, err: runErr})
	}
	_, isStoppedByLimit := errors.AsType[*retry.Error](runErr)
	if resp != nil && (!isStoppedByLimit || ctx.Err() == nil) {
		return nil
	}
	c.last.close()
	return exposeTimeout(runErr)
}

package retryhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/retryclient"
	"github.com/retry/retry/retryhttp/internal/resume"
)

// wrapBody adds stall detection and resumption to the body of the call's last response.
// That response's context is canceled when the body ends or is closed.
func (c *call) wrapBody() {
	if c.last.isBuffered || c.last.response.Body == http.NoBody {
		c.last.cancel(nil)
		return
	}
	config := resume.Config{StallTimeout: c.getStallTimeout(), Cancel: c.last.cancel, OnEnd: c.reportBodyEnd}
	isRepeatable := c.Idempotency == retryclient.ReadOnly && (!hasBody(c.request) || c.request.GetBody != nil)
	if isRepeatable && !c.transport.DisableResume {
		config.Fetch, config.Wait = c.refetchBody, c.waitToRefetch
		config.TimeLimit = cmp.Or(c.Policy.MaxElapsed, c.Policy.SoftMaxElapsed)
		if c.Policy.OnEvent != nil {
			config.OnResume = func(err error) { c.emitBodyEvent(retry.Resumed, 0, err) }
		}
	}
	resume.Wrap(c.request, c.last.response, config)
}

// limitPredicateReads applies the stall timeout to a body that a user's predicate may read.
func (c *call) limitPredicateReads(req *http.Request, result *attemptResult) {
	t, resp := c.transport, result.response
	hasPredicate := t.Retryable != nil || t.IsUnprocessed != nil || t.IsFailure != nil || t.RetryAfter != nil
	if hasPredicate && resp != nil && resp.Body != http.NoBody && !isUpgrade(resp) {
		resume.Wrap(req, resp, resume.Config{StallTimeout: c.getStallTimeout(), Cancel: result.cancel})
	}
}

func (c *call) getStallTimeout() time.Duration {
	return cmp.Or(c.Policy.Client.StallTimeout, c.transport.StallTimeout)
}

// refetchBody sends req as a new call. timeout is its default AttemptTimeout, so that
// a Read isn't blocked for ever by a server that has stopped responding.
func (c *call) refetchBody(req *http.Request, timeout time.Duration) (*http.Response, error) {
	if hasBody(req) {
		var err error
		if req.Body, err = req.GetBody(); err != nil {
			return nil, fmt.Errorf("GetBody: %w", err)
		}
	}
	refetch, err := c.transport.runCall(req, c.Call, timeout)
	if refetch != nil {
		for range refetch.AttemptCount() {
			c.NextAttempt()
		}
	}
	if err != nil {
		return nil, err
	}
	c.last.origin = refetch.last.origin
	// The attempt's own cancel releases its endpoint, and unlike that of req it acts at once.
	resume.Wrap(req, refetch.last.response, resume.Config{StallTimeout: -1, Cancel: refetch.last.cancel})
	return refetch.last.response, nil
}

// waitToRefetch applies the policy to a failed Read, as the engine does to a failed attempt.
func (c *call) waitToRefetch(ctx context.Context, failure resume.Failure) error {
	outcome := c.buildBodyOutcome(failure.Err)
	if outcome.Failure {
		c.RecordEndpointError()
	}
	if !outcome.Retryable {
		return errors.New("the error is not retryable")
	}
	err := outcome.Err
	if failure.IsAfterProgress && failure.Count == 1 { // Next would restart any other count
		err = retry.Progress(err)
	}
	delay, ok := c.Policy.Next(failure.Count, err)
	if !ok {
		return fmt.Errorf("the policy allows no retry after %d attempts", c.AttemptCount())
	}
	if delay >= failure.MaxWait {
		return fmt.Errorf("attempt %d would start after the time limit", c.AttemptCount()+1)
	}

	c.emitBodyEvent(retry.Retrying, delay, failure.Err)
	// The budget comes first, so that it learns of the failure before it grants another token.
	start := clock.Now()
	if err := c.waitForBudget(ctx, failure); err != nil {
		return err
	}
	if new(clock.Sleeper).Sleep(ctx, delay-(clock.Now()-start), c.Policy.Wake) {
		c.Policy.Wake = nil // it is closed
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	c.emitBodyEvent(retry.RetryStarted, delay, failure.Err)
	return nil
}

// waitForBudget charges a refetch to the budget. As the first attempt of a new call it would
// never wait, so a server that truncates every body would get ten times its load. A refetch
// after one that delivered new bytes is free.
func (c *call) waitForBudget(ctx context.Context, failure resume.Failure) error {
	if c.Policy.Budget == nil || failure.IsAfterProgress {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, min(failure.MaxWait, cmp.Or(c.Policy.MaxQueueWait, clock.Forever)))
	defer cancel()
	start := clock.Now()
	err := c.Policy.Budget.Wait(ctx)
	if elapsed := clock.Now() - start; err != nil || elapsed >= time.Millisecond {
		c.emitBodyEvent(retry.BudgetWaited, elapsed, nil)
	}
	return err
}

func (c *call) reportBodyEnd(err error) {
	var outcome retryclient.Outcome
	if err != nil {
		outcome = c.buildBodyOutcome(err)
	}
	ctx := c.request.Context()
	if errors.Is(err, resume.ErrDeadline) {
		ctx = context.WithoutCancel(ctx) // or EndBody would take the error for the caller's own
	}
	c.EndBody(ctx, outcome)
}

// buildBodyOutcome classifies a failed Read. A stall may mean that an HTTP/2 connection is
// dead, so it is recorded as a timeout, or every refetch would use that connection.
func (c *call) buildBodyOutcome(err error) retryclient.Outcome {
	if origin := c.last.origin; origin.getProtocol() == protocolMultiplexed && errors.Is(err, os.ErrDeadlineExceeded) {
		origin.recordTimeout(origin.http2ResponseCount.Load())
	}
	return c.transport.buildErrorOutcome(&attemptResult{err: redactError(err, c.request.URL), kind: classifyError(err)})
}

func (c *call) emitBodyEvent(kind retry.EventKind, delay time.Duration, err error) {
	if err != nil {
		err = redactError(err, c.request.URL)
	}
	c.Emit(c.request.Context(), retry.Event{Kind: kind, Attempt: c.AttemptCount(), Delay: delay, Elapsed: clock.Now() - c.start, Err: err})
}

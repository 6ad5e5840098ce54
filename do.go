package retry

import (
	"context"

	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/resultctx"
)

// An Op is a call that can fail. Each combinator of this package takes an Op
// and returns one.
type Op[T any] = func(context.Context) (T, error)

// A Plan is what [Do] follows: a [Schedule], or a [Policy] around one.
type Plan interface{ Schedule | Policy }

// Do calls op until it succeeds or the plan says to stop. It returns the value
// of the last attempt.
//
// An error that is [Permanent], or that the policy's If declines, comes back as
// op returned it. Every other failure is an [*Error].
//
// If ctx has already ended, op is not called. If the next delay would pass the
// deadline of ctx, or MaxElapsed, Do returns at once instead of waiting. Do
// looks at ctx, not at op's error, so an attempt's own timeout is retried.
//
// A run has no limits if its schedule never ends, and it has no time limit and
// no deadline. Such a run waits out an open breaker and an empty budget. Only
// Permanent, If, MaxQueueWait and ctx end it.
func Do[T any, P Plan](ctx context.Context, plan P, op Op[T]) (result T, err error) {
	// Most first attempts succeed and need no state, so they skip the loop.
	if isSimplePlan(&plan) && ctx.Err() == nil {
		if result, err = op(ctx); err == nil {
			return result, nil
		}
	}
	return runLoop(ctx, &plan, op, nil, result, err)
}

// Run is [Do] for a function that returns only an error.
func Run[P Plan](ctx context.Context, plan P, op func(context.Context) error) error {
	_, err := Do(ctx, plan, func(ctx context.Context) (struct{}, error) { return struct{}{}, op(ctx) })
	return err
}

// Poll is [Do] that also retries a result for which done is false. Such a
// result isn't an error, so the policy's If doesn't see it and its Budget
// doesn't delay the next attempt. Errors are retried as in Do.
//
// If the next delay would pass the deadline or MaxElapsed, Poll makes one last
// attempt shortly before that limit. If the schedule never ends, Poll waits
// out an open breaker.
func Poll[T any, P Plan](ctx context.Context, plan P, op Op[T], done func(T) bool) (T, error) {
	if done == nil {
		panicInvalidArgument("done must be a function", "Poll", "nil")
	}
	var zero T
	return runLoop(ctx, &plan, op, done, zero, nil)
}

func isSimplePlan[P Plan](plan *P) bool {
	if policy, ok := any(plan).(*Policy); ok {
		return policy.isSimple()
	}
	return any(plan).(*Schedule).isFormula()
}

// runLoop is the one retry loop. If err isn't nil, the first attempt has already
// returned result and err.
func runLoop[T any, P Plan](ctx context.Context, plan *P, op Op[T], done func(T) bool, result T, err error) (T, error) {
	var r run
	switch plan := any(plan).(type) {
	case *Policy:
		r.Policy = *plan
	case *Schedule:
		r.Schedule = *plan
	}
	r.start(ctx, done != nil)

	var lastResult T // of the last attempt that no breaker rejected
	if err != nil {
		report, _ := any(result).(*outcome.Report)
		r.endAttempt(ctx, err, report)
	} else {
		if reason := r.waitForAdmission(ctx); reason != nil {
			return lastResult, r.giveUp(ctx, reason)
		}
		result, err = runAttempt(ctx, &r, op)
	}
	for err != nil || done != nil && !done(result) {
		if r.wasSent {
			releaseResult(&r, lastResult)
			lastResult = result
		}
		if reason := r.waitForRetry(ctx); reason != nil {
			return lastResult, r.giveUp(ctx, reason)
		}
		result, err = runAttempt(ctx, &r, op)
	}
	if r.step > 0 {
		r.emitEvent(ctx, Event{Kind: Recovered, Err: r.previousErr})
	}
	releaseResult(&r, lastResult)
	return result, nil
}

// runAttempt calls op, unless the policy's breaker rejects it, and records the outcome.
func runAttempt[T any](ctx context.Context, r *run, op Op[T]) (result T, err error) {
	defer r.abortAttempt() // if op or a hook panics
	attemptCtx, err := r.beginAttempt(ctx)
	if err != nil {
		return result, err
	}
	if r.AttemptTimeout == 0 {
		result, err = op(attemptCtx)
	} else {
		result, err = resultctx.Within(attemptCtx, r.AttemptTimeout, op)
	}
	report, _ := any(result).(*outcome.Report)
	r.endAttempt(ctx, err, report)
	return result, err
}

// releaseResult ends the context of an earlier result, which the caller will never see.
func releaseResult[T any](r *run, result T) {
	if r.AttemptTimeout != 0 {
		resultctx.Release(result)
	}
}

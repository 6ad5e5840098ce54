package retry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/resultctx"
)

// With returns op with retries: an Op that calls [Do].
func With[T any, P Plan](plan P, op Op[T]) Op[T] {
	return func(ctx context.Context) (T, error) { return Do(ctx, plan, op) }
}

// Fallback returns an Op that calls otherwise, with the error, when op fails.
// It does so for every error, even a [Permanent] one or that of a finished
// context. To try the same call elsewhere, use [Failover].
func Fallback[T any](op Op[T], otherwise func(context.Context, error) (T, error)) Op[T] {
	return func(ctx context.Context) (T, error) {
		value, err := op(ctx)
		if err != nil {
			defer resultctx.Release(value)
			return otherwise(ctx, err)
		}
		return value, nil
	}
}

// Failover returns an Op that calls each of ops in order, until one succeeds.
// It skips an op that a [Breaker] rejects. It stops at a [Permanent] error, and when
// the context ends. It panics if there are no ops. For equal replicas, use a [Balancer].
//
// If every op was rejected, the error is the rejection with the shortest cooldown.
// Otherwise it holds the failures, each with the number of its op, and none of the
// rejections. The value beside it is that of the last failure. Failover closes any
// reader that it discards.
//
// If an op uses up the AttemptTimeout of an enclosing [Do], the next attempt starts at
// the op after it. Under [Hedge], each hedged attempt starts one op later. Both wrap around.
func Failover[T any](ops ...Op[T]) Op[T] {
	if len(ops) == 0 {
		panicInvalidArgument[string]("it needs at least one op", "Failover")
	}
	if slices.ContainsFunc(ops, func(op Op[T]) bool { return op == nil }) {
		panicInvalidArgument("each op must be a function", "Failover", "nil")
	}
	ops = slices.Clone(ops)
	return func(ctx context.Context) (T, error) { return runFailover(ctx, ops) }
}

func runFailover[T any](ctx context.Context, ops []Op[T]) (T, error) {
	var (
		failedValue       T
		failures          []failoverFailure
		earliestRejection error
	)
	shift := getFailoverShift(ctx)
	if shift != 0 {
		// A nested Failover shifts only when this one has wrapped around, so that every
		// op is reached before one is repeated.
		ctx = withFailoverShift(ctx, shift/len(ops))
	}
	callCount := 0
	for callCount < len(ops) && ctx.Err() == nil {
		index := (shift + callCount) % len(ops)
		callCount++
		value, err := ops[index](ctx)
		if err == nil {
			resultctx.Close(failedValue)
			return value, nil
		}
		failure, rejection := splitRejection(err)
		if failure == nil {
			resultctx.Close(value)
			earliestRejection = selectEarliestRejection(earliestRejection, rejection)
			continue
		}
		resultctx.Close(failedValue)
		failedValue = value
		failures = append(failures, failoverFailure{index + 1, failure})
		if IsPermanent(failure) {
			return failedValue, &failoverError{failures}
		}
	}
	if callCount < len(ops) {
		failures = append(failures, failoverFailure{err: getContextError(ctx)})
	}
	switch {
	case len(failures) == 0:
		return failedValue, earliestRejection
	case callCount == 0:
		return failedValue, getContextError(ctx)
	case deadline.Passed(ctx):
		nextShift := shift + callCount
		deriveContext := func(ctx context.Context) context.Context { return withFailoverShift(ctx, nextShift) }
		return failedValue, &routedError{error: &failoverError{failures}, deriveContext: deriveContext}
	default:
		return failedValue, &failoverError{failures}
	}
}

// splitRejection separates an op's failure from a breaker's rejection. An inner
// loop that failed and was then rejected gives both.
func splitRejection(err error) (failure, rejection error) {
	if m := readMarks(err); m.isPermanent || !m.isRejected {
		return err, nil
	}
	if inner, ok := errors.AsType[*Error](err); ok {
		return inner.Last, inner.Reason
	}
	return nil, err
}

// selectEarliestRejection returns the rejection with the shorter cooldown. a may be nil.
func selectEarliestRejection(a, b error) error {
	if a == nil || readMarks(b).cooldown < readMarks(a).cooldown {
		return b
	}
	return a
}

// A failoverError joins the failures of a Failover, and prints on one line.
type failoverError struct{ failures []failoverFailure }

type failoverFailure struct {
	opNumber int // from 1; 0 for the context's error
	err      error
}

func (e *failoverError) Unwrap() []error {
	errs := make([]error, len(e.failures))
	for i, failure := range e.failures {
		errs[i] = failure.err
	}
	return errs
}

func (e *failoverError) Error() string {
	texts := make([]string, len(e.failures))
	for i, failure := range e.failures {
		texts[i] = failure.err.Error()
		if failure.opNumber > 0 {
			texts[i] = fmt.Sprintf("failover op %d: %v", failure.opNumber, failure.err)
		}
	}
	return strings.Join(texts, "; ")
}

// failoverShiftKey is the context key for the offset of the op at which a Failover starts.
type failoverShiftKey struct{}

func getFailoverShift(ctx context.Context) int {
	shift, _ := ctx.Value(failoverShiftKey{}).(int)
	return shift
}

func withFailoverShift(ctx context.Context, shift int) context.Context {
	return context.WithValue(ctx, failoverShiftKey{}, shift)
}

// shiftFailover makes a Failover under ctx start n ops later.
func shiftFailover(ctx context.Context, n int) context.Context {
	if n == 0 {
		return ctx
	}
	return withFailoverShift(ctx, getFailoverShift(ctx)+n)
}

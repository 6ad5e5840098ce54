package retry

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// These errors are for [errors.Is]. The message of the error that matches one gives
// the cause and its values.
var (
	// ErrExhausted means that a limit was reached: the schedule's, a time limit
	// or MaxRetryAfter.
	ErrExhausted error = &sentinelError{"retries exhausted"}
	// ErrBudget means that the [Budget] had no token for a retry in time. To an outer
	// [Do] it is an ordinary error.
	ErrBudget error = &sentinelError{"retry budget exhausted"}
	// ErrOpen matches every rejection by a [Breaker]; see [OpenError].
	ErrOpen error = &sentinelError{"breaker is open"}
	// ErrNotAdmitted means that a [Throttle] or a [Limiter] did not admit an attempt
	// within MaxQueueWait or before the deadline. That attempt was not sent.
	ErrNotAdmitted error = &sentinelError{"attempt not admitted"}
	// ErrOutcomeUnknown matches the error of an HTTP or gRPC write that the server
	// may or may not have applied. Read the resource before you repeat the write.
	ErrOutcomeUnknown error = &sentinelError{"the write may or may not have been applied"}
)

// A sentinelError has a type of its own so that a type switch can select it.
type sentinelError struct{ text string }

func (e *sentinelError) Error() string { return e.text }

// An Error says why a run gave up. [errors.Is] and [errors.As] find both
// Reason and Last.
type Error struct {
	// Attempts is the number of attempts made. A breaker's rejection isn't one.
	Attempts int
	// Reason matches ErrExhausted, ErrBudget, ErrOpen, ErrNotAdmitted, or the error
	// and the cause of the context.
	Reason error
	// Last is the error of the last attempt. It is nil if no attempt was made, or
	// if Poll's last attempt succeeded but wasn't done.
	Last error

	name string
}

func (e *Error) Error() string {
	var b strings.Builder
	b.WriteString("retry: ")
	if e.name != "" {
		b.WriteString(strconv.Quote(e.name) + " ")
	}
	b.WriteString("gave up after " + strconv.Itoa(e.Attempts) + " attempt")
	if e.Attempts != 1 {
		b.WriteByte('s')
	}
	if e.Reason != nil {
		b.WriteString(" (" + e.Reason.Error() + ")")
	}
	if e.Last != nil {
		b.WriteString(": " + e.Last.Error())
	}
	return b.String()
}

// Unwrap returns those of Reason and Last that are set.
func (e *Error) Unwrap() []error {
	return slices.DeleteFunc([]error{e.Reason, e.Last}, func(err error) bool { return err == nil })
}

// A reasonError matches a sentinel error, and has a more specific message.
type reasonError struct {
	text     string
	sentinel error
}

func newReasonError(sentinel error, format string, args ...any) error {
	return &reasonError{fmt.Sprintf(format, args...), sentinel}
}

func (e *reasonError) Error() string { return e.text }
func (e *reasonError) Unwrap() error { return e.sentinel }

// getContextError returns nil, or an error that matches both the error and the
// cause of ctx.
func getContextError(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return nil
	}
	cause := context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// An argumentError is the value of every panic over an invalid argument.
type argumentError struct{ call, rule string }

func (e *argumentError) Error() string { return "retry: " + e.call + ": " + e.rule }

// panicInvalidArgument panics with the call, its arguments and the rule that they violate.
func panicInvalidArgument[A any](rule, name string, args ...A) {
	panic(&argumentError{formatCall(name, args...), rule})
}

// recoverArgumentError runs build, and returns the argumentError of a constructor in
// it. So parsed values are validated by the constructors' own rules.
func recoverArgumentError(build func()) (argErr *argumentError) {
	defer func() {
		r := recover()
		argErr, _ = r.(*argumentError)
		if r != nil && argErr == nil {
			panic(r)
		}
	}()
	build()
	return nil
}

func formatCall[A any](name string, args ...A) string {
	texts := make([]string, len(args))
	for i, arg := range args {
		texts[i] = fmt.Sprint(arg)
	}
	return name + "(" + strings.Join(texts, ", ") + ")"
}

func checkFactor(name string, factor float64) {
	if !(factor >= 1 && factor <= math.MaxFloat64) {
		panicInvalidArgument("the factor must be a finite number, at least 1", name, factor)
	}
}

func checkDelay(name string, d time.Duration) {
	if d < 0 {
		panicInvalidArgument("a duration must not be negative", name, d)
	}
}

func checkPositive(name string, d time.Duration) {
	if d <= 0 {
		panicInvalidArgument("the duration must be above 0", name, d)
	}
}

// checkField panics if the named struct field is negative or NaN.
func checkField[N int | float64 | time.Duration](name string, value N) {
	if value < 0 || math.IsNaN(float64(value)) {
		panic(&argumentError{fmt.Sprint(name, " is ", value), "it must be 0 or more"})
	}
}

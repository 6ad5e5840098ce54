// Package deadline reports whether a context or an error has timed out.
package deadline

import (
	"context"
	"errors"
	"time"
)

// Passed reports whether ctx has timed out, or has a deadline that is now or
// earlier. A deadline passes a moment before ctx.Err says so, as when
// http.Client's Timeout expires.
func Passed(ctx context.Context) bool {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return true
	}
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) <= 0
}

// Ended reports whether the caller has stopped waiting: ctx has ended, or its
// deadline has passed.
func Ended(ctx context.Context) bool { return ctx.Err() != nil || Passed(ctx) }

type timeouter interface {
	error
	Timeout() bool
}

// IsTimeout reports whether err is a timeout, as those of the packages context,
// net and os say that they are.
func IsTimeout(err error) bool {
	timeout, ok := errors.AsType[timeouter](err)
	return ok && timeout.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

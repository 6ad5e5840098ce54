package resume

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/retry/retry/internal/deadline"
)

// ErrDeadline marks a body that was stalled or being resumed when the deadline of its
// request passed. It is only passed to Config.OnEnd.
var ErrDeadline = fmt.Errorf("retryhttp: response body failed: %w", context.DeadlineExceeded)

var errTimeLimit = errors.New("time limit reached")

// A stallError reports a Read that was blocked for timeout. It is a [net.Error].
type stallError struct{ timeout time.Duration }

func (e stallError) Error() string {
	return fmt.Sprintf("retryhttp: response body stalled: no data within the StallTimeout of %v", e.timeout)
}
func (stallError) Unwrap() error   { return os.ErrDeadlineExceeded }
func (stallError) Timeout() bool   { return true }
func (stallError) Temporary() bool { return true }

// A mismatchError reports a refetched response whose bytes don't continue the body.
type mismatchError struct{ error }

func newMismatchError(format string, args ...any) error {
	return mismatchError{fmt.Errorf(format, args...)}
}

func isMismatch(err error) bool {
	_, ok := err.(mismatchError) //nolint:errorlint // a wrapped one is from a nested client's body
	return ok
}

// A resumeError reports a failed resumption. It is a [net.Error].
type resumeError struct {
	original error // the truncation or stall
	offset   int64
	cause    error
}

func (e *resumeError) Error() string {
	return fmt.Sprintf("%v (cannot resume body at offset %d: %v)", e.original, e.offset, e.cause)
}

// Unwrap omits a cause that matches io.EOF, which a caller could take for the body's end.
func (e *resumeError) Unwrap() []error {
	if errors.Is(e.cause, io.EOF) {
		return []error{e.original}
	}
	return []error{e.original, e.cause}
}

func (e *resumeError) Timeout() bool {
	return deadline.IsTimeout(e.original) || deadline.IsTimeout(e.cause)
}
func (e *resumeError) Temporary() bool { return e.Timeout() }

package retryclient

import (
	"context"
	"net/url"
	"strings"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/deadline"
	"github.com/retry/retry/internal/redact"
)

// An annotatedError adds what a call knows to the error of one attempt.
type annotatedError struct {
	err              error
	notRetriedReason string
	isOutcomeUnknown bool
	isOwnConflict    bool
}

func (e *annotatedError) Error() string {
	var notes []string
	if e.notRetriedReason != "" {
		notes = append(notes, "not retried: "+e.notRetriedReason)
	}
	if e.isOwnConflict {
		notes = append(notes, "an earlier attempt may have caused this conflict")
	}
	if e.isOutcomeUnknown {
		notes = append(notes, retry.ErrOutcomeUnknown.Error())
	}
	return e.err.Error() + " (" + strings.Join(notes, "; ") + ")"
}

func (e *annotatedError) Unwrap() error { return e.err }

func (e *annotatedError) Is(target error) bool {
	return e.isOutcomeUnknown && target == retry.ErrOutcomeUnknown
}

// IsTimeout reports whether err is [context.DeadlineExceeded], or has a Timeout method
// that returns true.
func IsTimeout(err error) bool { return deadline.IsTimeout(err) }

// HasDeadlinePassed reports whether ctx has timed out. It is true a moment before
// ctx.Err says so, when a library's own timer may already have failed the attempt.
func HasDeadlinePassed(ctx context.Context) bool { return deadline.Passed(ctx) }

// RedactName returns a URL, a target or a name without its user info and its query.
func RedactName(name string) string { return redact.Name(name) }

// RedactText removes the user info and the query of u from the message of an error
// about a request for u, which may be nil.
func RedactText(text string, u *url.URL) string { return redact.Text(text, u) }

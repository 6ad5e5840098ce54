package retryhttp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// A StatusError stands for a response, in events and for a policy's If. It
// holds none of the server's text. It may be wrapped, so find it with
// [errors.AsType].
type StatusError struct {
	Method string // of the request
	Code   int
}

func (e StatusError) Error() string {
	return strings.TrimSpace(e.Method + ": status " + strconv.Itoa(e.Code) + " " + http.StatusText(e.Code))
}

// As lets [errors.As] find a StatusError as a *StatusError too.
func (e StatusError) As(target any) bool {
	pointer, ok := target.(**StatusError)
	if ok {
		*pointer = new(e)
	}
	return ok
}

// A ConflictError reports a conflict, such as 412, that an earlier attempt of the same
// write may have caused by succeeding. It wraps a [StatusError], and matches
// [retry.ErrOutcomeUnknown].
type ConflictError struct {
	// Response is the conflict. Its body is in memory, and needn't be closed. If it was
	// too large or too slow to keep whole, reading it ends in [io.ErrUnexpectedEOF].
	Response *http.Response

	err error
}

func (e *ConflictError) Error() string { return e.err.Error() }
func (e *ConflictError) Unwrap() error { return e.err }

// annotateRedirectedWrite makes err match retry.ErrOutcomeUnknown if req follows a 301, 302
// or 303 to a write. A server sends those after it has applied one, and the caller never
// sees that response.
func annotateRedirectedWrite(req *http.Request, err error) error {
	for resp := req.Response; resp != nil && resp.Request != nil; resp = resp.Request.Response {
		if resp.StatusCode <= http.StatusSeeOther && !isSafeMethod(resp.Request.Method) {
			return exposeTimeout(&redirectedWriteError{err, StatusError{resp.Request.Method, resp.StatusCode}})
		}
	}
	return err
}

type redirectedWriteError struct {
	err      error
	redirect StatusError
}

func (e *redirectedWriteError) Error() string {
	return fmt.Sprintf("%v (after %v; %v)", e.err, e.redirect, retry.ErrOutcomeUnknown)
}
func (e *redirectedWriteError) Unwrap() error      { return e.err }
func (*redirectedWriteError) Is(target error) bool { return target == retry.ErrOutcomeUnknown }

// redactError removes the query and the user info of u from the text of err.
func redactError(err error, u *url.URL) error {
	// A Base that is built on a Client names the URL, as the caller's Client will.
	if urlErr, ok := err.(*url.Error); ok && urlErr.Err != nil { //nolint:errorlint // only the outermost can be removed
		err = urlErr.Err
	}
	if u == nil || u.RawQuery == "" && u.User == nil {
		return err
	}
	if text := retryclient.RedactText(err.Error(), u); text != err.Error() {
		return exposeTimeout(&redactedError{text, err})
	}
	return err
}

type redactedError struct {
	text string
	err  error
}

func (e *redactedError) Error() string { return e.text }
func (e *redactedError) Unwrap() error { return e.err }

// A classifiedError carries what a trace has shown to the default predicates, when a
// user's predicate calls them.
type classifiedError struct {
	error
	kind errorKind
}

func (e *classifiedError) Unwrap() error { return e.error }

// withErrorKind returns err as it is, unless classifyError would give another kind.
func withErrorKind(err error, kind errorKind) error {
	if classifyError(err) == kind {
		return err
	}
	return &classifiedError{err, kind}
}

// A timeoutError is a net.Error itself, because url.Error.Timeout doesn't unwrap.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }

// exposeTimeout gives err a Timeout method, if it only wraps a timeout.
func exposeTimeout(err error) error {
	netErr, ok := err.(net.Error) //nolint:errorlint // as in url.Error.Timeout
	if ok && netErr.Timeout() || !retryclient.IsTimeout(err) {
		return err
	}
	return timeoutError{err}
}

func newAttemptTimeoutError(timeout time.Duration) error {
	return timeoutError{fmt.Errorf("no response within the AttemptTimeout of %v: %w", timeout, context.DeadlineExceeded)}
}

// hasCause reports whether match accepts err, or an error that repeated Unwrap reaches.
func hasCause(err error, match func(error) bool) bool {
	return err != nil && (match(err) || hasCause(errors.Unwrap(err), match))
}

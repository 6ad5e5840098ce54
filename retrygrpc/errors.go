package retrygrpc

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// A statusError gives an error a status. It has its own GRPCStatus method, because the
// status package replaces the message of a status that is only wrapped.
type statusError struct {
	error
	status *status.Status
}

func (e *statusError) Unwrap() error              { return e.error }
func (e *statusError) GRPCStatus() *status.Status { return e.status }

// A redactedError replaces the message of an error.
type redactedError struct {
	message string
	cause   error
}

func (e *redactedError) Error() string { return e.message }
func (e *redactedError) Unwrap() error { return e.cause }

// redactError removes the secrets of target, which a resolver or a dialer may quote,
// from the message of err. It returns err itself if there is nothing to remove.
func redactError(err error, target string) error {
	_, query, _ := strings.Cut(target, "?")
	if query == "" && !strings.Contains(target, "@") {
		return err
	}
	message := err.Error()
	redacted := retryclient.RedactText(message, &url.URL{RawQuery: query})
	if redacted == message {
		return err
	}
	return &statusError{&redactedError{redacted, err}, status.Convert(err)}
}

// addStatus turns an error of the engine into the error for the caller.
func (c *call) addStatus(ctx context.Context, err error) error {
	s := c.getLastStatus()
	gaveUp, ok := err.(*retry.Error) //nolint:errorlint // only this call's own loop counts
	switch {
	case !ok && errors.Is(c.lastErr, err):
		return err // grpc's own error, with nothing added
	case !ok && s != nil:
	case ctx.Err() != nil:
		if ended := status.FromContextError(ctx.Err()); ended.Code() != s.Code() {
			s = ended
		}
	case ok && errors.Is(gaveUp.Reason, retry.ErrOpen):
		if s.Code() != codes.Unavailable {
			s = status.New(codes.Unavailable, retry.ErrOpen.Error())
		}
	case s != nil:
	case errors.Is(err, retry.ErrNotAdmitted) && !errors.Is(err, context.DeadlineExceeded):
		s = status.New(codes.ResourceExhausted, err.Error())
	default:
		s = status.FromContextError(err)
	}
	return &statusError{err, s}
}

// getLastStatus returns the status of the latest attempt, or nil if there was none.
//
// A conflict that the call may itself have caused would tell the caller that the call
// had no effect, which is unknown. So it gets the code of the earlier attempt, as it
// would with no retries.
func (c *call) getLastStatus() *status.Status {
	last, earlier := status.Convert(c.lastErr), c.ambiguousStatus.Load()
	if !c.HasOwnConflict() || earlier == nil {
		return last
	}
	merged := earlier.Proto()
	merged.Message = fmt.Sprintf("%s (that attempt may have been applied, as another then got %s: %s)",
		earlier.Message(), last.Code(), last.Message())
	return status.FromProto(merged)
}

// annotateStreamError makes the error of an established stream match
// [retry.ErrOutcomeUnknown], if the call is a write that may have been applied.
func (c *call) annotateStreamError(err error) error {
	if err == nil || isEOF(err) {
		return err
	}
	s := status.Convert(err)
	if !isAmbiguousCode(s.Code()) || errors.Is(err, retry.ErrOutcomeUnknown) || c.getIdempotency() == retryclient.ReadOnly {
		return err
	}
	return &statusError{fmt.Errorf("%w (%w)", err, retry.ErrOutcomeUnknown), s}
}

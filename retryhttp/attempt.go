package retryhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retry/retry/retryclient"
	"github.com/retry/retry/retryhttp/internal/replay"
	"github.com/retry/retry/retryhttp/internal/resume"
)

// A sender holds what the attempts of one request share. It doesn't change, so
// hedged attempts can use it concurrently.
type sender struct {
	transport   *Transport
	body        *replay.Body // nil if the request has none
	idempotency retryclient.Idempotency
	timeout     time.Duration // AttemptTimeout; 0 is none
}

// An attemptResult is an error, or else a response.
type attemptResult struct {
	response    *http.Response
	cancel      context.CancelCauseFunc // ends the context of response
	isBuffered  bool                    // the body of response is in memory, and the original is closed
	request     *http.Request           // as given to sendAttempt
	sentRequest *http.Request           // as given to Base
	origin      *origin                 // of the connection

	err  error
	kind errorKind

	isUnprocessed   bool // the server provably didn't act on this attempt
	mayHaveRepeated bool // Base resent the request after a send that may have been applied
	isBodyLost      bool // the body couldn't be opened, so Base wasn't called
	isNotAdmitted   bool // the limiter had no slot, so nothing was sent
	isConnSkipped   bool // the tracer closed the pooled connection that Base chose
}

// An attempt is one call of Base.
type attempt struct {
	request http.Request
	ctx     context.Context
	cancel  context.CancelCauseFunc
	tracer  *tracer // nil for a read over plain HTTP/1

	timeout time.Duration
	timer   *time.Timer   // nil if timeout is 0
	state   atomic.Uint32 // if there is a timer
}

// The states of an attempt.
const (
	attemptWaiting = iota
	attemptTimedOut
	attemptReturned
)

var errNoResponse = errors.New("retryhttp: Base returned neither a response nor an error")

// sendAttempt sends req through base, once. origin is the state of the connections
// that base has for req's URL. The context of the attempt is derived from ctx, and
// lasts until the result's cancel is called.
func (s *sender) sendAttempt(ctx context.Context, req *http.Request, base http.RoundTripper, origin *origin) attemptResult {
	replacesConn := origin.shouldReplaceConnection()
	for skipCount := 1; ; skipCount++ {
		result := s.callBase(ctx, req, base, origin, replacesConn && skipCount < maxSkipFailures)
		if !result.isConnSkipped || ctx.Err() != nil {
			result.origin = origin
			return result
		}
	}
}

// maxSkipFailures bounds the calls of Base that fail only because the tracer closed a
// pooled connection. Usually net/http takes the next connection by itself.
const maxSkipFailures = 100

func (s *sender) callBase(ctx context.Context, req *http.Request, base http.RoundTripper, origin *origin, replacesConn bool) attemptResult {
	body := req.Body
	if s.body != nil {
		var err error
		if body, err = s.body.Open(); err != nil {
			return attemptResult{err: err, kind: errorLocal, isUnprocessed: true, isBodyLost: true}
		}
	}
	a := s.newAttempt(ctx, req, body, base, origin.getProtocol(), replacesConn)
	acceptsGzip := resume.AcceptGzip(&a.request, base)
	earlierResponseCount := origin.http2ResponseCount.Load()
	resp, err := base.RoundTrip(&a.request)
	isTimedOut := a.stopTimer()

	if err == nil && resp != nil && !isTimedOut {
		origin.recordResponse(resp)
		if acceptsGzip {
			resp.Request = &a.request // which restoreRequest replaces, with its Accept-Encoding
			resume.Decompress(resp)
		}
		return a.finishWithResponse(resp, req)
	}
	a.cancel(nil)
	if err == nil && resp != nil && resp.Body != nil {
		_ = resp.Body.Close()
	}
	result := a.finishWithError(cmp.Or(err, errNoResponse), isTimedOut, ctx.Err() != nil)
	switch {
	case result.kind == errorLocal && retryclient.HasDeadlinePassed(ctx): // http.Client's Timeout can appear as a cancellation
		result.kind = errorTransient
	case result.kind == errorPermanent && origin.isWithinGracePeriod(result.err):
		result.kind = errorTransient
	case a.tracer != nil && a.tracer.getState().isHTTP2 && retryclient.IsTimeout(result.err) && !a.request.Close:
		origin.recordTimeout(earlierResponseCount)
	}
	return result
}

func (s *sender) newAttempt(ctx context.Context, req *http.Request, body io.ReadCloser, base http.RoundTripper, protocol protocol, replacesConn bool) *attempt {
	a := &attempt{timeout: s.timeout}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	if a.timeout != 0 {
		a.ctx = timeoutContext{a.ctx}
		a.timer = time.AfterFunc(a.timeout, a.expire)
	}

	// A trace tells about TLS, tunnels, HTTP/2, encoding errors and effects. A plain read has none.
	ctx = a.ctx
	isRead := s.idempotency == retryclient.ReadOnly && s.body == nil
	mayFailToEncode := req.ContentLength != 0 || req.Host != "" && (req.URL == nil || req.Host != req.URL.Host)
	if !isRead || protocol != protocolPlainHTTP1 || replacesConn || mayFailToEncode {
		a.tracer = &tracer{cancel: a.cancel, isIdempotent: s.idempotency != retryclient.NotIdempotent, isRead: isRead, assumesHTTP2: isRead && protocol == protocolMultiplexed}
		ctx = a.tracer.attach(ctx)
	}
	a.request = *req.WithContext(ctx)
	if a.tracer == nil {
		return a
	}

	switch {
	case !replacesConn:
	case protocol != protocolMultiplexed && (s.body == nil || s.body.IsRepeatable()):
		a.tracer.needsNewConn = true
	default: // the connection takes no further request, and its open streams continue
		a.request.Close = true
	}
	if s.body != nil {
		a.setBody(s.body, body)
	}
	_, a.tracer.isStandardBase = base.(*http.Transport)
	a.tracer.isResentAfterEOF = isResentAfterEOF(&a.request)
	return a
}

func (a *attempt) expire() {
	if a.state.CompareAndSwap(attemptWaiting, attemptTimedOut) {
		a.cancel(newAttemptTimeoutError(a.timeout))
	}
}

// stopTimer reports whether the attempt has timed out.
func (a *attempt) stopTimer() bool {
	if a.timer == nil {
		return false
	}
	defer a.timer.Stop()
	return !a.state.CompareAndSwap(attemptWaiting, attemptReturned)
}

func (a *attempt) finishWithResponse(resp *http.Response, req *http.Request) attemptResult {
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	if resp.Request == nil && resp.StatusCode >= 400 { // for DefaultIsUnprocessed
		resp.Request = &a.request
	}
	return attemptResult{
		response: resp, cancel: a.cancel, request: req, sentRequest: &a.request,
		mayHaveRepeated: a.tracer != nil && a.tracer.getState().mayHaveRepeated,
	}
}

// restoreRequest prepares the response for the caller, who may derive a request from its
// Request. That must have neither the trace nor the attempt's cancellation.
func (r *attemptResult) restoreRequest(callerCtx context.Context) {
	resp, ctx := r.response, withAttemptNumber(callerCtx, Attempt(r.sentRequest))
	switch {
	case resp.Request == nil:
	case resp.Request != r.sentRequest: // Base has changed it, or followed a redirect
		resp.Request = resp.Request.WithContext(ctx)
	case Attempt(r.sentRequest) != Attempt(r.request):
		resp.Request = r.request.WithContext(ctx)
	default:
		resp.Request = r.request
	}
}

// finishWithError classifies err. An attempt is interrupted if the caller's context has ended.
func (a *attempt) finishWithError(err error, isTimedOut, isInterrupted bool) attemptResult {
	result := attemptResult{err: redactError(err, a.request.URL), kind: classifyError(err)}
	var state traceState
	if a.tracer != nil {
		state = a.tracer.getState()
		result.isUnprocessed = a.tracer.provesUnprocessed(err, isTimedOut || isInterrupted)
		result.isConnSkipped = state.isSkipped && !state.isReconnecting && !state.mayHaveProcessed && !isTimedOut
	}
	switch {
	case isInterrupted:
	case isTimedOut:
		result.err, result.kind = newAttemptTimeoutError(a.timeout), errorTransient
	case hasControlCharacter(a.request.URL):
		result.err, result.kind = fmt.Errorf("retryhttp: the request's URL has a control character: %w", result.err), errorLocal
	case state.stopErr != nil:
		result.err, result.kind = state.stopErr, errorTransient
	case errors.Is(state.bodyErr, replay.ErrChanged):
		result.err, result.kind = state.bodyErr, errorLocal
	case errors.Is(err, replay.ErrChanged): // from GetBody
		result.kind = errorLocal
	case isInvalidRequest(state.writeErr): // HTTP/1 then closes the connection, and err may be from that
		result.err, result.kind = redactError(state.writeErr, a.request.URL), errorLocal
	case a.tracer != nil:
		result.kind = a.tracer.classifyError(err, result.kind, &a.request)
	}
	// net/http validates a request before it writes the headers.
	isInvalid := result.kind == errorLocal && state.bodyErr == nil && !isCancellation(err)
	result.isUnprocessed = result.isUnprocessed || isInvalid && !state.wroteHeaders && !state.mayHaveProcessed
	return result
}

// A timeoutContext reports an expired AttemptTimeout as context.DeadlineExceeded.
// That of context.WithTimeout could be neither restarted nor stopped.
type timeoutContext struct{ context.Context }

func (c timeoutContext) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return err
}

func (a *attempt) restartTimer() {
	a.timer.Reset(a.timeout)
	if a.state.Load() != attemptWaiting { // the response may come before the body has been sent
		a.timer.Stop()
	}
}

type attemptNumberKey struct{}

// Attempt returns the number of the attempt that req is, from 1. It is for a Base that
// signs, logs or traces each attempt, and also works on a response's Request. Hedged
// attempts and fetches that resume a body get numbers of their own.
func Attempt(req *http.Request) int { return getAttemptNumber(req.Context()) }

func getAttemptNumber(ctx context.Context) int {
	if number, ok := ctx.Value(attemptNumberKey{}).(int); ok {
		return number
	}
	return 1
}

func withAttemptNumber(ctx context.Context, number int) context.Context {
	if getAttemptNumber(ctx) == number {
		return ctx
	}
	return context.WithValue(ctx, attemptNumberKey{}, number)
}

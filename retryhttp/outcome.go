package retryhttp

import (
	"cmp"
	"net/http"
	"time"

	"github.com/retry/retry/retryclient"
)

// buildOutcome describes the result of one attempt of req to the engine.
func (t *Transport) buildOutcome(req *http.Request, result *attemptResult) retryclient.Outcome {
	if result.err != nil {
		return t.buildErrorOutcome(result)
	}
	resp := result.response
	status := resp.StatusCode
	o := retryclient.Outcome{Resent: result.mayHaveRepeated, HasBody: resp.Body != http.NoBody}

	o.Failure = callPredicate(t.IsFailure, DefaultIsFailure, resp)
	var retryAfter time.Duration
	var hasRetryAfter bool
	if t.Retryable != nil {
		o.Retryable = callPredicate(t.Retryable, nil, resp)
	}
	if status >= 400 || o.Retryable {
		retryAfter, hasRetryAfter = t.getRetryAfter(resp)
	}
	isUnprocessed := isUnprocessedResponse(resp, hasRetryAfter)
	isAcceptedByUser := false
	if t.IsUnprocessed != nil {
		restore := peekBody(resp)
		isAccepted := t.IsUnprocessed(resp)
		restore()
		isUnprocessed, isAcceptedByUser = isAccepted, isAccepted && !isUnprocessed
	}
	if t.Retryable == nil {
		o.Retryable = isRetryableResponse(resp, hasRetryAfter) || isAcceptedByUser && !isRetryForbidden(resp)
	}
	if status < 400 && !o.Retryable && !o.Failure {
		return o
	}

	o.Err = StatusError{Method: cmp.Or(req.Method, http.MethodGet), Code: status}
	if !isRetryForbidden(resp) {
		// With a key, 409 is either the real response, or says that the first request is running.
		o.InProgress = status == http.StatusConflict && !isSafeMethod(req.Method) && t.hasKey(req)
		o.Conflict = !o.InProgress && isConflict(req, resp) || isAlreadyDeleted(req, resp)
	}
	if status/100 == 4 && status != http.StatusTooManyRequests && !o.Retryable {
		// A hedged write may be declined only because the other attempt is succeeding.
		o.Delivery, o.Conclusive = retryclient.Declined, !o.Failure && !o.Conflict && isSafeMethod(req.Method)
		return o
	}
	o.RetryAfter, o.Throttled = retryAfter, hasRetryAfter || isThrottlingStatus(status)

	// If Base followed a redirect, this is the response to another request.
	isRedirected := resp.Request != nil && resp.Request.Response != req.Response
	switch {
	case isUnprocessed && !isRedirected:
		o.Delivery = retryclient.Unprocessed
	case status == http.StatusBadGateway || status == http.StatusGatewayTimeout:
		o.Delivery = retryclient.NoResponse
	case status/100 == 4 && status != http.StatusTooManyRequests && !isRedirected:
		o.Delivery = retryclient.Declined
	default:
		o.Delivery = retryclient.ServerError
	}
	return o
}

func (t *Transport) buildErrorOutcome(result *attemptResult) retryclient.Outcome {
	o := retryclient.Outcome{
		Err:       result.err,
		Local:     result.kind == errorLocal,
		Retryable: result.kind == errorTransient,
		Failure:   result.kind != errorLocal,
	}
	if result.isUnprocessed {
		o.Delivery = retryclient.Unprocessed
	}
	if t.Retryable != nil && !o.Local {
		o.Retryable = t.Retryable(nil, withErrorKind(result.err, result.kind))
	}
	if t.IsFailure != nil && !o.Local {
		o.Failure = t.IsFailure(nil, withErrorKind(result.err, result.kind))
	}
	return o
}

// callPredicate calls the user's predicate, which may read the body, or else fallback.
func callPredicate(custom, fallback func(*http.Response, error) bool, resp *http.Response) bool {
	if custom == nil {
		return fallback(resp, nil)
	}
	restore := peekBody(resp)
	defer restore()
	return custom(resp, nil)
}

func (t *Transport) getRetryAfter(resp *http.Response) (time.Duration, bool) {
	if t.RetryAfter == nil {
		return DefaultRetryAfter(resp)
	}
	restore := peekBody(resp)
	defer restore()
	delay, ok := t.RetryAfter(resp)
	if !ok {
		return 0, false
	}
	return delay, true
}

// hasKey reports whether req has an idempotency key of any kind. A POST that only
// Transport.Idempotent accepts presumably has one, such as PayPal-Request-Id. That is
// an inference, so it gives way to a Retryable that the user wrote.
func (t *Transport) hasKey(req *http.Request) bool {
	return hasIdempotencyKey(req) || t.Retryable == nil && !isIdempotentWrite(req.Method)
}

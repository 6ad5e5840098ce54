package retryhttp

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/retry/retry/retryclient"
)

// Each decision in this file is one table, which docs/reference.md shows.

// DefaultIdempotent accepts every method that IANA registers as idempotent,
// which is all of them but POST, PATCH, LOCK and CONNECT. It declines a method
// that isn't registered.
//
// It also accepts any request with an Idempotency-Key or X-Idempotency-Key
// header that isn't blank. As in net/http, a nil value counts, and isn't sent.
func DefaultIdempotent(req *http.Request) bool {
	return isSafeMethod(req.Method) || isIdempotentWrite(req.Method) || hasIdempotencyKey(req)
}

func hasIdempotencyKey(req *http.Request) bool {
	key, ok := getIdempotencyKey(req)
	return ok && (len(key) == 0 || !isBlank(key[0]))
}

func isSafeMethod(method string) bool {
	switch method {
	case "", "GET", "HEAD", "OPTIONS", "PRI", "PROPFIND", "QUERY", "REPORT", "SEARCH", "TRACE":
		return true
	}
	return false
}

func isIdempotentWrite(method string) bool {
	switch method {
	case "ACL", "BASELINE-CONTROL", "BIND", "CHECKIN", "CHECKOUT", "COPY", "DELETE", "LABEL", "LINK", "MERGE",
		"MKACTIVITY", "MKCALENDAR", "MKCOL", "MKREDIRECTREF", "MKWORKSPACE", "MOVE", "ORDERPATCH", "PROPPATCH", "PUT",
		"REBIND", "UNBIND", "UNCHECKOUT", "UNLINK", "UNLOCK", "UPDATE", "UPDATEREDIRECTREF", "VERSION-CONTROL":
		return true
	}
	return false
}

// getIdempotencyKey returns the values of the request's key header. If it has both
// headers, one that isn't blank is preferred.
func getIdempotencyKey(req *http.Request) (values []string, ok bool) {
	values, ok = req.Header["Idempotency-Key"]
	other, hasOther := req.Header["X-Idempotency-Key"]
	if hasOther && (!ok || len(values) > 0 && isBlank(values[0])) {
		return other, true
	}
	return values, ok
}

// isBlank is also true for "", the empty string of a structured header.
func isBlank(value string) bool { return strings.Trim(value, " \t\"") == "" }

// DefaultRetryable reports whether another attempt may end differently.
//
// It accepts 408, 429, and every 5xx but 501, 505, 506, 507, 508, 510 and 511. It
// accepts a 403 with any Retry-After delay, and any other 4xx but 404 and 410 with a
// Retry-After header. For any status from 400 up, a header X-Should-Retry or
// Stripe-Should-Retry of true or false overrides those rules.
//
// It accepts an error unless every attempt would get the same. So it declines a bad
// certificate, most TLS alerts, a proxy that denies access, a name that doesn't
// exist, and a request that is invalid or canceled.
func DefaultRetryable(resp *http.Response, err error) bool {
	if err != nil {
		return classifyError(err) == errorTransient
	}
	return isRetryableResponse(resp, hasDefaultRetryAfter(resp))
}

func hasDefaultRetryAfter(resp *http.Response) bool {
	if resp.StatusCode/100 != 4 { // for which alone it changes a decision
		return false
	}
	_, ok := DefaultRetryAfter(resp)
	return ok
}

func isRetryableResponse(resp *http.Response, hasRetryAfter bool) bool {
	if resp.StatusCode < 400 {
		return false
	}
	if advice, isGiven := shouldRetry(resp.Header); isGiven {
		return advice
	}
	return isRetryableStatus(resp.StatusCode) || hasRetryAfter && isDeferral(resp) && !isNotFoundStatus(resp.StatusCode)
}

func isRetryForbidden(resp *http.Response) bool {
	advice, isGiven := shouldRetry(resp.Header)
	return isGiven && !advice
}

// isDeferral reports whether resp, which has a Retry-After delay, is a 4xx that asks for
// the request later. A quota's reset counts only with 403, because a server sends one
// with any response that uses up the quota.
func isDeferral(resp *http.Response) bool {
	if resp.StatusCode/100 != 4 {
		return false
	}
	for name := range resp.Header {
		if strings.Contains(name, "Retry-After") {
			return true
		}
	}
	return resp.StatusCode == http.StatusForbidden
}

// DefaultIsUnprocessed reports whether resp proves that the server didn't act on the
// request. It accepts:
//
//   - 429, unless the request is a Connect RPC. Connect also sends 429 after a
//     handler has run.
//   - Any 4xx with a Retry-After header, and 403 with any Retry-After delay.
//   - Any status from 400 up with the header X-Should-Retry: true.
func DefaultIsUnprocessed(resp *http.Response) bool {
	return isUnprocessedResponse(resp, hasDefaultRetryAfter(resp))
}

func isUnprocessedResponse(resp *http.Response, hasRetryAfter bool) bool {
	return resp.StatusCode >= 400 && (resp.StatusCode == http.StatusTooManyRequests && !isConnectRPC(resp.Request) ||
		hasRetryAfter && isDeferral(resp) ||
		strings.EqualFold(strings.TrimSpace(resp.Header.Get("X-Should-Retry")), "true"))
}

// isConnectRPC looks for every mark of the Connect protocol, since each is optional.
func isConnectRPC(req *http.Request) bool {
	if req == nil {
		return false
	}
	for name := range req.Header {
		if strings.HasPrefix(http.CanonicalHeaderKey(name), "Connect-") { // such as Connect-Protocol-Version
			return true
		}
	}
	mediaType, _, _ := strings.Cut(req.Header.Get("Content-Type"), ";")
	return mediaType == "application/proto" || strings.HasPrefix(mediaType, "application/connect+") ||
		strings.HasPrefix(req.UserAgent(), "connect-") || req.URL != nil && req.URL.Query().Get("connect") == "v1"
}

func isRetryableStatus(code int) bool {
	switch code {
	case http.StatusRequestTimeout, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported, http.StatusVariantAlsoNegotiates,
		http.StatusInsufficientStorage, http.StatusLoopDetected, http.StatusNotExtended,
		http.StatusNetworkAuthenticationRequired:
		return false
	}
	return code/100 == 5
}

// isThrottlingStatus reports whether a status means that the service is over its limit.
func isThrottlingStatus(code int) bool {
	const statusOverloaded = 529
	return code == http.StatusTooManyRequests || code == http.StatusServiceUnavailable || code == statusOverloaded
}

// isConflict reports whether resp is what a write gets when the same write has
// already been made, or is still running.
func isConflict(req *http.Request, resp *http.Response) bool {
	switch resp.StatusCode {
	case http.StatusConflict, http.StatusPreconditionFailed, http.StatusLocked:
		return !isSafeMethod(req.Method)
	case http.StatusMethodNotAllowed:
		return req.Method == "MKCOL" || req.Method == "MKCALENDAR"
	case http.StatusNotFound:
		return req.Method == "MOVE" || req.Method == "REBIND"
	}
	return false
}

// isAlreadyDeleted reports whether resp is what a repeated DELETE gets.
func isAlreadyDeleted(req *http.Request, resp *http.Response) bool {
	return req.Method == http.MethodDelete && isNotFoundStatus(resp.StatusCode)
}

func isNotFoundStatus(code int) bool { return code == http.StatusNotFound || code == http.StatusGone }

// DefaultIsFailure accepts every 5xx, and every error but that of a request
// that is invalid or canceled.
func DefaultIsFailure(resp *http.Response, err error) bool {
	if err != nil {
		return classifyError(err) != errorLocal
	}
	return resp.StatusCode/100 == 5
}

// An errorKind says what another attempt would get.
type errorKind uint8

const (
	errorTransient errorKind = iota // perhaps a success
	errorPermanent                  // the same error, which is the service's or the network's
	errorLocal                      // the same error, which is the caller's
)

// classifyError classifies an error by itself. A trace can show more: see
// [tracer.classifyError].
func classifyError(err error) errorKind {
	if classified, ok := errors.AsType[*classifiedError](err); ok {
		return classified.kind
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return errorTransient
	}
	switch kind := retryclient.ClassifyConnectionError(err); {
	case kind == retryclient.InvalidAddress, isCancellation(err), isInvalidRequest(err):
		return errorLocal
	case kind == retryclient.Persistent, errors.Is(err, http.ErrSchemeMismatch), hasCause(err, isProxyAuthRequired):
		return errorPermanent
	default:
		return errorTransient
	}
}

// isCancellation also matches the error for Request.Cancel, which http.Client's Timeout uses.
func isCancellation(err error) bool {
	return errors.Is(err, context.Canceled) || strings.Contains(err.Error(), "net/http: request canceled")
}

// net/http gives these errors no type. The trace shows most of them too, but
// not when an error is all there is, or Base could have failed for a reason of
// its own. The tests hold the list to the real messages.
var invalidRequestTexts = []string{
	"unsupported protocol scheme", "http: no Host in request URL", "http: nil Request.",
	"net/http: invalid method", "net/http: invalid header", "net/http: invalid trailer", "invalid Host header",
	"idna: ", "can't write control character in Request.URL", "invalid request :path", " request header: ",
	"invalid Trailer key", "with Body length", "with nil Body", "request body larger than specified content length",
	"request header list larger than peer's advertised limit",
}

func isInvalidRequest(err error) bool {
	return err != nil && containsAny(err.Error(), invalidRequestTexts)
}

// hasControlCharacter reports whether u is invalid. HTTP/1 rejects such
// a URL, but HTTP/2 sends it, and the server drops the stream or the connection.
func hasControlCharacter(u *url.URL) bool {
	return u != nil && strings.ContainsFunc(u.RequestURI(), func(r rune) bool { return r < ' ' || r == 0x7f })
}

// isProxyAuthRequired matches a reason phrase, which is all that net/http keeps of a
// proxy's response to CONNECT. This one can have no other source.
func isProxyAuthRequired(err error) bool {
	return err.Error() == http.StatusText(http.StatusProxyAuthRequired)
}

// Repeating a wrong password to a proxy can get the account locked.
var tunnelDenialWords = []string{"auth", "forbidden", "denied", "not allowed", "blocked"}

// isTunnelDenied reports whether err ends in the reason phrase of a proxy that
// won't open a tunnel. It means that only if the attempt got no connection.
func isTunnelDenied(err error) bool {
	parts := strings.Split(err.Error(), ": ")
	phrase := parts[len(parts)-1]
	for code := 300; code < 600; code++ {
		if phrase != "" && phrase == http.StatusText(code) {
			return !isRetryableStatus(code)
		}
	}
	return containsAny(strings.ToLower(phrase), tunnelDenialWords)
}

// isNetworkError reports whether err is about a connection or a timeout.
func isNetworkError(err error) bool {
	_, isOp := errors.AsType[*net.OpError](err)
	_, isDNS := errors.AsType[*net.DNSError](err)
	return isOp || isDNS || retryclient.IsTimeout(err) || errors.Is(err, context.Canceled) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.ErrClosedPipe) || errors.Is(err, net.ErrClosed)
}

func containsAny(text string, parts []string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}

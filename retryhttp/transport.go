// Package retryhttp is an HTTP client that retries what is safe to retry, and
// doesn't make an outage worse.
//
//	client := retryhttp.NewClient()
//
// The client has the limits of [retry.Policy.ForService], obeys Retry-After, and gives
// each service a [retry.Budget]. If the body of a GET is truncated or stalls, it
// fetches the rest.
//
// A request that isn't idempotent, such as a POST, is resent only on proof that the
// server didn't act on it. An error from a write that may have been applied matches
// [retry.ErrOutcomeUnknown].
//
// When the client gives up on a status, the caller gets that last response and
// a nil error. So check the status as you would without retries.
//
// To change a default, or to add breakers, a throttle or hedging, set the
// fields of a [Transport].
package retryhttp

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/lru"
	"github.com/retry/retry/retryclient"
)

// NewClient returns a client with a zero [Transport].
func NewClient() *http.Client { return &http.Client{Transport: new(Transport)} }

// A Transport is an [http.RoundTripper] that adds retries to another. The zero
// value is ready for use, and safe for concurrent use. Don't change or copy it
// after its first use.
//
// A request's body can be resent if the request has a GetBody, if its exact type is
// *os.File or a standard in-memory reader, or if no more than MaxBodyBuffer bytes of it
// have been read. A resent body that has changed fails before its last byte.
//
// Retryable, IsUnprocessed, IsFailure and RetryAfter may each read up to 1 MiB of a
// response's body. The caller still gets all of it.
type Transport struct {
	// Base sends each attempt. The default is [http.DefaultTransport]. Canceling a
	// request or closing its response's body must interrupt a Read, as in net/http.
	Base http.RoundTripper

	// Policy decides on retries. [retry.Policy.ForService] fills in what it leaves out,
	// with the request's key as the name. Its AttemptTimeout restarts while the request's
	// body is sent, and ends at the response headers. Its If is given a [StatusError]
	// for a status.
	Policy retry.Policy
	// PolicyFor, if set, is used in place of Policy. It is called with the key of
	// each request. [WithPolicy] overrides both. A policy with no OnEvent inherits the
	// hook of the one that it replaces.
	PolicyFor func(key string) retry.Policy
	// Key names the service that a request is for. Each key has its own budget,
	// breaker, throttle, limiter and hedger. The default is [DefaultKey].
	Key func(*http.Request) string
	// Resolver, if set, returns the endpoints of a request's host. Each attempt goes to
	// one of them, as with a [retry.Balancer]. The key, cookies, redirects and the
	// response's Request all use the request's own URL.
	Resolver Resolver

	// Breakers, if set, guards each attempt with the breaker for the request's key,
	// unless the policy has one.
	Breakers *retry.Group
	// Throttle gives each key a [retry.Throttle], unless the policy has one. It
	// learns from 429, 503, 529 and any Retry-After delay.
	Throttle bool
	// LimitConcurrency gives each key a [retry.Limiter], unless the policy has one. An
	// attempt holds its slot until the response headers.
	LimitConcurrency bool
	// Hedge, if not 0, gives each key a [retry.Hedger] with this Extra, such as
	// 0.05. It can't be more than 1. Only idempotent requests are hedged.
	Hedge float64
	// DisableBudget turns off the [retry.Budget] that each key has when the
	// policy has none.
	DisableBudget bool

	// DisableResume turns off fetching the rest of a GET's body after a truncation or a stall.
	DisableResume bool
	// StallTimeout limits the time that one Read of a response's body is blocked with no
	// bytes arriving. The default is one minute if the response has a Content-Length, or is
	// compressed and has an ETag or a Last-Modified. Otherwise, or if the value is negative,
	// there is no limit.
	StallTimeout time.Duration
	// MaxBodyBuffer is how many bytes of a request's body to keep for a retry, if the
	// body can't be read twice. They are kept as they are sent, and never read ahead.
	// A larger body is sent once. The default is 0.
	MaxBodyBuffer int64

	// Idempotent reports whether a request may be sent twice. The default is
	// [DefaultIdempotent].
	Idempotent func(*http.Request) bool
	// Retryable reports whether another attempt may end differently from a response or
	// an error. The policy's If can still decline it. The default is [DefaultRetryable].
	Retryable func(*http.Response, error) bool
	// IsUnprocessed reports whether a response proves that the server didn't act on
	// the request, so that any method may be resent. The default is
	// [DefaultIsUnprocessed]. If Retryable is nil, a response that it accepts beyond
	// those of the default is also retryable.
	IsUnprocessed func(*http.Response) bool
	// IsFailure reports whether a response or an error counts against the
	// breaker. It decides on timeouts too, but isn't called for an invalid request.
	// The default is [DefaultIsFailure].
	IsFailure func(*http.Response, error) bool
	// RetryAfter returns the Retry-After delay of a failed response, if it has one. The
	// default is [DefaultRetryAfter].
	RetryAfter func(*http.Response) (time.Duration, bool)

	services retryclient.Services
	origins  lru.Table[origin]
}

type policyKey struct{}

// WithPolicy returns a context whose requests use p in place of the Transport's
// Policy or PolicyFor. The same defaults fill in what p leaves out.
func WithPolicy(ctx context.Context, p retry.Policy) context.Context {
	return context.WithValue(ctx, policyKey{}, &p)
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	c, err := t.runCall(req, nil, 0)
	if err != nil {
		return nil, annotateRedirectedWrite(req, err)
	}
	c.wrapBody()
	return c.last.response, nil
}

// CloseIdleConnections passes the call on to Base, if it has such a method, and to
// the connection pool of each [Endpoint].
func (t *Transport) CloseIdleConnections() {
	for _, origin := range t.origins.All() {
		origin.routes.closeIdleConnections()
	}
	if base, ok := t.getBase().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *Transport) getBase() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

func (t *Transport) newEngineCall(req *http.Request, origin *origin) (*retryclient.Call, error) {
	key := origin.key
	if t.Key != nil {
		key = t.Key(req)
	}
	override, _ := req.Context().Value(policyKey{}).(*retry.Policy)
	return t.services.NewCall(&retryclient.Config{
		Policy: t.Policy, PolicyFor: t.PolicyFor, Breakers: t.Breakers, DisableBudget: t.DisableBudget,
		Throttle: t.Throttle, LimitConcurrency: t.LimitConcurrency, Hedge: t.Hedge,
	}, key, override)
}

func (t *Transport) getIdempotency(req *http.Request) retryclient.Idempotency {
	isIdempotent := t.Idempotent
	if isIdempotent == nil {
		isIdempotent = DefaultIdempotent
	}
	switch {
	case !isIdempotent(req):
		return retryclient.NotIdempotent
	case isSafeMethod(req.Method):
		return retryclient.ReadOnly
	default:
		return retryclient.Idempotent
	}
}

const maxOrigins = 10_000

// getOrigin returns the state for the scheme and host of req.
func (t *Transport) getOrigin(req *http.Request) *origin {
	// Most URLs are already spelled as their key. Joined here, a short key stays on the stack.
	if req.URL != nil {
		if known := t.origins.Find(req.URL.Scheme + "://" + req.URL.Host); known != nil {
			return known
		}
	}
	prefix, host := splitKey(req)
	found, _ := t.origins.Add(prefix+host, maxOrigins, func(key string) *origin { return &origin{key: key} }, nil)
	return found
}

// DefaultKey returns scheme://host[:port], in lower case and without the
// scheme's default port. It never holds the path, the query or user info.
func DefaultKey(req *http.Request) string {
	prefix, host := splitKey(req)
	return prefix + host
}

func splitKey(req *http.Request) (prefix, host string) {
	if req.URL == nil {
		return "", ""
	}
	host = strings.TrimSuffix(strings.ToLower(req.URL.Host), ":")
	switch scheme := strings.ToLower(req.URL.Scheme); scheme {
	case "http":
		return "http://", strings.TrimSuffix(host, ":80")
	case "https":
		return "https://", strings.TrimSuffix(host, ":443")
	default:
		return scheme + "://", host
	}
}

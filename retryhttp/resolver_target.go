package retryhttp

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/balancing"
)

// A target is a validated Endpoint, with the state of its connections.
type target struct {
	Endpoint
	baseURL *url.URL        // nil if URL is ""
	pool    *http.Transport // nil if Addr is ""
	origin  *origin

	isRetired atomic.Bool // the Resolver no longer returns it
}

// newTarget returns the target for requests with the given scheme.
func newTarget(endpoint Endpoint, scheme string, base http.RoundTripper) (t *target, err error) {
	t = &target{Endpoint: endpoint, origin: new(origin)}
	if endpoint.URL != "" {
		if t.baseURL, err = parseBaseURL(endpoint.URL); err != nil {
			return nil, err
		}
		scheme = t.baseURL.Scheme
	}
	if endpoint.Addr != "" {
		t.pool, err = newConnectionPool(endpoint.Addr, scheme, base)
	}
	return t, err
}

// defaultIdleConnTimeout applies to the pool of an Addr if Base has no IdleConnTimeout.
// Otherwise the pools of an evicted origin would keep their connections forever.
const defaultIdleConnTimeout = 90 * time.Second

// newConnectionPool returns a copy of base that dials addr for every request. A Transport
// pools connections by URL, so addresses that share a name can't share one.
func newConnectionPool(addr, scheme string, base http.RoundTripper) (*http.Transport, error) {
	if _, port, err := net.SplitHostPort(addr); err != nil || !isValidPort(port) || strings.ContainsAny(addr, "/@") {
		return nil, newResolverError("invalid endpoint Addr %q: expected host:port", balancing.RedactEndpoint(addr))
	}
	transport, ok := base.(*http.Transport)
	if !ok {
		return nil, newResolverError("cannot dial endpoint Addr %q: Base is a %T, expected an *http.Transport", addr, base)
	}
	if strings.EqualFold(scheme, "https") && (transport.DialTLSContext != nil || transport.DialTLS != nil) { //nolint:staticcheck // net/http still uses DialTLS
		return nil, newResolverError("cannot dial endpoint Addr %q: Base has DialTLSContext or DialTLS, which can't be given the server name; use DialContext and TLSClientConfig", addr)
	}

	pool := transport.Clone()
	pool.Proxy = nil // Base itself sends the requests that have a proxy
	pool.IdleConnTimeout = cmp.Or(pool.IdleConnTimeout, defaultIdleConnTimeout)
	if transport.TLSNextProto["h2"] != nil {
		// A dialer would turn HTTP/2 off, and the hook of x/net/http2 would share Base's connections.
		pool.TLSNextProto, pool.ForceAttemptHTTP2 = nil, true
	}
	pool.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		switch dial := transport.Dial; { //nolint:staticcheck // net/http still uses Dial
		case transport.DialContext != nil:
			return transport.DialContext(ctx, network, addr)
		case dial != nil:
			return dial(network, addr)
		default:
			return new(net.Dialer).DialContext(ctx, network, addr)
		}
	}
	return pool, nil
}

// String identifies the target in events.
func (t *target) String() string {
	if t.URL != "" && t.Addr != "" {
		return t.URL + " at " + t.Addr
	}
	return t.URL + t.Addr
}

// rewriteRequest returns req with the target's scheme and host.
func (t *target) rewriteRequest(req *http.Request) *http.Request {
	if t.baseURL == nil {
		return req
	}
	routed := *req
	routed.URL = new(*req.URL)
	routed.URL.Scheme, routed.URL.Host = t.baseURL.Scheme, t.baseURL.Host
	if req.Host == req.URL.Host { // as http.NewRequest sets it
		routed.Host = t.baseURL.Host
	}
	return &routed
}

// send makes one attempt of a rewritten request.
func (t *target) send(ctx context.Context, s *sender, req *http.Request, base http.RoundTripper) attemptResult {
	if t.pool == nil || isProxied(base, req) {
		return s.sendAttempt(ctx, req, base, t.origin)
	}
	result := s.sendAttempt(ctx, req, t.pool, t.origin)
	if cancel := result.cancel; cancel == nil {
		t.closeIfRetired()
	} else {
		result.cancel = func(cause error) {
			cancel(cause)
			t.closeIfRetired()
		}
	}
	return result
}

func (t *target) retire() {
	t.isRetired.Store(true)
	t.closeIdleConnections()
}

// closeIfRetired closes a connection that was in use when the target was retired. It
// waits, because net/http may release an HTTP/2 stream after its body has ended.
func (t *target) closeIfRetired() {
	const releaseDelay = 100 * time.Millisecond
	if t.isRetired.Load() {
		time.AfterFunc(releaseDelay, t.closeIdleConnections)
	}
}

func (t *target) closeIdleConnections() {
	if t.pool != nil {
		t.pool.CloseIdleConnections()
	}
}

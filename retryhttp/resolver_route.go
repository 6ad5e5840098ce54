package retryhttp

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// EndpointStats returns a snapshot of the endpoints that Resolver last returned for each
// scheme and host. The keys are those of [DefaultKey].
func (t *Transport) EndpointStats() map[string][]retry.EndpointStats[Endpoint] {
	stats := map[string][]retry.EndpointStats[Endpoint]{}
	for key, origin := range t.origins.All() {
		for _, s := range origin.routes.endpoints.Stats() {
			if !s.Endpoint.isRetired.Load() {
				stats[key] = append(stats[key], retry.EndpointStats[Endpoint]{
					Endpoint: s.Endpoint.Endpoint, Ejected: s.Ejected, InFlight: s.InFlight,
					Latency: s.Latency, ErrorRate: s.ErrorRate, Attempts: s.Attempts, Failures: s.Failures,
				})
			}
		}
	}
	return stats
}

// sendRouted sends req to one of the endpoints that the Resolver returns.
func (c *call) sendRouted(ctx context.Context, req *http.Request) (result attemptResult, _ retryclient.Outcome) {
	base := c.transport.getBase()
	targets, err := c.resolveTargets(ctx, req, base)
	if err != nil {
		result = attemptResult{err: redactError(err, req.URL), kind: classifyError(err), isUnprocessed: true}
		return result, c.buildOutcome(req, &result)
	}
	result.isNotAdmitted = true // until it is sent
	if len(targets) == 0 {
		o := c.SendUnrouted(ctx, func(ctx context.Context) retryclient.Outcome {
			result = c.sendAttempt(ctx, req, base, c.origin)
			return c.buildOutcome(req, &result)
		})
		return result, o
	}
	o := c.Route(ctx, &c.origin.routes.endpoints, targets, func(ctx context.Context, target *target) retryclient.Outcome {
		routed := target.rewriteRequest(req)
		result = target.send(ctx, &c.sender, routed, base)
		if resp := result.response; resp != nil && resp.Request != nil && resp.Request.URL == routed.URL {
			// Relative links and redirects must resolve against the logical host.
			resp.Request = req.WithContext(resp.Request.Context())
		}
		o := c.buildOutcome(req, &result)
		if result.kind == errorPermanent && result.err != nil {
			// A proxy's denial would recur for every endpoint, and can lock an account.
			_, isCertificateError := errors.AsType[*tls.CertificateVerificationError](result.err)
			o.Persistent = isCertificateError || !isProxied(base, routed)
		}
		return o
	})
	return result, o
}

func (c *call) resolveTargets(ctx context.Context, req *http.Request, base http.RoundTripper) ([]*target, error) {
	routes := &c.origin.routes
	if hint := (resolverHint{isProxied(base, req), routes.endpoints.IsEveryEndpointFailing()}); hint != getResolverHint(ctx) {
		ctx = context.WithValue(ctx, resolverHintKey{}, hint)
	}
	if c.timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	endpoints, err := c.transport.Resolver(ctx, req.URL)
	if err != nil {
		return nil, err
	}
	return routes.updateTargets(endpoints, req.URL.Scheme, base)
}

// A resolverHint tells the DNS resolver what the Transport knows. It travels in the
// context, so it passes through a Resolver that wraps another.
type resolverHint struct{ isProxied, isEveryEndpointFailing bool }

type resolverHintKey struct{}

func getResolverHint(ctx context.Context) resolverHint {
	hint, _ := ctx.Value(resolverHintKey{}).(resolverHint)
	return hint
}

// isProxied reports whether base would send req through a proxy. It is also true if
// choosing the proxy fails, so that base gets the request and returns that error.
func isProxied(base http.RoundTripper, req *http.Request) bool {
	transport, ok := base.(*http.Transport)
	if !ok || transport.Proxy == nil {
		return false
	}
	proxyURL, err := transport.Proxy(req)
	return proxyURL != nil || err != nil
}

// A routeTable holds the endpoints of one origin.
type routeTable struct {
	endpoints retryclient.Endpoints[*target]

	mu       sync.Mutex
	resolved []Endpoint // the Resolver's latest result
	targets  []*target  // one for each of resolved; replaced, and never modified
}

// updateTargets returns the target of each endpoint, and retires those that have gone.
func (r *routeTable) updateTargets(endpoints []Endpoint, scheme string, base http.RoundTripper) ([]*target, error) {
	var retired []*target
	defer func() { // without the lock, as closing a TLS connection can block
		for _, target := range retired {
			target.retire()
		}
	}()
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Equal(r.resolved, endpoints) {
		return r.targets, nil
	}

	known := make(map[Endpoint]*target, len(r.targets))
	for _, target := range r.targets {
		known[target.Endpoint] = target
	}
	targets := make([]*target, len(endpoints))
	for i, endpoint := range endpoints {
		if known[endpoint] == nil {
			var err error
			if known[endpoint], err = newTarget(endpoint, scheme, base); err != nil {
				return nil, err
			}
		}
		targets[i] = known[endpoint]
	}
	for _, endpoint := range endpoints {
		delete(known, endpoint)
	}
	retired = slices.Collect(maps.Values(known))
	r.resolved, r.targets = slices.Clone(endpoints), targets
	return targets, nil
}

func (r *routeTable) closeIdleConnections() {
	r.mu.Lock()
	targets := r.targets
	r.mu.Unlock()
	for _, target := range targets {
		target.closeIdleConnections()
	}
}

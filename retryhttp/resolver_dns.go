package retryhttp

import (
	"context"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/retry/retry/internal/lru"
)

const (
	dnsCacheTTL = 30 * time.Second
	// minLookupInterval replaces dnsCacheTTL after a failed lookup, and while every
	// address is failing.
	minLookupInterval = time.Second
	lookupTimeout     = 30 * time.Second
	// maxRefreshWait is the time from the start of a lookup until requests stop waiting
	// for it, and use the previous addresses.
	maxRefreshWait = 250 * time.Millisecond
)

// NewDNSResolver returns a Resolver that balances over the addresses of each request's
// host, as for a Kubernetes headless service. The Host header and TLS verification use
// the name. A nil lookupHost is that of [net.DefaultResolver].
//
// Addresses are cached for 30s, or for 1s while all of them are failing. Concurrent
// requests share one lookup. If a lookup fails, is slow or finds nothing, the previous
// addresses are used. There is no lookup for an IP address, or for a request that goes
// through a proxy.
func NewDNSResolver(lookupHost func(context.Context, string) ([]string, error)) Resolver {
	if lookupHost == nil {
		lookupHost = net.DefaultResolver.LookupHost
	}
	var cache lru.Table[dnsEntry]
	return func(ctx context.Context, target *url.URL) ([]Endpoint, error) {
		host, hint := strings.ToLower(target.Hostname()), getResolverHint(ctx)
		if _, err := netip.ParseAddr(host); err == nil || host == "" || hint.isProxied {
			return nil, nil
		}
		port := getPort(target, target.Scheme)
		key := host + ":" + port
		entry := cache.Find(key)
		if entry == nil {
			entry, _ = cache.Add(key, maxOrigins, func(string) *dnsEntry { return &dnsEntry{lookupHost: lookupHost, host: host, port: port} }, nil)
		}
		return entry.getEndpoints(ctx, hint.isEveryEndpointFailing)
	}
}

// A dnsEntry is the cached addresses of one host and port.
type dnsEntry struct {
	lookupHost func(context.Context, string) ([]string, error)
	host, port string

	mu        sync.Mutex
	endpoints []Endpoint // from the last successful lookup
	latest    *dnsLookup
}

// A dnsLookup is one call of lookupHost. The entry's mutex guards end and err.
type dnsLookup struct {
	start, end time.Time
	done       chan struct{}
	err        error
}

func (e *dnsEntry) getEndpoints(ctx context.Context, isEveryEndpointFailing bool) ([]Endpoint, error) {
	cached, lookup := e.refresh(ctx, isEveryEndpointFailing)
	if lookup == nil {
		return cached, nil
	}
	var staleTimeout <-chan time.Time
	if cached != nil {
		staleTimeout = time.After(maxRefreshWait - time.Since(lookup.start))
	}
	select {
	case <-lookup.done:
	case <-staleTimeout:
	case <-ctx.Done():
		if cached == nil {
			return nil, &net.DNSError{Name: e.host, Err: ctx.Err().Error(), UnwrapErr: ctx.Err(), IsTimeout: ctx.Err() == context.DeadlineExceeded}
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.endpoints == nil {
		return nil, lookup.err
	}
	return e.endpoints, nil
}

// refresh starts a lookup if one is due. It returns the cached endpoints, and the lookup
// that is running, if any.
func (e *dnsEntry) refresh(ctx context.Context, isEveryEndpointFailing bool) ([]Endpoint, *dnsLookup) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.latest != nil && e.latest.end.IsZero() {
		return e.endpoints, e.latest
	}
	if e.endpoints != nil {
		ttl := dnsCacheTTL
		if isEveryEndpointFailing || e.latest.err != nil {
			ttl = minLookupInterval
		}
		if time.Since(e.latest.end) < ttl {
			return e.endpoints, nil
		}
	}
	e.latest = &dnsLookup{start: time.Now(), done: make(chan struct{})}
	// Other requests share the lookup, so it outlives the one that started it.
	go e.runLookup(context.WithoutCancel(ctx), e.latest)
	return e.endpoints, e.latest
}

func (e *dnsEntry) runLookup(ctx context.Context, lookup *dnsLookup) {
	defer close(lookup.done)
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addresses, err := e.lookupHost(ctx, e.host)
	if err == nil && len(addresses) == 0 {
		err = &net.DNSError{Name: e.host, Err: "no such host", IsNotFound: true}
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	lookup.end, lookup.err = time.Now(), err
	if err != nil {
		return
	}
	addresses = slices.Compact(slices.Sorted(slices.Values(addresses)))
	e.endpoints = make([]Endpoint, len(addresses))
	for i, address := range addresses {
		e.endpoints[i].Addr = net.JoinHostPort(address, e.port)
	}
}

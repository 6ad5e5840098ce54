package retryhttp

import (
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// An origin is the state of the connections to one scheme and host.
type origin struct {
	key    string     // see DefaultKey
	routes routeTable // if the Transport has a Resolver

	lastProtocol       atomic.Uint32
	http2ResponseCount atomic.Uint64
	isUnresponsive     atomic.Bool               // its HTTP/2 connection seems to be dead
	serverErrorCount   atomic.Int32              // consecutive, since the last replacement
	notFoundSince      atomic.Pointer[time.Time] // set while its name doesn't resolve

	mu            sync.Mutex
	fullBurstTime time.Time // when the rate limit on replacements has its full burst again
}

// A protocol is that of an origin's latest response.
type protocol uint32

const (
	protocolUnknown protocol = iota
	protocolPlainHTTP1
	protocolSecureHTTP1
	protocolMultiplexed // HTTP/2 or later
)

func (o *origin) getProtocol() protocol { return protocol(o.lastProtocol.Load()) }

// recordResponse is called for every response, so it writes only what has changed.
func (o *origin) recordResponse(resp *http.Response) {
	current := protocolPlainHTTP1
	switch {
	case resp.ProtoMajor >= 2:
		current = protocolMultiplexed
		o.http2ResponseCount.Add(1)
	case resp.TLS != nil:
		current = protocolSecureHTTP1
	}
	if o.getProtocol() != current {
		o.lastProtocol.Store(uint32(current))
	}
	if o.notFoundSince.Load() != nil {
		o.notFoundSince.Store(nil)
	}
	if resp.StatusCode >= 500 && isRetryableStatus(resp.StatusCode) {
		o.serverErrorCount.Add(1)
	} else if o.serverErrorCount.Load() != 0 {
		o.serverErrorCount.Store(0)
	}
}

// notFoundGracePeriod is how long "no such host" is transient for a name that has
// resolved before. A container's name doesn't resolve while it restarts.
const notFoundGracePeriod = time.Minute

// isWithinGracePeriod reports whether err is "no such host" within notFoundGracePeriod.
func (o *origin) isWithinGracePeriod(err error) bool {
	dnsErr, ok := errors.AsType[*net.DNSError](err)
	if !ok || !dnsErr.IsNotFound || o.getProtocol() == protocolUnknown {
		return false
	}
	now := time.Now()
	o.notFoundSince.CompareAndSwap(nil, &now)
	since := o.notFoundSince.Load()
	return since == nil || now.Sub(*since) < notFoundGracePeriod
}

// recordTimeout records an attempt that timed out over HTTP/2. net/http would keep
// using that connection, so it is replaced if no other request got a response.
func (o *origin) recordTimeout(earlierResponseCount uint64) {
	if o.http2ResponseCount.Load() == earlierResponseCount {
		o.isUnresponsive.Store(true)
	}
}

// Replacements after server errors are rate-limited, because handshakes add load to
// a server that fails on every connection.
const (
	replacementInterval = 5 * time.Second
	replacementBurst    = 4
)

// shouldReplaceConnection reports whether the next attempt should replace the pooled
// connections. A TCP load balancer keeps a connection on one backend, so after two
// consecutive server errors only a new connection can reach another.
func (o *origin) shouldReplaceConnection() bool {
	if o.isUnresponsive.Load() && o.isUnresponsive.Swap(false) {
		return true
	}
	if o.serverErrorCount.Load() == 0 {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	refillTime := time.Until(o.fullBurstTime)
	threshold := int32(2)
	// An HTTP/2 connection can be retired only by sending one more request on it. At
	// most once a minute, that is the request after the first error.
	if o.getProtocol() == protocolMultiplexed && refillTime < -time.Minute {
		threshold = 1
	}
	if o.serverErrorCount.Load() < threshold || refillTime > (replacementBurst-1)*replacementInterval {
		return false
	}
	o.fullBurstTime = time.Now().Add(max(refillTime, 0) + replacementInterval)
	o.serverErrorCount.Store(0)
	return true
}

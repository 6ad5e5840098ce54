package cluster

import (
	"net/http"
	"strings"
	"sync/atomic"
)

// NewRoundRobin is a [ClientFactory] whose client sends each request to the next
// server in order, and never retries.
func NewRoundRobin(base http.RoundTripper, baseURLs []string) http.RoundTripper {
	return &roundRobin{base: base, baseURLs: baseURLs}
}

type roundRobin struct {
	base         http.RoundTripper
	baseURLs     []string
	requestCount atomic.Uint64
}

func (r *roundRobin) RoundTrip(req *http.Request) (*http.Response, error) {
	baseURL := r.baseURLs[r.requestCount.Add(1)%uint64(len(r.baseURLs))]
	routed := req.Clone(req.Context())
	routed.URL.Scheme, routed.URL.Host, _ = strings.Cut(baseURL, "://")
	return r.base.RoundTrip(routed)
}

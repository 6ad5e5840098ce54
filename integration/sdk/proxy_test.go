//go:build integration

package sdk

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A proxiedServer is a server behind toxiproxy, and a client for it on the default
// schedule.
type proxiedServer struct {
	t         *testing.T
	url       string
	proxy     *toxiproxy.Proxy
	transport *retryhttp.Transport
	client    *http.Client

	requestCount atomic.Int32
	events       []retry.Event
	// beforeRetry, if set, is called once, before the next delay.
	beforeRetry func()
}

// A handler serves request number n, counted from 1.
type handler func(n int, w http.ResponseWriter, r *http.Request)

func runOverEachProtocol(t *testing.T, serve handler, test func(*testing.T, *proxiedServer)) {
	t.Helper()
	for _, protocol := range []string{"HTTP1", "HTTP2"} {
		t.Run(protocol, func(t *testing.T) { test(t, newProxiedServer(t, protocol == "HTTP2", serve)) })
	}
}

func newProxiedServer(t *testing.T, http2 bool, serve handler) *proxiedServer {
	t.Helper()
	s := &proxiedServer{t: t}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		serve(int(s.requestCount.Add(1)), w, r)
	}))
	server.EnableHTTP2 = http2
	server.StartTLS()
	t.Cleanup(server.Close)
	s.startProxy("https", server.Listener.Addr().String(), server.Client().Transport)
	return s
}

// startProxy starts toxiproxy in front of address, and makes the client.
func (s *proxiedServer) startProxy(scheme, address string, base http.RoundTripper) {
	t := s.t
	t.Helper()
	api := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	s.proxy = toxiproxy.NewProxy(api, "service", "127.0.0.1:0", address)
	require.NoError(t, s.proxy.Start())
	t.Cleanup(s.proxy.Stop)

	s.url = scheme + "://" + s.proxy.Listen + "/"
	s.transport = &retryhttp.Transport{Base: base, Policy: retry.Policy{OnEvent: s.onEvent}}
	s.client = &http.Client{Transport: s.transport}
}

func (s *proxiedServer) onEvent(_ context.Context, e retry.Event) {
	s.events = append(s.events, e)
	if e.Kind == retry.Retrying && s.beforeRetry != nil {
		s.beforeRetry()
		s.beforeRetry = nil
	}
}

func (s *proxiedServer) countEvents(kind retry.EventKind) (count int) {
	for _, e := range s.events {
		if e.Kind == kind {
			count++
		}
	}
	return count
}

// addToxic adds a toxic, for the direction "upstream" or "downstream".
func (s *proxiedServer) addToxic(toxic, direction, attributes string) {
	s.t.Helper()
	_, err := s.proxy.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"type": %q, "stream": %q, "attributes": %s}`, toxic, direction, attributes)))
	require.NoError(s.t, err)
}

// truncateAfter closes every connection once the server has sent this many bytes.
func (s *proxiedServer) truncateAfter(bytes int) {
	s.t.Helper()
	s.addToxic("limit_data", "downstream", fmt.Sprintf(`{"bytes": %d}`, bytes))
}

func (s *proxiedServer) removeToxics() { s.proxy.Toxics.ResetToxics(s.t.Context()) }

// stopUntilRetry refuses connections until the client's first retry.
func (s *proxiedServer) stopUntilRetry() {
	s.proxy.Stop()
	s.beforeRetry = func() { require.NoError(s.t, s.proxy.Start()) }
}

package retryhttp_test

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// TestMain seeds the property tests. To explore, pass -rapid.seed=0, which
// picks a seed at random, and a larger -rapid.checks.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "200")); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

var discardLogger = log.New(io.Discard, "", 0)

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// A testServer is a server with a Transport for it, which makes three attempts and
// interrupts every delay. When its test ends, it checks that no body, connection or
// goroutine has leaked.
type testServer struct {
	*retryhttp.Transport
	t      *testing.T
	server *httptest.Server

	attemptCount, requestCount, openConnCount, openBodyCount atomic.Int32

	// Connections that have carried a request. net/http may dial one more, and discard it.
	usedConnAddrs sync.Map
	usedConnCount atomic.Int32

	mu     sync.Mutex
	events []retry.Event
}

// A handler is told which request it is serving, from 1.
type handler func(n int, w http.ResponseWriter, r *http.Request)

var protocols = []string{"HTTP1", "TLS", "HTTP2"}

// forEachProtocol runs test in a synctest bubble, with a server in memory.
func forEachProtocol(t *testing.T, name string, serve handler, test func(*testing.T, *testServer)) {
	t.Helper()
	for _, protocol := range protocols {
		runInBubble(t, name+"/"+protocol, func(t *testing.T) { test(t, newTestServer(t, protocol, serve)) })
	}
}

// forEachLoopbackProtocol runs test in real time, with real sockets.
func forEachLoopbackProtocol(t *testing.T, name string, serve handler, test func(*testing.T, *testServer)) {
	t.Helper()
	for _, protocol := range protocols {
		t.Run(name+"/"+protocol, func(t *testing.T) { test(t, newLoopbackServer(t, protocol, serve)) })
	}
}

func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			defer time.Sleep(time.Minute) // for handlers that are still running
			test(t)
		})
	})
}

// newTestServer starts a server in memory.
func newTestServer(t *testing.T, protocol string, serve handler) *testServer {
	t.Helper()
	s := newUnstartedServer(t, protocol, serve)
	s.connect()
	if protocol != "HTTP1" {
		s.server.URL = "https://example.com"
	}
	return s
}

func newLoopbackServer(t *testing.T, protocol string, serve handler) *testServer {
	t.Helper()
	s := newUnstartedServer(t, protocol, serve)
	if protocol == "HTTP1" {
		s.server.Start()
	} else {
		s.server.StartTLS()
	}
	s.connect()
	t.Cleanup(func() { // a bubble has its own check
		assert.EventuallyWithT(t, func(t *assert.CollectT) {
			var stacks strings.Builder
			assert.NoError(t, pprof.Lookup("goroutine").WriteTo(&stacks, 1))
			assert.NotContains(t, stacks.String(), "retry/retryhttp.")
		}, 10*time.Second, 5*time.Millisecond)
	})
	return s
}

func newUnstartedServer(t *testing.T, protocol string, serve handler) *testServer {
	t.Helper()
	s := &testServer{t: t}
	s.server = httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, protocol == "HTTP2", r.ProtoMajor == 2)
		if _, isKnown := s.usedConnAddrs.LoadOrStore(r.RemoteAddr, true); !isKnown {
			s.usedConnCount.Add(1)
		}
		serve(int(s.requestCount.Add(1)), w, r)
		// A TLS client sends close_notify before it stops reading. A handler that returns
		// on that cancellation must not complete its response, which the client could accept.
		if r.Context().Err() != nil {
			panic(http.ErrAbortHandler)
		}
	}))
	s.server.EnableHTTP2 = protocol == "HTTP2"
	s.server.Config.ErrorLog = discardLogger
	s.server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.openConnCount.Add(1)
		case http.StateClosed, http.StateHijacked:
			s.openConnCount.Add(-1)
		default:
		}
	}
	return s
}

// connect gives s its Transport.
func (s *testServer) connect() {
	wake := make(chan struct{}, 1)
	s.Transport = &retryhttp.Transport{Base: &countingBase{s.server.Client().Transport.(*http.Transport), s}, Policy: retry.Policy{
		Schedule: retry.Constant(time.Millisecond).Limit(2), Wake: wake,
		OnEvent: func(_ context.Context, e retry.Event) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.events = append(s.events, e); e.Kind == retry.Retrying && len(wake) == 0 {
				wake <- struct{}{}
			}
		},
	}}
	s.t.Cleanup(func() {
		assert.Zero(s.t, s.openBodyCount.Load(), "open bodies")
		assert.EventuallyWithT(s.t, func(t *assert.CollectT) {
			s.server.Client().CloseIdleConnections()
			assert.Zero(t, s.openConnCount.Load(), "open connections")
		}, 10*time.Second, 5*time.Millisecond)
	})
}

// getBase returns the net/http transport under the Transport.
func (s *testServer) getBase() *http.Transport { return s.server.Client().Transport.(*http.Transport) }

func (s *testServer) newClient() *http.Client { return &http.Client{Transport: s.Transport} }

func (s *testServer) newRequest(method string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.server.URL, body)
	require.NoError(s.t, err)
	return req
}

// A result is the whole outcome of a request.
type result struct {
	status int
	body   string
	err    error
}

// requireResult compares results whose bodies are too long to print.
func requireResult(t *testing.T, expected, actual result) {
	t.Helper()
	require.Equal(t, result{expected.status, "", expected.err}, result{actual.status, "", actual.err})
	if expected.body != actual.body {
		t.Fatalf("the body differs: expected %d bytes, actual %d", len(expected.body), len(actual.body))
	}
}

func sendRequest(client *http.Client, req *http.Request) result {
	resp, err := client.Do(req)
	if err != nil {
		return result{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return result{resp.StatusCode, string(body), err}
}

func (s *testServer) send(req *http.Request) result { return sendRequest(s.newClient(), req) }
func (s *testServer) sendGet() result               { return s.send(s.newRequest(http.MethodGet, nil)) }

func (s *testServer) lastEvent() retry.Event { return s.events[len(s.events)-1] }

// A countingBase is the testServer's Base. It counts attempts, and bodies that are open.
type countingBase struct {
	*http.Transport
	s *testServer
}

func (c *countingBase) RoundTrip(req *http.Request) (*http.Response, error) {
	c.s.attemptCount.Add(1)
	resp, err := c.Transport.RoundTrip(req)
	if err == nil && resp.StatusCode != http.StatusSwitchingProtocols {
		c.s.openBodyCount.Add(1)
		resp.Body = &trackedBody{Reader: resp.Body, closer: resp.Body, open: &c.s.openBodyCount}
	}
	return resp, err
}

type trackedBody struct {
	io.Reader
	closer io.Closer
	open   *atomic.Int32
	once   sync.Once
}

func (b *trackedBody) Close() error {
	b.once.Do(func() { b.open.Add(-1) })
	return b.closer.Close()
}

// respondWith reads the request, and sends these statuses in order, repeating the
// last. The body is "echo:" and the request's. Status 0 drops the connection.
func respondWith(statuses ...int) handler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		status := statuses[min(n, len(statuses))-1]
		if status == 0 {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(status)
		_, _ = w.Write(append([]byte("echo:"), body...))
	}
}

func writeAndFlush(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text)
	_ = http.NewResponseController(w).Flush()
}

func newBreakerGroup(failures int) *retry.Group {
	return &retry.Group{New: func(key string) *retry.Breaker {
		return &retry.Breaker{Name: key, Trip: retry.Consecutive(failures), Cooldown: retry.Constant(time.Hour)}
	}}
}

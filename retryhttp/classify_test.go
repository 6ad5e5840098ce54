package retryhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// startRawServer listens on loopback, and gives each connection the same bytes.
func startRawServer(t *testing.T, bytes string) (address string) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, bytes)
			_, _ = io.Copy(io.Discard, conn)
			conn.Close()
		}
	}()
	return listener.Addr().String()
}

func encodeFatalAlert(alert byte) string { return string([]byte{21, 3, 3, 0, 2, 2, alert}) }

// countFailedAttempts returns how many of its three attempts a failing GET makes.
func (s *testServer) countFailedAttempts(change func(*http.Request)) int32 {
	s.t.Helper()
	before := s.attemptCount.Load()
	req := s.newRequest("GET", nil)
	change(req)
	require.Error(s.t, s.send(req).err)
	return s.attemptCount.Load() - before
}

func keepUnchanged(*http.Request) {}

func TestTLS_OnlyTransientAlertIsRetried(t *testing.T) {
	for alert, expected := range map[byte]int32{80: 3, 20: 3, 90: 3, 40: 1, 48: 1, 112: 1, 116: 1, 200: 1} {
		t.Run(fmt.Sprint("from a server: ", tls.AlertError(alert)), func(t *testing.T) {
			s := newLoopbackServer(t, "TLS", respondWith(200))
			assert.Equal(t, expected, s.countFailedAttempts(func(r *http.Request) { r.URL.Host = startRawServer(t, encodeFatalAlert(alert)) }))
		})
		t.Run(fmt.Sprint("from a proxy: ", tls.AlertError(alert)), func(t *testing.T) {
			s := newLoopbackServer(t, "TLS", respondWith(200))
			s.getBase().Proxy = http.ProxyURL(&url.URL{Scheme: "https", Host: startRawServer(t, encodeFatalAlert(alert))})
			assert.Equal(t, expected, s.countFailedAttempts(keepUnchanged))
		})
	}
}

func TestTLS_HandshakeRejectedByCallerIsNotRetried(t *testing.T) {
	errPin := errors.New("the key isn't the pinned one")
	for _, protocol := range []string{"TLS", "HTTP2"} {
		t.Run(protocol, func(t *testing.T) {
			s := newLoopbackServer(t, protocol, respondWith(200))
			var verifyErr error
			s.getBase().TLSClientConfig.VerifyConnection = func(tls.ConnectionState) error { return verifyErr }
			s.getBase().DisableKeepAlives = true
			s.Retryable = retryhttp.DefaultRetryable
			require.NoError(t, s.sendGet().err)

			verifyErr = errPin
			assert.EqualValues(t, 1, s.countFailedAttempts(keepUnchanged))
			require.ErrorIs(t, s.sendGet().err, errPin)

			verifyErr = fmt.Errorf("asking for revocations: %w", errRefused)
			assert.EqualValues(t, 3, s.countFailedAttempts(keepUnchanged), "a check that couldn't be made may pass")
		})
	}
}

func TestProxy_DeniedTunnelIsNotRetriedThroughAnyBase(t *testing.T) {
	flattenErrors := func(base http.RoundTripper) http.RoundTripper {
		return roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			_, err := base.RoundTrip(req)
			return nil, errors.New("calling auth.test: " + err.Error())
		})
	}
	for status, expected := range map[string]int32{
		"407 Proxy Authentication Required": 1, "407 authenticationrequired": 1, "403 Access denied": 1, "400 Bad Request": 1,
		"502 Bad Gateway": 3, "504 Gateway Time-out": 3, "500 Unable to connect": 3,
	} {
		for name, base := range map[string]func(http.RoundTripper) http.RoundTripper{"wrapped": wrapInMiddleware, "flattened": flattenErrors} {
			t.Run(status+"/"+name, func(t *testing.T) {
				s := newLoopbackServer(t, "TLS", respondWith(200))
				s.getBase().Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: startRawServer(t, "HTTP/1.1 "+status+"\r\n\r\n")})
				s.Base = base(s.Base)
				assert.Equal(t, expected, s.countFailedAttempts(keepUnchanged))
			})
		}
	}
}

func TestDNS_NotFoundIsTransientForOneMinuteAfterResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		missing := true
		base := &fakeBase{serve: func(_ int, req *http.Request) (*http.Response, error) {
			if missing {
				return nil, &net.OpError{Op: "dial", Err: &net.DNSError{Name: req.URL.Host, IsNotFound: true}}
			}
			return newResponse(200), nil
		}}
		transport := &retryhttp.Transport{
			Base: base, DisableBudget: true, Key: func(*http.Request) string { return "all" },
			Policy: retry.Policy{Schedule: retry.Constant(time.Second).Limit(2)},
		}
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://a.test"))
		missing = false
		base.countAttempts(t.Context(), transport, "http://a.test")
		missing = true
		assert.Equal(t, 3, base.countAttempts(t.Context(), transport, "http://a.test"))
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://typo.test"))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://a.test"))
	})
}

var invalidRequests = map[string]func(*http.Request){
	"a host that has no ASCII form": func(r *http.Request) { r.Host = "xn--é" },
	"a control character":           func(r *http.Request) { r.URL.Opaque = "\x01" },
	"a forbidden trailer": func(r *http.Request) {
		r.Method, r.Body, r.Trailer = "PUT", io.NopCloser(strings.NewReader("x")), http.Header{"Trailer": nil}
	},
	"a bad header": func(r *http.Request) { r.Header.Set("A", "\n") },
	"a failing reader from GetBody": func(r *http.Request) {
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(iotest.ErrReader(errRefused)), nil }
		r.Method = "PUT"
		r.Body, _ = r.GetBody()
	},
	"a name that DNS can't hold": func(r *http.Request) { r.URL.Host = "a..test" },
}

// disableDNS makes the testServer's client look no name up.
func (s *testServer) disableDNS() {
	resolver := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, errRefused }}
	s.getBase().DialContext = (&net.Dialer{Resolver: resolver}).DialContext
}

func TestInvalidRequest_IsNeitherRetriedNorCounted(t *testing.T) {
	check := func(invalidate func(*http.Request)) func(*testing.T, *testServer) {
		return func(t *testing.T, s *testServer) {
			s.disableDNS()
			s.Breakers, s.Key = newBreakerGroup(1), func(*http.Request) string { return "all" }
			s.IsFailure = func(_ *http.Response, err error) bool { return err != nil }
			require.NoError(t, s.sendGet().err)
			assert.EqualValues(t, 1, s.countFailedAttempts(invalidate))
			assert.Equal(t, retry.Closed, s.Breakers.Get("all").State())
		}
	}
	for name, invalidate := range invalidRequests {
		forEachLoopbackProtocol(t, name, respondWith(200), check(invalidate))
	}
	for name, invalidate := range map[string]func(*http.Request){
		"headers over the limit": func(r *http.Request) { r.Header.Set("A", strings.Repeat("a", 2<<20)) },
		"a Connection header":    func(r *http.Request) { r.Header.Set("Connection", "frob") },
		"an invalid Host":        func(r *http.Request) { r.Host = "a b" },
		"a newline in the query": func(r *http.Request) { r.URL.RawQuery = "a=\n" },
		"trailers over the limit": func(r *http.Request) {
			r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader("x")), nil }
			r.Body, _ = r.GetBody()
			r.Trailer = http.Header{"A": {strings.Repeat("a", 2<<20)}}
		},
	} {
		t.Run(name+"/HTTP2", func(t *testing.T) { check(invalidate)(t, newLoopbackServer(t, "HTTP2", respondWith(200))) })
	}
}

func TestInvalidRequest_IsNotSuccessfulProbe(t *testing.T) {
	forEachLoopbackProtocol(t, "half-open", respondWith(500), func(t *testing.T, s *testServer) {
		s.disableDNS()
		breaker := &retry.Breaker{Trip: retry.Consecutive(1), Cooldown: retry.Constant(time.Millisecond)}
		s.Breakers = &retry.Group{New: func(string) *retry.Breaker { return breaker }}
		s.Policy.Schedule, s.Key = retry.Steps(), func(*http.Request) string { return "all" }
		require.Equal(t, 500, s.sendGet().status)
		require.Eventually(t, func() bool { return breaker.State() == retry.HalfOpen }, time.Minute, time.Millisecond)
		for name, invalidate := range invalidRequests {
			assert.EqualValues(t, 1, s.countFailedAttempts(invalidate), name)
			assert.Equal(t, retry.HalfOpen, breaker.State(), name)
		}
	})
}

func TestRedaction_RemovesQueryEchoedByServer(t *testing.T) {
	const query = `f={"token":"hunter2"}`
	s := newLoopbackServer(t, "HTTP1", func(_ int, w http.ResponseWriter, r *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(conn, r.RequestURI+"\r\n\r\n")
		conn.Close()
	})
	s.Breakers = newBreakerGroup(2)
	req := s.newRequest("GET", nil)
	req.URL.RawQuery = query
	_, err := s.RoundTrip(req) //nolint:bodyclose // there is none
	require.ErrorContains(t, err, "malformed HTTP response")
	assert.NotRegexp(t, "token|hunter2", fmt.Sprint(err, s.events))

	rejection := s.sendGet().err
	require.ErrorIs(t, rejection, retry.ErrOpen)
	assert.NotContains(t, rejection.Error(), "malformed", "another caller's error")
}

func TestPermanentError_IsNotRetried(t *testing.T) {
	for name, invalidate := range map[string]func(*http.Request){
		"ftp":          func(r *http.Request) { r.URL.Scheme = "ftp" },
		"no host":      func(r *http.Request) { r.URL.Host = "" },
		"port":         func(r *http.Request) { r.URL.Host = "127.0.0.1:99999" },
		"method":       func(r *http.Request) { r.Method = "A B" },
		"header":       func(r *http.Request) { r.Header.Set("A", "b\nc") },
		"trailer":      func(r *http.Request) { r.Trailer = http.Header{"a b": nil} },
		"nil header":   func(r *http.Request) { r.Header = nil },
		"nil URL":      func(r *http.Request) { r.URL = nil },
		"wrong length": func(r *http.Request) { r.ContentLength = 2 },
	} {
		forEachLoopbackProtocol(t, name, respondWith(200), func(t *testing.T, s *testServer) {
			s.Breakers = newBreakerGroup(1)
			req := s.newRequest("PUT", strings.NewReader("order"))
			invalidate(req)
			_, err := s.RoundTrip(req) //nolint:bodyclose // there is none
			require.Error(t, err)
			assert.EqualValues(t, 1, s.attemptCount.Load(), err)
			assert.Equal(t, retry.Closed, s.Breakers.Get(retryhttp.DefaultKey(req)).State(), err)
		})
	}
	t.Run("a self-signed certificate", func(t *testing.T) {
		s := newLoopbackServer(t, "TLS", respondWith(200))
		s.getBase().TLSClientConfig = nil
		var e *tls.CertificateVerificationError
		require.ErrorAs(t, s.sendGet().err, &e)
		assert.EqualValues(t, 1, s.attemptCount.Load())
	})
	t.Run("a rejection by the server's TLS", func(t *testing.T) {
		s := newLoopbackServer(t, "TLS", respondWith(200))
		config := s.getBase().TLSClientConfig
		config.MinVersion, config.MaxVersion = tls.VersionTLS10, tls.VersionTLS10
		require.ErrorContains(t, s.sendGet().err, "remote error")
		assert.EqualValues(t, 1, s.attemptCount.Load())
	})
	t.Run("https to a plain server", func(t *testing.T) {
		s := newLoopbackServer(t, "HTTP1", respondWith(200))
		req := s.newRequest("GET", nil)
		req.URL.Scheme = "https"
		require.ErrorIs(t, s.send(req).err, http.ErrSchemeMismatch)
		assert.EqualValues(t, 1, s.attemptCount.Load())
	})
}

func TestInvalidRequest_IsNotHiddenByClosedConnection(t *testing.T) {
	forEachProtocol(t, "wrong length", respondWith(200), func(t *testing.T, s *testServer) {
		base := s.Base
		s.Base = roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			_, err := base.RoundTrip(req)
			require.Error(t, err)
			return nil, &net.OpError{Op: "read", Err: net.ErrClosed} // as when net/http's read loop reports first
		})
		s.Breakers = newBreakerGroup(1)
		req := s.newRequest("PUT", strings.NewReader("order"))
		req.ContentLength = 2
		require.ErrorContains(t, s.send(req).err, "length")
		assert.EqualValues(t, 1, s.attemptCount.Load())
		assert.Equal(t, retry.Closed, s.Breakers.Get(retryhttp.DefaultKey(req)).State())
	})
}

func TestProxy_DenialIsNotRetried(t *testing.T) {
	countAttemptsThrough := func(s *testServer, proxy *url.URL) int32 {
		proxy.User = url.UserPassword("ann", "wrong")
		s.getBase().Proxy = http.ProxyURL(proxy)
		req := s.newRequest("GET", nil)
		req.URL.Scheme = "https"
		require.Error(s.t, s.send(req).err)
		return s.attemptCount.Load()
	}
	for status, expected := range map[int]int32{401: 1, 403: 1, 405: 1, 407: 1, 429: 3, 502: 3, 503: 3} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			s := newLoopbackServer(t, "HTTP1", respondWith(status))
			assert.Equal(t, expected, countAttemptsThrough(s, &url.URL{Scheme: "http", Host: s.server.Listener.Addr().String()}))
		})
	}
	for name, c := range map[string]struct {
		replies  string // as in RFC 1928 and 1929
		expected int32
	}{
		"SOCKS, no method":        {"\x05\xff", 1},
		"SOCKS, a wrong password": {"\x05\x02\x01\x01", 1},
		"SOCKS, a rule":           {"\x05\x00\x05\x02\x00\x01", 1},
		"SOCKS, the host is down": {"\x05\x00\x05\x04\x00\x01", 3},
	} {
		t.Run(name, func(t *testing.T) {
			s := newLoopbackServer(t, "HTTP1", respondWith(200))
			proxy, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
			require.NoError(t, err)
			defer proxy.Close()
			go func() {
				for conn, err := proxy.Accept(); err == nil; conn, err = proxy.Accept() {
					_, _ = io.WriteString(conn, c.replies)
					_, _ = io.Copy(io.Discard, conn)
					conn.Close()
				}
			}()
			assert.Equal(t, c.expected, countAttemptsThrough(s, &url.URL{Scheme: "socks5", Host: proxy.Addr().String()}))
		})
	}
}

func TestRedaction_RemovesQueryAndUserInfo(t *testing.T) {
	forEachLoopbackProtocol(t, "", respondWith(503, 0), func(t *testing.T, s *testServer) {
		s.Breakers = newBreakerGroup(2)
		inner := &http.Client{Transport: s.Base}
		s.Base = roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := inner.Do(req)
			if err != nil {
				err = fmt.Errorf("wrapped: %w", err)
			}
			return resp, err
		})
		t.Cleanup(s.server.Client().CloseIdleConnections)
		req := s.newRequest("GET", nil)
		req.URL.User, req.URL.RawQuery = url.UserPassword("secret", "secret"), "token=secret"
		_, err := s.RoundTrip(req) //nolint:bodyclose // there is none
		require.ErrorIs(t, err, retry.ErrOpen)
		assert.NotContains(t, fmt.Sprint(err, s.events), "secret")
		assert.Equal(t, s.server.URL, s.lastEvent().Name)
	})
}

func TestDNS_OnlyNotFoundIsPermanent(t *testing.T) {
	assert.False(t, retryhttp.DefaultRetryable(nil, &net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}))
	assert.True(t, retryhttp.DefaultRetryable(nil, &net.OpError{Op: "dial", Err: &net.DNSError{IsTemporary: true}}))
}

func TestProxy_ErrorOfBaseIsNotDenial(t *testing.T) {
	for _, err := range []error{errors.New("forbidden"), fmt.Errorf("token refresh: %w", errors.New("Unauthorized"))} {
		assert.True(t, retryhttp.DefaultRetryable(nil, err), err)
	}
}

package retryhttp_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A hostBase is a Base that records each request's host, and passes the request to respond.
type hostBase struct {
	respond func(*http.Request) (*http.Response, error)

	mu    sync.Mutex
	hosts []string
}

func (b *hostBase) RoundTrip(req *http.Request) (*http.Response, error) {
	b.mu.Lock()
	b.hosts = append(b.hosts, req.URL.Host)
	b.mu.Unlock()
	resp, err := b.respond(req)
	if resp != nil {
		resp.Request = req
	}
	return resp, err
}

// newStaticClient returns a client that maps the host "users" to the hosts "a" and "b".
func newStaticClient(respond func(*http.Request) (*http.Response, error)) (*http.Client, *retryhttp.Transport, *hostBase) {
	base := &hostBase{respond: respond}
	transport := &retryhttp.Transport{Base: base, Resolver: retryhttp.NewStaticResolver("users", "https://a", "https://b/")}
	return &http.Client{Transport: transport}, transport, base
}

// fetchText returns the status and the body of a response, as "200 body".
func fetchText(t *testing.T, client *http.Client, method, target string) (string, error) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, target, nil)
	require.NoError(t, err)
	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return strings.TrimSpace(fmt.Sprint(resp.StatusCode, " ", string(body))), err
}

func requireText(t *testing.T, client *http.Client, method, target string) string {
	t.Helper()
	text, err := fetchText(t, client, method, target)
	require.NoError(t, err)
	return text
}

func TestStaticResolver_MatchesOnlyItsHost(t *testing.T) {
	for _, test := range []struct {
		host, target string
		isMatch      bool
	}{
		{"users", "http://users/x", true},
		{"users", "https://USERS:443", true},
		{"users:8080", "http://users:8080", true},
		{"[::1]", "http://[::1]:80", true},
		{"users", "http://users:8080", false},
		{"users:8080", "http://users", false},
		{"users", "http://users.example.com", false},
		{"users", "http://users@other", false},
	} {
		target, err := url.Parse(test.target)
		require.NoError(t, err)
		endpoints, err := retryhttp.NewStaticResolver(test.host, "http://a")(t.Context(), target)
		require.NoError(t, err)
		assert.Equal(t, test.isMatch, len(endpoints) == 1, test)
	}
}

func TestResolver_InvalidConfigurationFailsAtOnce(t *testing.T) {
	newResolver := func(endpoint retryhttp.Endpoint) retryhttp.Resolver {
		return func(context.Context, *url.URL) ([]retryhttp.Endpoint, error) {
			return []retryhttp.Endpoint{endpoint}, nil
		}
	}
	for expected, resolver := range map[string]retryhttp.Resolver{
		`invalid endpoint URL "a:8080": expected http://`:    retryhttp.NewStaticResolver("users", "http://b", "a:8080"),
		`invalid endpoint URL "": expected http://`:          retryhttp.NewStaticResolver("users", ""),
		`invalid endpoint URL "http://a b": expected`:        retryhttp.NewStaticResolver("users", "http://a b"),
		`invalid endpoint URL "http://a:99999": the port`:    retryhttp.NewStaticResolver("users", "http://a:99999"),
		`invalid endpoint URL "http://a/v1": it has a path`:  retryhttp.NewStaticResolver("users", "http://a/v1"),
		`invalid endpoint URL "http://a": it has user info`:  retryhttp.NewStaticResolver("users", "http://ann:secret@a"),
		`invalid endpoint URL "http://a": it has a path, a `: retryhttp.NewStaticResolver("users", "http://a?key=secret"),
		`invalid host "http://users"`:                        retryhttp.NewStaticResolver("http://users", "http://a"),
		`invalid endpoint URL "ftp://a"`:                     newResolver(retryhttp.Endpoint{URL: "ftp://a"}),
		`invalid endpoint Addr "a": expected host:port`:      newResolver(retryhttp.Endpoint{Addr: "a"}),
		`Addr "a:80": Base is a *retryhttp_test.hostBase`:    newResolver(retryhttp.Endpoint{Addr: "a:80"}),
	} {
		client, transport, base := newStaticClient(nil)
		transport.Resolver = resolver
		_, err := fetchText(t, client, http.MethodPost, "http://users")
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "secret")
		require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
		require.NotErrorIs(t, err, retry.ErrExhausted)
		assert.Empty(t, base.hosts)
	}
}

func TestResolver_TransientErrorIsRetriedForAnyMethod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, transport, base := newStaticClient(func(*http.Request) (*http.Response, error) { return newResponse(200), nil })
		transport.Policy.AttemptTimeout = time.Second
		callCount := 0
		transport.Resolver = func(ctx context.Context, _ *url.URL) ([]retryhttp.Endpoint, error) {
			if callCount++; callCount == 1 {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			return nil, nil
		}
		assert.Equal(t, "200", requireText(t, client, http.MethodPost, "http://users"))
		assert.Equal(t, []string{"users"}, base.hosts)
	})
}

func TestResolver_RedirectsAndCookiesUseLogicalURL(t *testing.T) {
	client, _, base := newStaticClient(func(req *http.Request) (*http.Response, error) {
		assert.Contains(t, []string{"", req.URL.Host}, req.Host)
		switch req.URL.Path {
		case "/login":
			assert.Equal(t, "https://"+req.URL.Host+"/login?x=1", req.URL.String())
			return newResponse(302, "Location", "/home", "Set-Cookie", "session=1"), nil
		case "/home":
			assert.Equal(t, "session=1", req.Header.Get("Cookie"))
			return newResponse(302, "Location", "http://other/"), nil
		default:
			assert.Empty(t, req.Header.Get("Cookie"))
			return newResponse(200), nil
		}
	})
	client.Jar, _ = cookiejar.New(nil)
	assert.Equal(t, "200", requireText(t, client, http.MethodGet, "http://users/login?x=1"))
	require.Len(t, base.hosts, 3)
	assert.ElementsMatch(t, []string{"a", "b"}, base.hosts[:2])
	assert.Equal(t, "other", base.hosts[2])
}

func TestResolver_KeepsRequestAndExplicitHostHeader(t *testing.T) {
	client, _, _ := newStaticClient(func(req *http.Request) (*http.Response, error) {
		assert.Equal(t, "virtual.test", req.Host)
		return newResponse(200), nil
	})
	req := newGetRequest(t.Context(), "http://users/x")
	req.Host = "virtual.test"
	resp, err := client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, "http://users/x", req.URL.String())
	assert.Equal(t, "http://users/x", resp.Request.URL.String())
}

func TestResolver_WriteMovesOnlyIfUnprocessed(t *testing.T) {
	for _, test := range []struct {
		method               string
		status, attemptCount int
	}{{"GET", 503, 2}, {"POST", 429, 2}, {"POST", 503, 1}, {"POST", 500, 1}} {
		synctest.Test(t, func(t *testing.T) {
			client, _, base := newStaticClient(func(req *http.Request) (*http.Response, error) {
				if retryhttp.Attempt(req) == 1 {
					return newResponse(test.status), nil
				}
				return newResponse(200), nil
			})
			requireText(t, client, test.method, "http://users")
			require.Len(t, base.hosts, test.attemptCount, test)
			assert.NotContains(t, base.hosts[1:], base.hosts[0])
		})
	}
}

func TestResolver_PersistentErrorMovesToAnotherEndpoint(t *testing.T) {
	for _, persistentErr := range []error{
		&tls.CertificateVerificationError{Err: x509.UnknownAuthorityError{}},
		&net.DNSError{Name: "a", Err: "no such host", IsNotFound: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, _, _ := newStaticClient(func(req *http.Request) (*http.Response, error) {
				switch {
				case req.URL.Host == "a":
					return nil, persistentErr
				case retryhttp.Attempt(req) == 1:
					return newResponse(503), nil
				default:
					return newResponse(200), nil
				}
			})
			for range 6 {
				assert.Equal(t, "200", requireText(t, client, http.MethodGet, "http://users"))
			}

			client, _, base := newStaticClient(func(*http.Request) (*http.Response, error) { return nil, persistentErr })
			_, err := fetchText(t, client, http.MethodGet, "http://users")
			require.ErrorIs(t, err, persistentErr)
			assert.ElementsMatch(t, []string{"a", "b"}, base.hosts, "each endpoint gets one attempt")
		})
	}
}

func TestResolver_EventsAndStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		status := 503
		client, transport, _ := newStaticClient(func(req *http.Request) (*http.Response, error) {
			if req.URL.Host == "a" {
				return newResponse(status), nil
			}
			return newResponse(200), nil
		})
		transport.Breakers = new(retry.Group)
		var events []string
		transport.Policy.OnEvent = func(_ context.Context, e retry.Event) {
			if e.Endpoint != "" {
				events = append(events, fmt.Sprint(e.Name, " ", e.Kind, " ", e.Endpoint))
			}
		}
		sendRequests := func() {
			for range 50 {
				require.Equal(t, "200", requireText(t, client, http.MethodGet, "http://users"))
				time.Sleep(300 * time.Millisecond)
			}
		}
		sendRequests()
		stats := transport.EndpointStats()["http://users"]
		require.Len(t, stats, 2)
		assert.True(t, stats[0].Ejected)
		assert.Equal(t, retry.EndpointStats[retryhttp.Endpoint]{Endpoint: retryhttp.Endpoint{URL: "https://b/"}, Attempts: 50}, stats[1])

		status = 200
		sendRequests()
		assert.Equal(t, []string{"http://users endpoint ejected https://a", "http://users endpoint recovered https://a"}, events)
	})
}

func TestResolver_HedgedAttemptUsesAnotherEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, transport, base := newStaticClient(func(req *http.Request) (*http.Response, error) {
			if req.URL.Path == "/slow" && retryhttp.Attempt(req) == 1 {
				<-req.Context().Done()
				return nil, req.Context().Err()
			}
			time.Sleep(10 * time.Millisecond)
			return newResponse(200), nil
		})
		transport.Hedge = 0.5
		for range 10 {
			for range 20 {
				requireText(t, client, http.MethodGet, "http://users")
			}
			base.hosts = nil
			requireText(t, client, http.MethodGet, "http://users/slow")
			synctest.Wait()
			assert.ElementsMatch(t, []string{"a", "b"}, base.hosts)
		}
		for _, stats := range transport.EndpointStats()["http://users"] {
			assert.Zero(t, stats.Failures)
			assert.Zero(t, stats.InFlight)
		}
	})
}

func TestResolver_BodyResumesFromAnotherEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var firstHost string
		client, _, _ := newStaticClient(func(req *http.Request) (*http.Response, error) {
			switch firstHost {
			case "":
				firstHost = req.URL.Host
				resp := newResponse(200, "ETag", `"v1"`, "Accept-Ranges", "bytes")
				resp.ContentLength = 6
				return withBody(resp, io.MultiReader(strings.NewReader("abc"), iotest.ErrReader(io.ErrUnexpectedEOF))), nil
			case req.URL.Host:
				return nil, errors.New("connection refused")
			default:
				resp := newResponse(206, "ETag", `"v1"`, "Content-Range", "bytes 3-5/6")
				resp.ContentLength = 3
				return withBody(resp, strings.NewReader("def")), nil
			}
		})
		assert.Equal(t, "200 abcdef", requireText(t, client, http.MethodGet, "http://users"))
	})
}

func TestResolver_EndpointWithFailingBodiesLosesTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _, _ := newStaticClient(func(req *http.Request) (*http.Response, error) {
			time.Sleep(10 * time.Millisecond)
			if req.URL.Host == "a" {
				return withBody(newResponse(200), iotest.ErrReader(io.ErrUnexpectedEOF)), nil
			}
			return newResponse(200), nil
		})
		errorCount := 0
		for range 1000 {
			if _, err := fetchText(t, client, http.MethodPost, "http://users"); err != nil {
				errorCount++
			}
		}
		assert.Less(t, errorCount, 100)
	})
}

// Each resumption succeeds, so no body fails, and only the resumptions show the fault.
func TestResolver_ResumptionAvoidsEndpointThatStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stallCount, repeatedStallCount atomic.Int64
		server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			time.Sleep(10 * time.Millisecond)
			w.Header().Set("Content-Length", "6")
			if req.Host != "a" {
				_, _ = io.WriteString(w, "abcdef")
				return
			}
			stallCount.Add(1)
			_, _ = io.WriteString(w, "abc")
			assert.NoError(t, http.NewResponseController(w).Flush())
			<-req.Context().Done()
		}))
		base := &hostBase{respond: func(req *http.Request) (*http.Response, error) {
			if req.URL.Host == "a" && retryhttp.Attempt(req) > 1 {
				repeatedStallCount.Add(1)
			}
			return server.Client().Transport.RoundTrip(req)
		}}
		client := &http.Client{Transport: &retryhttp.Transport{
			Base: base, StallTimeout: 500 * time.Millisecond,
			Resolver: retryhttp.NewStaticResolver("users", "http://a", "http://b", "http://c"),
		}}
		const callCount = 600
		var calls sync.WaitGroup
		for range callCount {
			calls.Go(func() {
				text, err := fetchText(t, client, http.MethodGet, "http://users")
				if assert.NoError(t, err) {
					assert.Equal(t, "200 abcdef", text)
				}
			})
			time.Sleep(50 * time.Millisecond)
		}
		calls.Wait()
		assert.Zero(t, repeatedStallCount.Load())
		assert.Less(t, stallCount.Load(), int64(callCount/6), "half of an equal share")
	})
}

// A fakeDNS resolves every name to its addresses, and routes dials to an in-memory server.
type fakeDNS struct {
	client      *http.Client
	base        *http.Transport
	lookupCount atomic.Int64

	mu        sync.Mutex
	addresses []string
	err       error
	delay     time.Duration
	openConns map[string]int // by dialed address
}

// A dialedConn is counted in fakeDNS.openConns until it is closed.
type dialedConn struct {
	net.Conn
	release func()
}

func (c dialedConn) Close() error {
	c.release()
	return c.Conn.Close()
}

func newFakeDNS(t *testing.T, handler http.HandlerFunc, addresses ...string) *fakeDNS {
	d := &fakeDNS{addresses: addresses, openConns: map[string]int{}}
	dial := httptest.NewTestServer(t, handler).Client().Transport.(*http.Transport).DialContext
	d.base = &http.Transport{DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
		if strings.HasPrefix(addr, "dead") {
			return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
		}
		conn, err := dial(ctx, network, addr)
		d.update(func() { d.openConns[addr]++ })
		return dialedConn{conn, sync.OnceFunc(func() { d.update(func() { d.openConns[addr]-- }) })}, err
	}}
	d.client = &http.Client{Transport: &retryhttp.Transport{Base: d.base, Resolver: retryhttp.NewDNSResolver(d.lookupHost)}}
	t.Cleanup(d.client.CloseIdleConnections)
	return d
}

func (d *fakeDNS) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
}

func (d *fakeDNS) lookupHost(context.Context, string) (addresses []string, err error) {
	d.lookupCount.Add(1)
	var delay time.Duration
	d.update(func() { addresses, err, delay = d.addresses, d.err, d.delay })
	time.Sleep(delay)
	return addresses, err
}

func (d *fakeDNS) requireOpenConns(t *testing.T, expected map[string]int) {
	t.Helper()
	synctest.Wait()
	d.update(func() { require.Equal(t, expected, d.openConns) })
}

func echoHost(w http.ResponseWriter, req *http.Request) { _, _ = io.WriteString(w, req.Host) }

func TestDNSResolver_PoolsConnectionsByAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost, "192.0.2.1", "2001:db8::1", "192.0.2.1")
		for range 10 {
			assert.Equal(t, "200 users.test:8080", requireText(t, d.client, http.MethodGet, "http://users.test:8080"))
			synctest.Wait()
		}
		d.requireOpenConns(t, map[string]int{"192.0.2.1:8080": 1, "[2001:db8::1]:8080": 1})
		assert.EqualValues(t, 1, d.lookupCount.Load())

		d.update(func() { d.addresses = []string{"192.0.2.1"} })
		time.Sleep(30 * time.Second)
		requireText(t, d.client, http.MethodGet, "http://users.test:8080")
		d.requireOpenConns(t, map[string]int{"192.0.2.1:8080": 1, "[2001:db8::1]:8080": 0})

		d.client.CloseIdleConnections()
		d.requireOpenConns(t, map[string]int{"192.0.2.1:8080": 0, "[2001:db8::1]:8080": 0})
	})
}

func TestDNSResolver_SharesConcurrentLookups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost, "192.0.2.1")
		d.delay = time.Second
		_, err := fetchText(t, &http.Client{Transport: d.client.Transport, Timeout: time.Millisecond}, http.MethodGet, "http://users.test")
		require.ErrorIs(t, err, context.DeadlineExceeded)

		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() {
				_, err := fetchText(t, d.client, http.MethodGet, "http://users.test")
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		assert.EqualValues(t, 1, d.lookupCount.Load(), "the lookup outlives the request that started it")
	})
}

func TestDNSResolver_KeepsLastAddresses(t *testing.T) {
	for name, breakLookup := range map[string]func(*fakeDNS){
		"error": func(d *fakeDNS) { d.addresses, d.err = nil, errors.New("server misbehaving") },
		"empty": func(d *fakeDNS) { d.addresses = nil },
		"slow":  func(d *fakeDNS) { d.delay = 10 * time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d := newFakeDNS(t, echoHost, "192.0.2.1")
				requireText(t, d.client, http.MethodGet, "http://users.test")
				d.update(func() { breakLookup(d) })
				time.Sleep(time.Minute)
				start := time.Now()
				for range 10 {
					assert.Equal(t, "200 users.test", requireText(t, d.client, http.MethodGet, "http://users.test"))
				}
				assert.LessOrEqual(t, time.Since(start), 250*time.Millisecond)
				assert.EqualValues(t, 2, d.lookupCount.Load())
				time.Sleep(10 * time.Second)
			})
		})
	}
}

func TestDNSResolver_UnknownNameIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost)
		_, err := fetchText(t, d.client, http.MethodGet, "http://users.test")
		require.ErrorContains(t, err, "lookup users.test: no such host")
		assert.EqualValues(t, 1, d.lookupCount.Load())
	})
}

func TestDNSResolver_LooksUpSoonerWhenEveryAddressFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost, "dead-1", "dead-2")
		time.AfterFunc(time.Millisecond, func() { d.update(func() { d.addresses = []string{"192.0.2.1"} }) })
		start := time.Now()
		assert.Equal(t, "200 users.test", requireText(t, d.client, http.MethodPost, "http://users.test"))
		assert.Less(t, time.Since(start), 10*time.Second)
		assert.EqualValues(t, 2, d.lookupCount.Load())
	})
}

func TestDNSResolver_SkipsProxiedRequestsAndAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost, "192.0.2.1")
		d.base.Proxy = func(req *http.Request) (*url.URL, error) {
			if req.URL.Host == "proxied.test" {
				return url.Parse("http://proxy.test:3128")
			}
			return nil, nil
		}
		assert.Equal(t, "200 proxied.test", requireText(t, d.client, http.MethodGet, "http://proxied.test"))
		assert.Equal(t, "200 192.0.2.9", requireText(t, d.client, http.MethodGet, "http://192.0.2.9"))
		assert.Zero(t, d.lookupCount.Load())
		requireText(t, d.client, http.MethodGet, "http://direct.test")
		d.requireOpenConns(t, map[string]int{"proxy.test:3128": 1, "192.0.2.9:80": 1, "192.0.2.1:80": 1})
	})
}

func TestResolver_ProxyOverridesAddr(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost)
		d.base.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: "proxy.test:3128"})
		d.client.Transport.(*retryhttp.Transport).Resolver = func(context.Context, *url.URL) ([]retryhttp.Endpoint, error) {
			return []retryhttp.Endpoint{{URL: "http://a.test", Addr: "192.0.2.1:80"}}, nil
		}
		assert.Equal(t, "200 a.test", requireText(t, d.client, http.MethodGet, "http://users.test"))
		d.requireOpenConns(t, map[string]int{"proxy.test:3128": 1})
	})
}

func TestResolver_AddrRejectsTLSDialer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, echoHost, "192.0.2.1")
		d.base.DialTLSContext = d.base.DialContext
		_, err := fetchText(t, d.client, http.MethodGet, "https://users.test")
		assert.ErrorContains(t, err, `cannot dial endpoint Addr "192.0.2.1:443": Base has DialTLSContext`)
	})
}

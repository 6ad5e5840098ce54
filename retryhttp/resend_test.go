package retryhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

var errRefused = &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}

// A faultyDialer makes dials and writes fail.
type faultyDialer struct {
	refusalCount      atomic.Int32 // of the next dials
	writeFailureCount atomic.Int32 // each makes one connection fail its next write
}

// newFaultyDialer wraps the dial functions of base, which is that of a server in memory.
func newFaultyDialer(base *http.Transport) *faultyDialer {
	d, dial, dialTLS := new(faultyDialer), base.DialContext, base.DialTLSContext
	base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if decrementIfPositive(&d.refusalCount) {
			return nil, errRefused
		}
		conn, err := dial(ctx, network, address)
		return &faultyConn{conn, d}, err
	}
	base.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if decrementIfPositive(&d.refusalCount) {
			return nil, errRefused
		}
		conn, err := dialTLS(ctx, network, address)
		return tls.Client(&faultyConn{conn.(*tls.Conn).NetConn(), d}, base.TLSClientConfig), err
	}
	return d
}

func decrementIfPositive(count *atomic.Int32) bool {
	n := count.Load()
	return n > 0 && count.CompareAndSwap(n, n-1)
}

type faultyConn struct {
	net.Conn
	dialer *faultyDialer
}

func (c *faultyConn) Write(p []byte) (int, error) {
	if decrementIfPositive(&c.dialer.writeFailureCount) {
		c.Close()
		return 0, &net.OpError{Op: "write", Net: "tcp", Err: syscall.EPIPE}
	}
	return c.Conn.Write(p)
}

func TestResend_PostUnwrittenToDeadConnectionIsRetried(t *testing.T) {
	for _, protocol := range []string{"HTTP1", "TLS"} {
		for _, body := range []string{"", "order"} {
			runInBubble(t, fmt.Sprintf("%s/body %q", protocol, body), func(t *testing.T) {
				s := newTestServer(t, protocol, respondWith(200))
				dialer := newFaultyDialer(s.getBase())
				require.NoError(t, s.sendGet().err)

				dialer.writeFailureCount.Store(1)
				dialer.refusalCount.Store(1)
				assert.Equal(t, result{200, "echo:" + body, nil}, s.send(s.newRequest("POST", strings.NewReader(body))))
				assert.EqualValues(t, 2, s.requestCount.Load())
			})
		}
	}
}

func TestResend_RefusedRedialAfterWriteIsNoProof(t *testing.T) {
	for name, c := range map[string]struct {
		serve func(http.ResponseWriter, *http.Request)
		base  func(http.RoundTripper) http.RoundTripper
	}{
		"Base adds a key, and the connection drops": {
			func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
			func(base http.RoundTripper) http.RoundTripper {
				return roundTripperFunc(func(req *http.Request) (*http.Response, error) {
					req = req.Clone(req.Context())
					req.Header.Set("Idempotency-Key", fmt.Sprint("attempt-", retryhttp.Attempt(req)))
					return base.RoundTrip(req)
				})
			},
		},
		"Base follows a redirect that came after early hints": {
			func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(http.StatusEarlyHints)
				w.Header().Set("Connection", "close")
				http.Redirect(w, r, "/receipt", http.StatusSeeOther)
			},
			followRedirects,
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := newTestServer(t, "HTTP1", func(_ int, w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					c.serve(w, r)
				}
			})
			dialer := newFaultyDialer(s.getBase())
			s.Base = c.base(s.Base)
			require.NoError(t, s.sendGet().err)

			dialer.refusalCount.Store(1)
			require.ErrorIs(t, s.send(s.newRequest("POST", nil)).err, errRefused)
			assert.EqualValues(t, 2, s.requestCount.Load())
		})
	}
}

func TestResend_BlankKeyIsNotIdempotent(t *testing.T) {
	for _, key := range []string{"", " ", `""`} {
		for _, status := range []int{504, 0} {
			forEachProtocol(t, fmt.Sprintf("%q gets %d", key, status), respondWith(200, status), func(t *testing.T, s *testServer) {
				require.NoError(t, s.sendGet().err) // net/http itself resends only on a pooled connection
				req := s.newRequest("POST", strings.NewReader("order"))
				req.Header.Set("Idempotency-Key", key)
				assert.Equal(t, status, s.send(req).status)
				assert.EqualValues(t, 2, s.requestCount.Load())
			})
		}
	}
}

func TestResend_NonIdempotentGetIsNotResentByNetHTTP(t *testing.T) {
	forEachProtocol(t, "on a pooled connection", respondWith(200, 0), func(t *testing.T, s *testServer) {
		s.Idempotent = func(*http.Request) bool { return false }
		require.NoError(t, s.sendGet().err)
		require.Error(t, s.sendGet().err)
		assert.EqualValues(t, 2, s.requestCount.Load())
	})
}

// followRedirects is a Base that is built on a Client, and so follows redirects.
func followRedirects(base http.RoundTripper) http.RoundTripper {
	return clientBase{&http.Client{Transport: base}}
}

type clientBase struct{ *http.Client }

func (c clientBase) RoundTrip(req *http.Request) (*http.Response, error) { return c.Do(req) }

func TestResend_BaseMayFollowRedirectOfPost(t *testing.T) {
	forEachProtocol(t, "303", func(n int, w http.ResponseWriter, r *http.Request) {
		if n == 1 {
			http.Redirect(w, r, "/receipt", http.StatusSeeOther)
			return
		}
		writeAndFlush(w, r.URL.Path)
	}, func(t *testing.T, s *testServer) {
		s.Base = followRedirects(s.Base)
		assert.Equal(t, result{200, "/receipt", nil}, s.send(s.newRequest("POST", strings.NewReader("order"))))
	})
}

// A faultPlan is what a server does to each request in turn. After its last step,
// requests succeed.
type faultPlan struct {
	mu      sync.Mutex
	steps   []string
	effects int
}

// takeStep returns the step for a request that has been read, and counts its effect.
func (s *faultPlan) takeStep() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	step := "200"
	if len(s.steps) > 0 {
		step, s.steps = s.steps[0], s.steps[1:]
	}
	if step != "429" && step != "REFUSED_STREAM" && step != "GOAWAY" {
		s.effects++
	}
	return step
}

func (s *faultPlan) setSteps(steps []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps, s.effects = steps, 0
}

func (s *faultPlan) getEffectCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.effects
}

func parseStatus(step string) (status int) {
	_, _ = fmt.Sscan(step, &status)
	return status
}

// checkAtMostOnce draws a request that isn't idempotent, a client and faults, and
// checks that the request is applied at most once, and that an error says if it was.
func checkAtMostOnce(t *testing.T, faults []string, start func(*testing.T, *faultPlan) *httptest.Server) {
	t.Helper()
	rapid.Check(t, func(rt *rapid.T) {
		wrapBase := bases[rapid.SampledFrom([]string{"bare", "wrapped"}).Draw(rt, "base")]
		hedge := rapid.SampledFrom([]float64{0, 0.5}).Draw(rt, "hedge")
		isPooled := rapid.Bool().Draw(rt, "pooled connection")
		steps := rapid.SliceOfN(rapid.SampledFrom(faults), 0, 4).Draw(rt, "steps")
		refusalCount := rapid.Int32Range(0, 1).Draw(rt, "refused dials")
		writeFailureCount := rapid.Int32Range(0, 1).Draw(rt, "dead connections")
		method := rapid.SampledFrom([]string{"POST", "PATCH", "LOCK"}).Draw(rt, "method")
		body := rapid.SampledFrom([]io.Reader{nil, strings.NewReader("order"), newStream("order")}).Draw(rt, "body")
		header := rapid.SampledFrom([]http.Header{{}, {"Idempotency-Key": {""}}}).Draw(rt, "header")

		plan := new(faultPlan)
		var actual result
		synctest.Test(t, func(t *testing.T) {
			server := start(t, plan)
			base := server.Client().Transport.(*http.Transport)
			dialer := newFaultyDialer(base)
			client := &http.Client{Transport: &retryhttp.Transport{
				Base: wrapBase(base), Hedge: hedge, MaxBodyBuffer: 1 << 10,
				Policy: retry.Policy{Schedule: retry.Constant(0).Limit(4), AttemptTimeout: time.Minute},
			}}
			target := map[bool]string{false: "http://example.com", true: "https://example.com"}[server.EnableHTTP2]
			if isPooled {
				require.NoError(t, sendRequest(client, newGetRequest(t.Context(), target)).err)
			}
			plan.setSteps(steps)
			dialer.refusalCount.Store(refusalCount)
			dialer.writeFailureCount.Store(writeFailureCount)
			req, err := http.NewRequestWithContext(t.Context(), method, target, body)
			require.NoError(t, err)
			req.Header = header
			actual = sendRequest(client, req)
			synctest.Sleep(time.Minute)
		})

		require.LessOrEqual(rt, plan.getEffectCount(), 1)
		if actual.status == http.StatusOK {
			require.Equal(rt, 1, plan.getEffectCount())
		}
		if actual.err != nil && plan.getEffectCount() == 1 {
			require.ErrorIs(rt, actual.err, retry.ErrOutcomeUnknown)
		}
	})
}

func TestResend_WriteIsAppliedAtMostOnceOverHTTP1(t *testing.T) {
	faults := []string{"429", "408", "500", "503", "504", "drop", "garbage", "half a head", "hang"}
	checkAtMostOnce(t, faults, func(t *testing.T, plan *faultPlan) *httptest.Server {
		t.Helper()
		return httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, err := io.ReadAll(r.Body); err != nil {
				return
			}
			step := plan.takeStep()
			switch {
			case parseStatus(step) != 0:
				w.Header().Set("Stripe-Should-Retry", "true")
				w.WriteHeader(parseStatus(step))
			case step == "hang":
				<-r.Context().Done()
			default:
				conn, _, _ := http.NewResponseController(w).Hijack()
				_, _ = io.WriteString(conn, map[string]string{"garbage": "?\r\n\r\n", "half a head": "HTTP/1.1 200 OK\r\nDa"}[step])
				conn.Close()
			}
		}))
	})
}

func TestResend_WriteIsAppliedAtMostOnceOverHTTP2(t *testing.T) {
	resets := map[string]uint32{
		"PROTOCOL_ERROR": codeProtocolError, "INTERNAL_ERROR": codeInternalError, "CANCEL": codeCancel,
		"ENHANCE_YOUR_CALM": codeEnhanceYourCalm, "REFUSED_STREAM": codeRefusedStream,
	}
	faults := []string{"PROTOCOL_ERROR", "REFUSED_STREAM", "GOAWAY", "429", "503", "drop", "hang", "INTERNAL_ERROR", "CANCEL", "ENHANCE_YOUR_CALM"}
	checkAtMostOnce(t, faults, func(t *testing.T, plan *faultPlan) *httptest.Server {
		t.Helper()
		return newFrameServer(t, func(_ int, s stream) {
			step := plan.takeStep()
			switch {
			case parseStatus(step) != 0:
				s.respond(parseStatus(step))
			case resets[step] != 0:
				s.reset(resets[step])
			case step == "GOAWAY":
				s.goAway()
			case step == "drop":
				_ = s.conn.Close()
			}
		}).Server
	})
}

func TestResend_RequiresIdempotencyOrProof(t *testing.T) {
	for _, c := range []struct {
		method, key         string
		first, requestCount int
	}{
		{"POST", "", 500, 1}, {"POST", "", 0, 1}, {"PATCH", "", 503, 1}, {"POST", "", 429, 2},
		{"POST", "Idempotency-Key", 500, 2}, {"POST", "X-Idempotency-Key", 0, 2},
		{"PUT", "", 0, 2}, {"PUT", "", 408, 2}, {"PUT", "", 404, 1}, {"PUT", "", 501, 1},
	} {
		forEachProtocol(t, fmt.Sprint(c), respondWith(c.first, 200), func(t *testing.T, s *testServer) {
			req := s.newRequest(c.method, strings.NewReader("order"))
			if c.key != "" {
				req.Header[c.key] = nil
			}
			actual := s.send(req)
			assert.EqualValues(t, c.requestCount, s.requestCount.Load())
			switch {
			case c.requestCount == 2:
				assert.Equal(t, result{200, "echo:order", nil}, actual)
			case c.first == 0:
				require.Error(t, actual.err)
				require.ErrorContains(t, s.lastEvent().Err, "not idempotent")
			default:
				assert.Equal(t, result{c.first, "echo:order", nil}, actual)
				assert.Equal(t, c.first >= 500, len(s.events) == 1 && s.lastEvent().Kind == retry.GaveUp)
			}
		})
	}
	forEachProtocol(t, "a POST that was never sent", respondWith(200), func(t *testing.T, s *testServer) {
		newFaultyDialer(s.getBase()).refusalCount.Store(1)
		assert.Equal(t, result{200, "echo:order", nil}, s.send(s.newRequest("POST", strings.NewReader("order"))))
	})
}

func TestResend_DialErrorAloneIsNoProof(t *testing.T) {
	for name, trace := range map[string]func(*httptrace.ClientTrace){
		"a Base that doesn't trace": func(*httptrace.ClientTrace) {},
		"a failed redial": func(trace *httptrace.ClientTrace) {
			trace.GetConn("")
			trace.GotConn(httptrace.GotConnInfo{})
			trace.GetConn("")
		},
	} {
		attempts, refused := 0, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
		transport := &retryhttp.Transport{Base: roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			attempts++
			trace(httptrace.ContextClientTrace(req.Context()))
			return nil, refused
		})}
		_, err := transport.RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil)) //nolint:bodyclose // there is none
		require.ErrorIs(t, err, refused, name)
		require.ErrorIs(t, err, retry.ErrOutcomeUnknown, name)
		assert.Equal(t, 1, attempts, name)
	}
}

func TestResend_ResultOfAnotherRequestIsNoProof(t *testing.T) {
	redirect := &http.Request{Response: &http.Response{StatusCode: http.StatusSeeOther}}
	for name, base := range map[string]roundTripperFunc{
		"a rejection further on": func(*http.Request) (*http.Response, error) { return nil, retry.ErrOpen },
		"a 429 after a redirect": func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusTooManyRequests, Request: redirect}, nil
		},
	} {
		attempts := 0
		transport := &retryhttp.Transport{Policy: retry.Policy{WaitWhenOpen: true}, Base: roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			attempts++
			return base(req)
		})}
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://a.test", nil)
		require.NoError(t, err)
		sendRequest(&http.Client{Transport: transport}, req)
		assert.Equal(t, 1, attempts, name)
	}
}

func TestDefaultIsUnprocessed_AcceptsOnlyProof(t *testing.T) {
	exhaustedQuota := []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3"}
	for _, c := range []struct {
		status   int
		headers  []string
		expected bool
	}{
		{429, nil, true}, {403, []string{"Retry-After", "3"}, true}, {403, exhaustedQuota, true},
		{413, []string{"Retry-After", "3"}, true}, {409, []string{"retry-after-ms", "30"}, true},
		{529, []string{"x-should-retry", "true"}, true}, {400, []string{"X-Should-Retry", " True"}, true},
		{403, nil, false}, {408, nil, false}, {529, nil, false}, {422, exhaustedQuota, false},
		{403, []string{"Retry-After", "soon"}, false}, {503, []string{"Retry-After", "3"}, false},
		{202, []string{"Retry-After", "3", "x-should-retry", "true"}, false},
		{500, []string{"Stripe-Should-Retry", "true"}, false},
	} {
		runInBubble(t, fmt.Sprint(c), func(t *testing.T) {
			resp := newResponse(c.status, c.headers...) //nolint:bodyclose // it has NoBody
			assert.Equal(t, c.expected, retryhttp.DefaultIsUnprocessed(resp))
			assert.Equal(t, c.expected, isPostResent(t, new(retryhttp.Transport), resp, keepUnchanged))
		})
	}
}

// isPostResent reports whether a POST whose first attempt gets resp has a second.
func isPostResent(t *testing.T, transport *retryhttp.Transport, resp *http.Response, change func(*http.Request)) bool {
	t.Helper()
	base := &fakeBase{serve: func(n int, _ *http.Request) (*http.Response, error) {
		if n == 1 {
			return resp, nil
		}
		return newResponse(200), nil
	}}
	transport.Base = base
	req := newGetRequest(t.Context(), "http://a.test")
	req.Method = http.MethodPost
	change(req)
	require.NoError(t, sendRequest(&http.Client{Transport: transport}, req).err)
	return base.attemptCount.Load() == 2
}

func TestDefaultIsUnprocessed_Declines429OfConnect(t *testing.T) {
	for name, mark := range map[string]func(*http.Request){
		"version":    func(r *http.Request) { r.Header.Set("Connect-Protocol-Version", "1") },
		"timeout":    func(r *http.Request) { r.Header.Set("Connect-Timeout-Ms", "100") },
		"unary type": func(r *http.Request) { r.Header.Set("Content-Type", "application/proto") },
		"stream":     func(r *http.Request) { r.Header.Set("Content-Type", "application/connect+json") },
		"user agent": func(r *http.Request) { r.Header.Set("User-Agent", "connect-go/1.19.0") },
		"query":      func(r *http.Request) { r.URL.RawQuery = "connect=v1" },
	} {
		runInBubble(t, name, func(t *testing.T) {
			assert.False(t, isPostResent(t, new(retryhttp.Transport), newResponse(429), mark)) //nolint:bodyclose // it has NoBody
		})
	}
}

func TestIsUnprocessed_ImpliesRetryableUnlessOverridden(t *testing.T) {
	isThrottled := func(resp *http.Response) bool {
		body, _ := io.ReadAll(resp.Body)
		return string(body) == "throttled"
	}
	declineAll := func(*http.Response, error) bool { return false }
	for _, c := range []struct {
		status    int
		body      string
		headers   []string
		retryable func(*http.Response, error) bool
		expected  bool
	}{
		{status: 400, body: "throttled", expected: true},
		{status: 200, body: "throttled", expected: true},
		{status: 503, body: "throttled", expected: true},
		{status: 429, body: "other"},
		{status: 400, body: "throttled", retryable: declineAll},
		{status: 400, body: "throttled", headers: []string{"X-Should-Retry", "false"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			transport := &retryhttp.Transport{IsUnprocessed: isThrottled, Retryable: c.retryable}
			resp := withBody(newResponse(c.status, c.headers...), strings.NewReader(c.body)) //nolint:bodyclose // the client does
			assert.Equal(t, c.expected, isPostResent(t, transport, resp, keepUnchanged), c)
		})
	}
}

func TestErrOutcomeUnknown_MatchesOnlyWriteThatMayBeApplied(t *testing.T) {
	for _, c := range []struct {
		method       string
		statuses     []int
		refusalCount int32
		expected     bool
	}{
		{"POST", []int{0}, 0, true}, {"PUT", []int{0}, 0, true}, {"POST", []int{429, 0}, 0, true},
		{"GET", []int{0}, 0, false}, {"POST", []int{200}, 3, false}, {"PUT", []int{200}, 3, false},
	} {
		forEachProtocol(t, fmt.Sprint(c), respondWith(c.statuses...), func(t *testing.T, s *testServer) {
			newFaultyDialer(s.getBase()).refusalCount.Store(c.refusalCount)
			err := s.send(s.newRequest(c.method, nil)).err
			require.Error(t, err)
			assert.Equal(t, c.expected, errors.Is(err, retry.ErrOutcomeUnknown), err)
		})
	}
	forEachProtocol(t, "an invalid request", respondWith(200), func(t *testing.T, s *testServer) {
		for _, base := range []http.RoundTripper{s.getBase(), s.Base} {
			req := s.newRequest("POST", nil)
			req.Header.Set("A", "\n")
			err := sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: base}}, req).err
			require.ErrorContains(t, err, "invalid header")
			require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
		}
	})
	forEachProtocol(t, "the caller cancels", func(_ int, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, func(t *testing.T, s *testServer) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		err := s.send(s.newRequest("POST", nil).WithContext(ctx)).err
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
	})
}

func TestClientTimeout_WriteMatchesErrOutcomeUnknown(t *testing.T) {
	neverRespond := func(_ int, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	for method, expectedDuration := range map[string]time.Duration{"GET": 10 * time.Second, "POST": 9950 * time.Millisecond, "PUT": 9950 * time.Millisecond} {
		forEachProtocol(t, method, neverRespond, func(t *testing.T, s *testServer) {
			startTime := time.Now()
			err := sendRequest(&http.Client{Transport: s.Transport, Timeout: 10 * time.Second}, s.newRequest(method, nil)).err
			assert.Equal(t, expectedDuration, time.Since(startTime))
			assert.Equal(t, method != http.MethodGet, errors.Is(err, retry.ErrOutcomeUnknown))
			assert.True(t, os.IsTimeout(err), err)
			if method != http.MethodGet {
				require.ErrorIs(t, err, context.DeadlineExceeded)
			}
		})
	}
}

func TestRedirect_ErrorAfterWriteMatchesErrOutcomeUnknown(t *testing.T) {
	for _, method := range []string{"GET", "POST", "DELETE"} {
		for _, status := range []int{301, 302, 303} {
			redirectTwiceThenAbort := func(n int, w http.ResponseWriter, r *http.Request) {
				if n > 2 {
					panic(http.ErrAbortHandler)
				}
				http.Redirect(w, r, "/receipt", status)
			}
			forEachProtocol(t, fmt.Sprint(method, status), redirectTwiceThenAbort, func(t *testing.T, s *testServer) {
				err := s.send(s.newRequest(method, nil)).err
				require.ErrorIs(t, err, retry.ErrExhausted)
				assert.Equal(t, method != http.MethodGet, errors.Is(err, retry.ErrOutcomeUnknown))
			})
		}
	}
}

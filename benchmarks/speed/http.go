package speed

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"sync/atomic"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// inMemory responds to each request with its next status.
type inMemory struct {
	statuses []int
	calls    int
}

func (m *inMemory) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		_, _ = io.Copy(io.Discard, req.Body)
		_ = req.Body.Close()
	}
	status := http.StatusOK
	if len(m.statuses) > 0 {
		status = m.statuses[m.calls%len(m.statuses)]
		m.calls++
	}
	return &http.Response{StatusCode: status, Body: http.NoBody, Request: req}, nil
}

type httpJob struct {
	method   string
	body     []byte
	statuses []int
	breaker  bool
	loopback bool
	http2    bool
}

func httpRows() []Row {
	return append(withParallel(
		httpJob{method: "GET"}.row("HTTP GET, in memory"),
		httpJob{method: "GET", breaker: true}.row("HTTP GET with a breaker, in memory"),
	),
		transportAlone(),
		httpJob{method: "POST", body: make([]byte, 1<<10)}.row("HTTP POST of 1 KiB, in memory"),
		httpJob{method: "POST", body: make([]byte, 1<<20)}.row("HTTP POST of 1 MiB, in memory"),
		httpJob{method: "GET", statuses: []int{503, 503, 503, 200}}.row("HTTP GET after three 503s, in memory"),
		httpJob{method: "GET", loopback: true}.row("HTTP GET, on loopback"),
		httpJob{method: "GET", loopback: true, http2: true}.row("HTTP GET, on loopback over HTTP/2"),
		httpJob{method: "POST", body: make([]byte, 1<<10), loopback: true, http2: true}.row("HTTP POST of 1 KiB, on loopback over HTTP/2"),
	)
}

// fixedResponse returns the same response to every request.
type fixedResponse http.Response

func (c *fixedResponse) RoundTrip(*http.Request) (*http.Response, error) {
	return (*http.Response)(c), nil
}

// transportAlone leaves out http.Client, whose allocations vary by more than a
// transport adds.
func transportAlone() Row {
	j := httpJob{method: "GET"}
	alone := func(wrap func(http.RoundTripper) http.RoundTripper) job {
		return func(b *testing.B) func() {
			_, req := j.setUp(b)
			transport := wrap(&fixedResponse{StatusCode: http.StatusOK, Body: http.NoBody})
			return func() { closeResponse(transport.RoundTrip(req)) }
		}
	}
	return row("HTTP GET, the transport alone", newOurContender(alone(j.wrapOurs)), newContender(Floor, alone(newMinimalTransport)), newContender("retryablehttp", alone(retryablehttpTransport)))
}

// minimalTransport does the minimum that a transport with a budget must do. It times the attempt,
// and asks whether a POST gets a connection.
type minimalTransport struct{ base http.RoundTripper }

func newMinimalTransport(base http.RoundTripper) http.RoundTripper { return &minimalTransport{base} }

func (l *minimalTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	must(req.Context().Err())
	time.Since(epoch)
	if req.Method == http.MethodPost {
		var seen struct {
			httptrace.ClientTrace
			asked, connected atomic.Bool
		}
		seen.GetConn = func(string) { seen.asked.Store(true) }
		seen.GotConn = func(httptrace.GotConnInfo) { seen.connected.Store(true) }
		req = req.WithContext(httptrace.WithClientTrace(req.Context(), &seen.ClientTrace))
	}
	resp, err := l.base.RoundTrip(req)
	time.Since(epoch)
	return resp, err
}

func (j httpJob) row(name string) Row {
	through := func(wrap func(base http.RoundTripper) http.RoundTripper) job {
		return func(b *testing.B) func() {
			base, req := j.setUp(b)
			client := &http.Client{Transport: wrap(base)}
			return func() { closeResponse(client.Do(j.prepareRequest(req))) }
		}
	}
	everyTry := func(attemptCtx job) job {
		return func(b *testing.B) func() {
			once := attemptCtx(b)
			return func() {
				for range max(len(j.statuses), 1) {
					once()
				}
			}
		}
	}
	return row(name,
		newOurContender(through(j.wrapOurs)),
		newContender(Floor, everyTry(through(newMinimalTransport))),
		newContender("a bare client", everyTry(through(func(base http.RoundTripper) http.RoundTripper { return base }))),
		newContender("retryablehttp's Do", j.retryablehttp),
		newContender("retryablehttp", through(retryablehttpTransport)),
		newContender("failsafe-go", through(j.failsafe)),
	)
}

func (j httpJob) setUp(b *testing.B) (http.RoundTripper, *http.Request) {
	b.Helper()
	var base http.RoundTripper = &inMemory{statuses: j.statuses}
	url := "https://service.test/users/7"
	if j.loopback {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") }))
		server.EnableHTTP2 = j.http2
		if j.http2 {
			server.StartTLS()
		} else {
			server.Start()
		}
		b.Cleanup(server.Close)
		base, url = server.Client().Transport, server.URL
	}
	req, err := http.NewRequestWithContext(context.Background(), j.method, url, bytes.NewReader(j.body))
	must(err)
	if j.body == nil {
		req.Body, req.GetBody = nil, nil
	}
	return base, req
}

// prepareRequest returns req, ready to be sent.
func (j httpJob) prepareRequest(req *http.Request) *http.Request {
	if j.body != nil {
		req.Body, _ = req.GetBody()
	}
	return req
}

func closeResponse(resp *http.Response, err error) {
	must(err)
	if resp.Body != http.NoBody {
		mustSucceed(io.Copy(io.Discard, resp.Body))
	}
	must(resp.Body.Close())
}

func (j httpJob) wrapOurs(base http.RoundTripper) http.RoundTripper {
	t := &retryhttp.Transport{Base: base}
	if j.breaker {
		t.Breakers = new(retry.Group)
	}
	if j.statuses != nil {
		t.Policy.Schedule = retry.Constant(0).Limit(3)
		t.Policy.Budget = &retry.Budget{Ratio: 3} // or it would hold these retries back
	}
	return t
}

func (j httpJob) failsafe(base http.RoundTripper) http.RoundTripper {
	//nolint:bodyclose // a type argument, not a response
	policy := failsafehttp.NewRetryPolicyBuilder().WithMaxRetries(3).Build()
	if j.breaker {
		return failsafehttp.NewRoundTripper(base, policy, circuitbreaker.NewWithDefaults[*http.Response]()) //nolint:bodyclose // likewise
	}
	return failsafehttp.NewRoundTripper(base, policy)
}

func retryablehttpTransport(base http.RoundTripper) http.RoundTripper {
	return &retryablehttp.RoundTripper{Client: newRetryablehttp(base)}
}

// It has no breaker, so it goes without in those rows.
func newRetryablehttp(base http.RoundTripper) *retryablehttp.Client {
	c := retryablehttp.NewClient()
	c.HTTPClient, c.Logger = &http.Client{Transport: base}, nil
	c.Backoff = func(_, _ time.Duration, _ int, _ *http.Response) time.Duration { return 0 }
	return c
}

// retryablehttp is fastest through its own Do, with a request of its own type
// made once.
func (j httpJob) retryablehttp(b *testing.B) func() {
	b.Helper()
	base, req := j.setUp(b)
	c, own := newRetryablehttp(base), &retryablehttp.Request{Request: req}
	if j.body != nil {
		must(own.SetBody(j.body))
	}
	return func() { closeResponse(c.Do(own)) }
}

package retryhttp_test

import (
	"context"
	"io"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A replica serves one hedged attempt.
type replica struct {
	after  time.Duration
	status int
}

// A hedgeFixture is a hedging client that has learned that calls take 10ms.
type hedgeFixture struct {
	client        *http.Client
	replicas      []replica // for each attempt of the next request
	events        []retry.EventKind
	attemptCount  atomic.Int32
	canceledCount atomic.Int32
	open          atomic.Int32
}

func newHedgeFixture(t *testing.T, replicas ...replica) *hedgeFixture {
	t.Helper()
	r := &hedgeFixture{replicas: []replica{{10 * time.Millisecond, 200}, {10 * time.Millisecond, 200}}}
	r.client = &http.Client{Transport: &retryhttp.Transport{Base: &fakeBase{serve: r.serve}, Hedge: 0.05, Policy: retry.Policy{
		Schedule: retry.Steps(),
		OnEvent:  func(_ context.Context, e retry.Event) { r.events = append(r.events, e.Kind) },
	}}}
	for range 500 {
		require.NoError(t, sendRequest(r.client, newGetRequest(t.Context(), "http://a.test")).err)
	}
	time.Sleep(time.Second)
	r.replicas, r.events = replicas, nil
	r.attemptCount.Store(0)
	r.canceledCount.Store(0)
	t.Cleanup(func() {
		time.Sleep(time.Minute)
		assert.Zero(t, r.open.Load(), "open bodies")
	})
	return r
}

// serve responds with the request's body, even if the attempt has been canceled.
func (r *hedgeFixture) serve(_ int, req *http.Request) (*http.Response, error) {
	r.attemptCount.Add(1)
	replica := r.replicas[retryhttp.Attempt(req)-1]
	var sent []byte
	if req.Body != nil {
		sent, _ = io.ReadAll(req.Body)
	}
	time.Sleep(replica.after)
	if req.Context().Err() != nil {
		r.canceledCount.Add(1)
	}
	r.open.Add(1)
	resp := newResponse(replica.status)
	resp.Body = &trackedBody{Reader: &contextReader{req.Context(), strings.NewReader("echo:" + string(sent))}, closer: http.NoBody, open: &r.open}
	return resp, nil
}

// A contextReader fails once its context has ended, as a real body does.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r *contextReader) Read(p []byte) (int, error) {
	time.Sleep(time.Microsecond)
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

func (r *hedgeFixture) send(t *testing.T, method string) result {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, "http://a.test", strings.NewReader("x"))
	require.NoError(t, err)
	return sendRequest(r.client, req)
}

func TestHedge_SlowRequestIsHedged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 200}, replica{10 * time.Millisecond, 201})
		startTime := time.Now()
		assert.Equal(t, result{201, "echo:x", nil}, r.send(t, "PUT"))
		assert.Less(t, time.Since(startTime), 50*time.Millisecond)
		assert.Equal(t, []retry.EventKind{retry.Hedged, retry.HedgeWon}, r.events)
		time.Sleep(time.Second)
		assert.EqualValues(t, 1, r.canceledCount.Load())
	})
}

func TestHedge_SkipsPost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 200})
		assert.Equal(t, result{200, "echo:x", nil}, r.send(t, "POST"))
		assert.EqualValues(t, 1, r.attemptCount.Load())
	})
}

func TestHedge_SkipsUpgrade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 200})
		req := newGetRequest(t.Context(), "http://a.test")
		req.Header.Set("Upgrade", "websocket")
		assert.Equal(t, 200, sendRequest(r.client, req).status)
		assert.EqualValues(t, 1, r.attemptCount.Load())
	})
}

func TestHedge_FailureWaitsForPendingSuccess(t *testing.T) {
	for _, status := range []int{503, 501, 429, 409, 412, 404} {
		synctest.Test(t, func(t *testing.T) {
			r := newHedgeFixture(t, replica{time.Second, 200}, replica{time.Millisecond, status})
			assert.Equal(t, result{200, "echo:x", nil}, r.send(t, "DELETE"), status)
			assert.EqualValues(t, 2, r.attemptCount.Load())
		})
	}
}

func TestHedge_DeclinedWriteWaitsForPendingSuccess(t *testing.T) {
	for _, status := range []int{400, 403, 404, 422} {
		for method, expectedStatus := range map[string]int{"PUT": 200, "GET": status} {
			synctest.Test(t, func(t *testing.T) {
				r := newHedgeFixture(t, replica{time.Second, 200}, replica{time.Millisecond, status})
				assert.Equal(t, result{expectedStatus, "echo:x", nil}, r.send(t, method), method)
			})
		}
	}
}

func TestHedge_TwoFailuresReturnReadableResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 500}, replica{time.Millisecond, 500})
		assert.Equal(t, result{500, "echo:x", nil}, r.send(t, "GET"))
	})
}

func TestHedge_ConflictBetweenAttemptsIsError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 412}, replica{time.Millisecond, 502})
		require.ErrorIs(t, r.send(t, "PUT").err, retryhttp.StatusError{Method: "PUT", Code: 412})
	})
}

func TestHedge_ConflictInBothAttemptsIsResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 412}, replica{time.Millisecond, 412})
		assert.Equal(t, result{412, "echo:x", nil}, r.send(t, "PUT"))
	})
}

func TestHedge_CancellationReturnsImmediately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newHedgeFixture(t, replica{time.Second, 200}, replica{time.Second, 200})
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		startTime := time.Now()
		require.ErrorIs(t, sendRequest(r.client, newGetRequest(ctx, "http://a.test")).err, context.DeadlineExceeded)
		assert.Equal(t, 100*time.Millisecond, time.Since(startTime))
	})
}

func TestHedge_LeaksNoBodyOrConnection(t *testing.T) {
	large := strings.Repeat("x", 200<<10)
	forEachProtocol(t, "one request in 20 is slow", func(n int, w http.ResponseWriter, r *http.Request) {
		if n%20 == 0 {
			select {
			case <-r.Context().Done():
			case <-time.After(100 * time.Millisecond):
			}
		}
		writeAndFlush(w, large)
	}, func(t *testing.T, s *testServer) {
		s.Hedge = 0.2
		req := s.newRequest("GET", nil)
		for range 100 {
			requireResult(t, result{200, large, nil}, s.send(req))
			req.Header.Set("Reused", "once the body is closed")
		}
		assert.Eventually(t, func() bool { return s.openBodyCount.Load() == 0 }, time.Minute, time.Millisecond)
	})
}

func TestHedge_BodyIsReadableAfterGarbageCollection(t *testing.T) {
	forEachProtocol(t, "", func(_ int, w http.ResponseWriter, _ *http.Request) {
		writeAndFlush(w, "slow")
		time.Sleep(time.Second)
		writeAndFlush(w, "ly")
	}, func(t *testing.T, s *testServer) {
		s.Hedge, s.Policy.AttemptTimeout = 0.05, time.Minute
		resp, err := s.newClient().Do(s.newRequest("GET", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		runtime.GC()
		runtime.GC()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "slowly", string(body))
	})
}

package retryhttp_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func TestConflict_KeyedPostIsRetriedWhileInProgress(t *testing.T) {
	forEachProtocol(t, "dropped, then 409 twice", respondWith(0, 409, 409, 201), func(t *testing.T, s *testServer) {
		s.Policy.Schedule = retry.Constant(time.Millisecond).Limit(5)
		req := s.newRequest("POST", strings.NewReader("order"))
		req.Header.Set("Idempotency-Key", "k1")
		assert.Equal(t, result{201, "echo:order", nil}, s.send(req))
	})
}

func TestConflict_PossiblyCausedByEarlierAttemptIsError(t *testing.T) {
	for _, c := range []struct {
		method, key  string
		statuses     []int
		requestCount int
	}{
		{"POST", "k1", []int{504, 409}, 3},
		{"PUT", "", []int{0, 412}, 2}, {"PUT", "", []int{502, 409}, 2}, {"DELETE", "", []int{500, 429, 412}, 3},
		{"PUT", "", []int{0, 423}, 2}, {"MKCOL", "", []int{0, 405}, 2}, {"MOVE", "", []int{0, 404}, 2},
	} {
		forEachProtocol(t, fmt.Sprint(c), respondWith(c.statuses...), func(t *testing.T, s *testServer) {
			req := s.newRequest(c.method, strings.NewReader("x"))
			if c.key != "" {
				req.Header.Set("Idempotency-Key", c.key)
			}
			err := s.send(req).err
			require.ErrorIs(t, err, retryhttp.StatusError{Method: c.method, Code: c.statuses[len(c.statuses)-1]})
			require.ErrorContains(t, err, "an earlier attempt")
			assert.False(t, retry.IsPermanent(err))
			assert.Equal(t, retry.GaveUp, s.lastEvent().Kind)
			assert.EqualValues(t, c.requestCount, s.requestCount.Load())
		})
	}
	forEachProtocol(t, "when net/http made the earlier send", respondWith(200, 0, 409, 201), func(t *testing.T, s *testServer) {
		require.NoError(t, s.sendGet().err)
		req := s.newRequest("POST", strings.NewReader("order"))
		req.Header.Set("Idempotency-Key", "k1")
		assert.Equal(t, 201, s.send(req).status)
	})
}

func TestConflict_AnyKindOfKeyIsRetriedWhileInProgress(t *testing.T) {
	forEachProtocol(t, "a key that Base may add", respondWith(504, 409, 201), func(t *testing.T, s *testServer) {
		req := s.newRequest("POST", strings.NewReader("order"))
		req.Header["Idempotency-Key"] = nil
		assert.Equal(t, result{201, "echo:order", nil}, s.send(req))
	})
	forEachProtocol(t, "a key that only Idempotent knows", respondWith(504, 409, 201), func(t *testing.T, s *testServer) {
		s.Idempotent = func(req *http.Request) bool { return req.Header.Get("Paypal-Request-Id") != "" }
		req := s.newRequest("POST", strings.NewReader("order"))
		req.Header.Set("Paypal-Request-Id", "k1")
		assert.Equal(t, result{201, "echo:order", nil}, s.send(req))
	})
}

func TestConflict_NotCausedByEarlierAttemptIsResponse(t *testing.T) {
	for _, c := range []struct {
		method   string
		statuses []int
	}{{"PUT", []int{409}}, {"PUT", []int{429, 412}}, {"PUT", []int{408, 409}}, {"GET", []int{503, 412}}} {
		forEachProtocol(t, fmt.Sprint(c), respondWith(c.statuses...), func(t *testing.T, s *testServer) {
			req := s.newRequest(c.method, nil)
			req.Header.Set("Idempotency-Key", "k1")
			assert.Equal(t, result{c.statuses[len(c.statuses)-1], "echo:", nil}, s.send(req))
			assert.EqualValues(t, len(c.statuses), s.requestCount.Load())
		})
	}
	forEachProtocol(t, "after an attempt that was never sent", respondWith(409), func(t *testing.T, s *testServer) {
		dialer := newFaultyDialer(s.getBase())
		dialer.refusalCount.Store(1)
		assert.Equal(t, 409, s.send(s.newRequest("PUT", nil)).status)
	})
}

func TestConflict_RepeatedDeleteReturns404(t *testing.T) {
	forEachProtocol(t, "dropped, then 404", respondWith(0, 404), func(t *testing.T, s *testServer) {
		assert.Equal(t, 404, s.send(s.newRequest("DELETE", nil)).status)
		assert.Equal(t, retry.GaveUp, s.lastEvent().Kind)
		status, _ := errors.AsType[retryhttp.StatusError](s.lastEvent().Err)
		assert.Equal(t, 404, status.Code)
	})
}

func newKeyedPost(s *testServer) *http.Request {
	req := s.newRequest("POST", strings.NewReader("order"))
	req.Header.Set("Idempotency-Key", "k1")
	return req
}

func TestConflict_AfterServiceResponseIsReturned(t *testing.T) {
	for _, status := range []int{500, 503, 429} {
		forEachProtocol(t, fmt.Sprint(status), respondWith(status, 409), func(t *testing.T, s *testServer) {
			assert.Equal(t, result{409, "echo:order", nil}, s.send(newKeyedPost(s)))
			assert.EqualValues(t, 2, s.requestCount.Load())
		})
	}
}

func TestConflict_ShouldRetryFalseIsReturned(t *testing.T) {
	for _, name := range []string{"Stripe-Should-Retry", "X-Should-Retry"} {
		forEachProtocol(t, name, func(n int, w http.ResponseWriter, r *http.Request) {
			if n > 1 {
				w.Header().Set(name, "false")
			}
			respondWith(504, 409)(n, w, r)
		}, func(t *testing.T, s *testServer) {
			assert.Equal(t, result{409, "echo:order", nil}, s.send(newKeyedPost(s)))
			assert.EqualValues(t, 2, s.requestCount.Load())
		})
	}
}

func TestConflictError_HasStatusHeadersAndBody(t *testing.T) {
	text := strings.Repeat("x", 100<<10)
	for method, status := range map[string]int{"POST": 409, "PUT": 412} {
		forEachProtocol(t, method, func(n int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Etag", `"v2"`)
			respondWith(0, status)(n, w, r)
		}, func(t *testing.T, s *testServer) {
			req := s.newRequest(method, strings.NewReader(text))
			req.Header.Set("Idempotency-Key", "k1")
			err := s.send(req).err
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
			require.ErrorIs(t, err, retryhttp.StatusError{Method: method, Code: status})

			conflict, ok := errors.AsType[*retryhttp.ConflictError](err)
			require.True(t, ok)
			assert.Equal(t, `"v2"`, conflict.Response.Header.Get("Etag"))
			body, err := io.ReadAll(conflict.Response.Body)
			requireResult(t, result{status, "echo:" + text, nil}, result{conflict.Response.StatusCode, string(body), err})
		})
	}
}

//go:build integration

package sdk

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// startGateway puts an httputil.ReverseProxy in front of s. Its Close waits for the handlers.
func (s *proxiedServer) startGateway() *httptest.Server {
	s.t.Helper()
	target, err := url.Parse(s.url)
	require.NoError(s.t, err)
	gateway := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }, Transport: s.transport, ErrorLog: log.New(io.Discard, "", 0),
	})
	s.t.Cleanup(gateway.Close)
	return gateway
}

// sendRequest returns the response's body. The client has no retries.
func sendRequest(t *testing.T, gateway *httptest.Server, method string, body []byte) ([]byte, error) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, gateway.URL, bytes.NewReader(body))
	require.NoError(t, err)
	resp, err := gateway.Client().Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(resp.Body)
}

func TestReverseProxy_ResendsPostAfterRefusedConnection(t *testing.T) {
	content := newAsset()
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	}, func(t *testing.T, s *proxiedServer) {
		s.stopUntilRetry()
		actual, err := sendRequest(t, s.startGateway(), http.MethodPost, content)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(content, actual))
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestReverseProxy_ResumesTruncatedDownload(t *testing.T) {
	content := newAsset()
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `"asset-1"`)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	}, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(900_000)
		actual, err := sendRequest(t, s.startGateway(), http.MethodGet, nil)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(content, actual))
	})
}

func TestReverseProxy_AbortedStreamsOpenBreaker(t *testing.T) {
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, "data: 1\n\n")
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}, func(t *testing.T, s *proxiedServer) {
		breaker, gateway := new(retry.Breaker), s.startGateway()
		s.transport.Policy.Breaker = breaker
		for range 50 {
			_, _ = sendRequest(t, gateway, http.MethodPost, []byte("prompt"))
		}
		gateway.Close()
		assert.Equal(t, retry.Open, breaker.State())
		assert.EqualValues(t, s.requestCount.Load(), s.countEvents(retry.BodyFailed))
	})
}

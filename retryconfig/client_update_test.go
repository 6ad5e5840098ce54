package retryconfig_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp"
)

func TestHTTPClient_HedgeFollowsUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attemptCount atomic.Int32
		server := httptest.NewTestServer(t, http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
			latency := time.Millisecond
			if attemptCount.Add(1) == 1 && req.URL.Path == "/slow" {
				latency = time.Second
			}
			time.Sleep(latency)
		}))
		r := loadRegistry(t, "{}")
		client := &http.Client{Transport: &retryhttp.Transport{Base: server.Client().Transport, PolicyFor: r.Policy}}
		countSlowAttempts := func(settings string) int32 {
			updateRegistry(t, r, settings)
			for _, path := range append(slices.Repeat([]string{"/"}, 200), "/slow") {
				attemptCount.Store(0)
				require.NoError(t, fetchURL(t, client, "http://api.test"+path))
			}
			return attemptCount.Load()
		}
		assert.EqualValues(t, 1, countSlowAttempts("{}"))
		assert.EqualValues(t, 2, countSlowAttempts("services: {http://api.test: {hedge: 0.05}}"))
		assert.EqualValues(t, 1, countSlowAttempts("services: {http://api.test: {hedge: 0}}"))
	})
}

// fetchURL gets url, and reads the whole body.
func fetchURL(t *testing.T, client *http.Client, url string) error {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}

func TestHTTPClient_StallTimeoutFollowsUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Content-Length", "2")
			_, _ = io.WriteString(w, "a")
			_ = http.NewResponseController(w).Flush()
			select {
			case <-time.After(10 * time.Minute):
				_, _ = io.WriteString(w, "b")
			case <-req.Context().Done():
			}
		}))
		r := loadRegistry(t, "services: {http://api.test: {schedule: [], stall_timeout: 5s}}")
		client := &http.Client{Transport: &retryhttp.Transport{Base: server.Client().Transport, PolicyFor: r.Policy}}
		start := time.Now()
		require.ErrorContains(t, fetchURL(t, client, "http://api.test"), "StallTimeout")
		assert.InDelta(t, 5, time.Since(start).Seconds(), 1)

		updateRegistry(t, r, "services: {http://api.test: {schedule: [], stall_timeout: off}}")
		require.NoError(t, fetchURL(t, client, "http://api.test"))
	})
}

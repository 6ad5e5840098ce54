package recipes

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp"
)

const apiURL = "http://api.test"

// A fakeNetwork responds to every request from a handler, one at a time and with no socket.
type fakeNetwork struct {
	mu      sync.Mutex
	handler http.HandlerFunc
}

func (n *fakeNetwork) RoundTrip(req *http.Request) (*http.Response, error) {
	time.Sleep(10 * time.Millisecond)
	n.mu.Lock()
	defer n.mu.Unlock()
	recorder := httptest.NewRecorder()
	n.handler(recorder, req)
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

// serveRequests replaces the network with handler, for the rest of the test.
func serveRequests(t *testing.T, handler http.HandlerFunc) {
	original := http.DefaultTransport
	http.DefaultTransport = &fakeNetwork{handler: handler}
	t.Cleanup(func() { http.DefaultTransport = original })
}

// serveStatuses responds with each status in order, and then repeats the last.
func serveStatuses(t *testing.T, statuses ...int) (requestCount *int) {
	requestCount = new(int)
	serveRequests(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(statuses[min(*requestCount, len(statuses)-1)])
		*requestCount++
	})
	return requestCount
}

func TestSubmitAll_SubmitsEachDocumentOnceUnderRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const perSecond = 20
		accepted, countBySecond, throttledCount := map[string]int{}, map[int64]int{}, 0
		serveRequests(t, func(w http.ResponseWriter, req *http.Request) {
			second := time.Now().Unix()
			if countBySecond[second] == perSecond {
				throttledCount++
				w.WriteHeader(http.StatusTooManyRequests)
				return
			}
			countBySecond[second]++
			body, _ := io.ReadAll(req.Body)
			accepted[string(body)]++
		})
		var documents [][]byte
		expected := map[string]int{}
		for i := range 1000 {
			documents = append(documents, []byte(strconv.Itoa(i)))
			expected[strconv.Itoa(i)] = 1
		}
		require.NoError(t, submitAll(t.Context(), apiURL, documents))
		assert.Equal(t, expected, accepted)
		assert.Less(t, throttledCount, len(documents)/2)
	})
}

func TestOverloadClient_ResendsPostOnlyIfUnprocessed(t *testing.T) {
	for status, expectedCount := range map[int]int{529: 3, 429: 3, 400: 2, 409: 2, 500: 2, 503: 2, 504: 2} {
		synctest.Test(t, func(t *testing.T) {
			requestCount := serveStatuses(t, 529, status, http.StatusOK)
			err := submitDocument(t.Context(), newOverloadClient(), apiURL, []byte("prompt"))
			assert.Equal(t, expectedCount, *requestCount, "status %d", status)
			if expectedCount == 3 {
				require.NoError(t, err)
			} else {
				require.EqualError(t, err, fmt.Sprint("submit: status ", status))
			}
		})
	}
}

func TestBodySignals_DecideRetryOfPost(t *testing.T) {
	const (
		notRetried     = -1
		retryInfo      = `{"error": {"details": [{"violations": []}, {"retryDelay": "37.5s"}]}}`
		secondaryLimit = `{"message": "You have exceeded a secondary rate limit."}`
	)
	for name, c := range map[string]struct {
		client        *http.Client
		status        int
		retryAfter    string
		body          string
		expectedDelay time.Duration
	}{
		"exhausted quota":             {newQuotaClient(), 429, "", `{"error": {"type": "insufficient_quota"}}`, notRetried},
		"rate limit":                  {newQuotaClient(), 429, "3", `{"error": {"type": "tokens"}}`, 3 * time.Second},
		"rate limit from a proxy":     {newQuotaClient(), 429, "3", `<html>`, 3 * time.Second},
		"retryDelay":                  {newRetryDelayClient(), 429, "", retryInfo, 37500 * time.Millisecond},
		"retryDelay on 409":           {newRetryDelayClient(), 409, "", retryInfo, notRetried},
		"no retryDelay":               {newRetryDelayClient(), 429, "3", `<html>`, 3 * time.Second},
		"secondary limit":             {newGitHubClient(), 403, "", secondaryLimit, time.Minute},
		"secondary limit with header": {newGitHubClient(), 403, "3", secondaryLimit, 3 * time.Second},
		"permission denied":           {newGitHubClient(), 403, "", `{"message": "Forbidden"}`, notRetried},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var requestTimes []time.Time
				serveRequests(t, func(w http.ResponseWriter, _ *http.Request) {
					if requestTimes = append(requestTimes, time.Now()); len(requestTimes) == 1 {
						w.Header().Set("Retry-After", c.retryAfter)
						w.WriteHeader(c.status)
						_, _ = io.WriteString(w, c.body)
					}
				})
				req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, apiURL, strings.NewReader("prompt"))
				require.NoError(t, err)
				resp, err := c.client.Do(req)
				require.NoError(t, err)
				defer resp.Body.Close()
				if c.expectedDelay == notRetried {
					body, err := io.ReadAll(resp.Body)
					require.NoError(t, err)
					assert.Equal(t, c.body, string(body))
					assert.Len(t, requestTimes, 1)
					return
				}
				require.Len(t, requestTimes, 2)
				earliest := requestTimes[0].Add(c.expectedDelay)
				assert.WithinRange(t, requestTimes[1], earliest, earliest.Add(c.expectedDelay/8))
			})
		})
	}
}

// serveStreams gives watchClient an in-memory server, for the rest of the test.
func serveStreams(t *testing.T, handler http.HandlerFunc) {
	original := watchClient.Transport.(*retryhttp.Transport)
	watchClient.Transport = &retryhttp.Transport{
		Base: httptest.NewTestServer(t, handler).Client().Transport, Policy: original.Policy, StallTimeout: original.StallTimeout,
	}
	t.Cleanup(func() { watchClient.Transport = original })
}

func TestWatchStream_ReconnectsUntilRejected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var streamStarts []time.Time
		serveStreams(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case time.Since(start) < time.Hour:
				w.Header().Set("Retry-After", "600")
				w.WriteHeader(http.StatusServiceUnavailable)
			case len(streamStarts) < 3:
				streamStarts = append(streamStarts, time.Now())
				_, _ = fmt.Fprintf(w, "event %d\nincomplete line", len(streamStarts))
				w.(http.Flusher).Flush()
				<-r.Context().Done() // a stall
			default:
				w.WriteHeader(http.StatusForbidden)
			}
		})
		var lines strings.Builder
		err := watchStream(t.Context(), apiURL, func(line string) { lines.WriteString(line) })
		require.EqualError(t, err, "watch: status 403")
		assert.Equal(t, "event 1\nevent 2\nevent 3\n", lines.String())
		assert.Less(t, streamStarts[2].Sub(streamStarts[0]), 4*time.Minute+time.Second, "progress restarts the schedule")
	})
}

func TestWatchStream_BacksOffIfStreamClosesAtOnce(t *testing.T) {
	for _, body := range []string{"", "event: error\ndata: overloaded\n\n", "data: snapshot\n\n"} {
		synctest.Test(t, func(t *testing.T) {
			var requestCount atomic.Int32
			serveStreams(t, func(w http.ResponseWriter, _ *http.Request) {
				requestCount.Add(1)
				_, _ = io.WriteString(w, body)
			})
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(10*time.Minute, cancel)
			require.ErrorIs(t, watchStream(ctx, apiURL, func(string) {}), context.Canceled)
			assert.InDelta(t, 20, requestCount.Load(), 4)
		})
	}
}

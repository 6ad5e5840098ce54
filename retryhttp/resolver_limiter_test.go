package retryhttp_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A meteredBase records the requests and the peak concurrency of each host.
type meteredBase struct {
	respond func(host string) (time.Duration, int)

	mu                           sync.Mutex
	active, peaks, requestCounts map[string]int
}

func newMeteredBase(respond func(host string) (latency time.Duration, status int)) *meteredBase {
	return &meteredBase{respond: respond, active: map[string]int{}, peaks: map[string]int{}, requestCounts: map[string]int{}}
}

func (b *meteredBase) addActive(host string, delta int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.active[host] += delta
	b.requestCounts[host] += max(delta, 0)
	b.peaks[host] = max(b.peaks[host], b.active[host])
}

func (b *meteredBase) RoundTrip(req *http.Request) (*http.Response, error) {
	b.addActive(req.URL.Host, 1)
	defer b.addActive(req.URL.Host, -1)
	latency, status := b.respond(req.URL.Host)
	select {
	case <-time.After(latency):
		return &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("body")), Request: req}, nil
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
}

func newBulkheadTransport(base http.RoundTripper, size int) *retryhttp.Transport {
	return &retryhttp.Transport{
		Base: base, Resolver: retryhttp.NewStaticResolver("api.test", "http://a.test", "http://b.test"),
		Policy: retry.Policy{Limiter: &retry.Limiter{Min: size, Max: size}},
	}
}

// getLimitedStatus sends a GET, and returns its status.
func getLimitedStatus(ctx context.Context, transport http.RoundTripper, host string) (int, error) {
	resp, err := transport.RoundTrip(newGetRequest(ctx, "http://"+host))
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

// startLimitedCalls starts count calls that must succeed, and returns once all are blocked.
func startLimitedCalls(t *testing.T, transport http.RoundTripper, host string, count int) *sync.WaitGroup {
	t.Helper()
	var wg sync.WaitGroup
	for range count {
		wg.Go(func() {
			status, err := getLimitedStatus(t.Context(), transport, host)
			assert.Equal(t, http.StatusOK, status, "error: %v", err)
		})
	}
	synctest.Wait()
	return &wg
}

func respondAfterSecond(string) (time.Duration, int) { return time.Second, http.StatusOK }

func TestLimiter_AppliesToEachEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newMeteredBase(func(host string) (time.Duration, int) {
			return map[string]time.Duration{"a.test": time.Second, "b.test": 3 * time.Second}[host], http.StatusOK
		})
		transport := newBulkheadTransport(base, 2)
		transport.Policy.AttemptTimeout, transport.Policy.MaxElapsed = 4*time.Second, time.Second
		start := time.Now()
		calls := startLimitedCalls(t, transport, "api.test", 24)
		assert.Equal(t, retry.LimiterStats{Limit: 4, InFlight: 4, Queued: 20}, transport.Policy.Limiter.Stats())
		calls.Wait()
		assert.Equal(t, map[string]int{"a.test": 2, "b.test": 2}, base.peaks)
		assert.Equal(t, map[string]int{"a.test": 18, "b.test": 6}, base.requestCounts)
		assert.Equal(t, 9*time.Second, time.Since(start), "no slot is idle while a call waits")
	})
}

func TestLimiter_AppliesToHostWithoutEndpoints(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newMeteredBase(respondAfterSecond)
		startLimitedCalls(t, newBulkheadTransport(base, 2), "other.test", 10).Wait()
		assert.Equal(t, map[string]int{"other.test": 2}, base.peaks)
	})
}

func TestLimiter_QueueAvoidsEjectedEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newMeteredBase(func(host string) (time.Duration, int) {
			if host == "a.test" {
				return time.Millisecond, http.StatusInternalServerError
			}
			return 100 * time.Millisecond, http.StatusOK
		})
		startLimitedCalls(t, newBulkheadTransport(base, 2), "api.test", 200).Wait()
		assert.Less(t, base.requestCounts["a.test"], 15)
	})
}

func TestLimiter_RejectsQueuedRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := newBulkheadTransport(newMeteredBase(respondAfterSecond), 1)
		calls := startLimitedCalls(t, transport, "api.test", 2)
		var events []retry.EventKind
		policy := transport.Policy
		policy.MaxQueueWait = 300 * time.Millisecond
		policy.OnEvent = func(_ context.Context, e retry.Event) { events = append(events, e.Kind) }

		_, err := getLimitedStatus(retryhttp.WithPolicy(t.Context(), policy), transport, "api.test")
		require.ErrorIs(t, err, retry.ErrNotAdmitted)
		require.ErrorContains(t, err, "the limiter (limit 2, 0 other attempts queued) cannot admit the attempt within MaxQueueWait; it waited 300ms")
		var runErr *retry.Error
		require.ErrorAs(t, err, &runErr)
		assert.Zero(t, runErr.Attempts)
		assert.Equal(t, []retry.EventKind{retry.LimiterStarted, retry.LimiterWaited, retry.GaveUp}, events)
		calls.Wait()
	})
}

func TestLimiter_RejectedRetryReturnsLastResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		transport := newBulkheadTransport(newMeteredBase(func(string) (time.Duration, int) {
			if time.Since(start) == 0 {
				return 0, http.StatusServiceUnavailable
			}
			return time.Minute, http.StatusOK
		}), 1)
		transport.Policy.Schedule, transport.Policy.MaxQueueWait = retry.Constant(time.Second).Limit(3), -1
		var wg sync.WaitGroup
		wg.Go(func() {
			status, err := getLimitedStatus(t.Context(), transport, "api.test")
			assert.Equal(t, http.StatusServiceUnavailable, status, "error: %v", err)
		})
		time.Sleep(time.Millisecond)
		startLimitedCalls(t, transport, "api.test", 2).Wait()
		wg.Wait()
	})
}

func TestLimiter_HedgingStaysWithinEndpointLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		latency := 10 * time.Millisecond
		base := newMeteredBase(func(string) (time.Duration, int) { return latency, http.StatusOK })
		transport := newBulkheadTransport(base, 1)
		transport.Hedge = 1
		for range 50 {
			startLimitedCalls(t, transport, "api.test", 1).Wait()
		}
		latency = time.Second
		startLimitedCalls(t, transport, "api.test", 6).Wait()
		synctest.Wait()
		assert.Equal(t, map[string]int{"a.test": 1, "b.test": 1}, base.peaks)
		assert.Equal(t, retry.LimiterStats{Limit: 2}, transport.Policy.Limiter.Stats())
	})
}

package retryotel_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func TestHook_CountsBudgetWaitTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		p := retry.Policy{Name: "api", Schedule: retry.Constant(0), MaxElapsed: 10 * time.Second, Budget: new(retry.Budget), OnEvent: hook}
		start := time.Now()
		require.Error(t, retry.Run(t.Context(), p, fail))
		require.Greater(t, time.Since(start), time.Second)
		assert.InDelta(t, time.Since(start).Seconds(), readMetrics()["retry.budget.wait.time api"], 0.001)
	})
}

// An unavailableService responds 503 to every request.
type unavailableService struct{ requestCount atomic.Int32 }

func (s *unavailableService) RoundTrip(*http.Request) (*http.Response, error) {
	s.requestCount.Add(1)
	return &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}, nil
}

// During an outage, the budget stops most of the retries that are scheduled.
func TestHook_CountsOnlyRetriesThatAreSent(t *testing.T) {
	const callsPerSecond, callCount = 200, 200 * 60
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		const delay = 125 * time.Millisecond
		service := new(unavailableService)
		transport := &retryhttp.Transport{Base: service, Policy: retry.Policy{Name: "api", Schedule: retry.Constant(delay).Limit(9), OnEvent: hook}}
		spans := tracetest.NewSpanRecorder()
		tracer := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("")
		var wg sync.WaitGroup
		for range callCount {
			wg.Go(func() {
				ctx, span := tracer.Start(t.Context(), "call")
				defer span.End()
				ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
				defer cancel()
				req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test", nil)
				if resp, err := transport.RoundTrip(req); err == nil {
					assert.NoError(t, resp.Body.Close())
				}
			})
			time.Sleep(time.Second / callsPerSecond)
		}
		wg.Wait()

		retryCount := float64(service.requestCount.Load() - callCount)
		require.Less(t, retryCount, callCount/2.0)
		metrics := readMetrics()
		assert.InDelta(t, retryCount, metrics["retry.retries api"], 0)
		assert.InDelta(t, retryCount*delay.Seconds(), metrics["retry.wait.time api"], 0)
		spanEventCount := 0
		for _, span := range spans.Ended() {
			spanEventCount += len(span.Events())
		}
		assert.InDelta(t, retryCount, spanEventCount, 0)
		t.Logf("%d calls sent %v retries", callCount, retryCount)
	})
}

func TestHook_CountsHedgesAndWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		hedger := &retry.Hedger{Name: "api", OnEvent: hook}
		// runHedgedCall makes a call whose attempts have these latencies.
		runHedgedCall := func(latencies ...time.Duration) {
			var attemptCount atomic.Int32
			_, err := retry.Hedge(hedger, func(ctx context.Context) (struct{}, error) {
				select {
				case <-time.After(latencies[attemptCount.Add(1)-1]):
				case <-ctx.Done():
				}
				return struct{}{}, ctx.Err()
			}, nil)(t.Context())
			require.NoError(t, err)
		}
		for range 200 {
			runHedgedCall(time.Millisecond)
		}
		runHedgedCall(time.Second, time.Millisecond)
		runHedgedCall(time.Second, time.Minute)
		assert.Equal(t, series{"retry.hedges api": 2, "retry.hedge.wins api": 1}, readMetrics())
	})
}

func TestHook_CountsEndpointEjectionsAndRecoveries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		balancer := &retry.Balancer[string]{Name: "replicas", OnEvent: hook}
		balancer.SetEndpoints("a", "b")
		failingEndpoint := "b"
		op := balancer.RouteOp(func(_ context.Context, endpoint string) (string, error) {
			if endpoint == failingEndpoint {
				return "", errSecret
			}
			return endpoint, nil
		})
		runCalls := func() {
			for range 1000 {
				_, err := retry.Do(t.Context(), retry.Policy{}, op)
				require.NoError(t, err)
				time.Sleep(100 * time.Millisecond)
			}
		}
		runCalls()
		assert.Equal(t, series{"retry.balancer.ejections replicas": 1}, readMetrics())
		failingEndpoint = ""
		runCalls()
		assert.Equal(t, series{"retry.balancer.ejections replicas": 1, "retry.balancer.recoveries replicas": 1}, readMetrics())
	})
}

func TestHook_CountsResumedBodies(t *testing.T) {
	const content = "the whole body"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"1"`)
		if r.Header.Get("Range") != "" {
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
			return
		}
		w.Header().Set("Content-Length", "14")
		_, _ = io.WriteString(w, content[:4])
	}))
	defer server.Close()
	hook, readMetrics := newMeteredHook(t)
	client := &http.Client{Transport: &retryhttp.Transport{Base: server.Client().Transport, Policy: retry.Policy{Name: "files", OnEvent: hook}}}

	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
	require.NoError(t, err)
	resp, err := client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.Equal(t, content, string(body))
	assert.Subset(t, readMetrics(), series{"retry.resumes files": 1})
}

package retryhttp_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// serveStall sends 4 of 10 bytes with this status, and then blocks.
func serveStall(status int) handler {
	return func(_ int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", "10")
		w.WriteHeader(status)
		writeAndFlush(w, "0123")
		<-r.Context().Done()
	}
}

func TestStallTimeout_DownloadResumesByDefault(t *testing.T) {
	content := string(newRandomBytes(1, 10_000))
	for name, etag := range map[string]string{"ETag": `"v1"`, "no validator": ""} {
		forEachProtocol(t, name, func(n int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Etag", etag)
			w.Header().Set("Content-Type", "text/csv")
			w.Header().Set("Content-Length", "10000")
			if n > 1 {
				writeAndFlush(w, content)
				return
			}
			writeAndFlush(w, content[:3000])
			<-r.Context().Done()
		}, func(t *testing.T, s *testServer) {
			s.Policy = retry.Policy{}
			start := time.Now()
			requireResult(t, result{200, content, nil}, s.sendGet())
			assert.InDelta(t, 60, time.Since(start).Seconds(), 1)
		})
	}
}

func TestStallTimeout_DeadConnectionIsReplaced(t *testing.T) {
	for _, protocol := range protocols {
		runInBubble(t, protocol, func(t *testing.T) {
			var s *testServer
			s = newTestServer(t, protocol, func(n int, w http.ResponseWriter, r *http.Request) {
				switch {
				case n == 1:
					serveStall(200)(n, w, r)
				case s.usedConnCount.Load() == 1:
					<-r.Context().Done()
				default:
					w.Header().Set("Content-Length", "10")
					w.WriteHeader(http.StatusOK)
					writeAndFlush(w, "0123456789")
				}
			})
			s.Policy = retry.Policy{}
			assert.Equal(t, result{200, "0123456789", nil}, s.sendGet())
		})
	}
}

func TestStallTimeout_Settings(t *testing.T) {
	const deadline = time.Hour
	for name, c := range map[string]struct{ transport, policy, expected time.Duration }{
		"default":         {0, 0, time.Minute},
		"transport":       {time.Second, 0, time.Second},
		"policy":          {-1, 2 * time.Second, 2 * time.Second},
		"off":             {-1, 0, deadline},
		"off in a policy": {time.Second, -1, deadline},
	} {
		forEachProtocol(t, name, serveStall(200), func(t *testing.T, s *testServer) {
			s.StallTimeout, s.Policy.Client.StallTimeout, s.Policy.AttemptTimeout = c.transport, c.policy, 5*time.Second
			ctx, cancel := context.WithTimeout(t.Context(), deadline)
			defer cancel()
			start := time.Now()
			actual := s.send(s.newRequest("POST", nil).WithContext(ctx))
			assert.Equal(t, "0123", actual.body)
			assert.Equal(t, c.expected, time.Since(start))
			assert.True(t, os.IsTimeout(actual.err))
			if c.expected == deadline {
				assert.Empty(t, s.events, "the caller's own deadline is no failure")
			} else {
				require.ErrorContains(t, actual.err, "StallTimeout")
				assert.Equal(t, []retry.EventKind{retry.BodyFailed}, getEventKinds(s.events))
			}
		})
	}
}

func TestBodyFailed_DeadlineCountsOnlyIfServerCausedIt(t *testing.T) {
	serveSteadily := func(_ int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", "10000")
		for r.Context().Err() == nil {
			writeAndFlush(w, "0")
			time.Sleep(70 * time.Millisecond)
		}
	}
	serveIdleStream := func(_ int, w http.ResponseWriter, r *http.Request) {
		writeAndFlush(w, "0")
		<-r.Context().Done()
		panic(http.ErrAbortHandler) // a last chunk could arrive before the client's error
	}
	for name, c := range map[string]struct {
		serve     handler
		timeout   time.Duration
		isFailure bool
	}{
		"stall":           {serveStall(200), 30 * time.Second, true},
		"stalled refetch": {serveStall(200), 90 * time.Second, true},
		"short deadline":  {serveStall(200), 50 * time.Millisecond, false},
		"steady download": {serveSteadily, 3 * time.Second, false},
		"idle stream":     {serveIdleStream, 30 * time.Second, false},
	} {
		forEachProtocol(t, name, c.serve, func(t *testing.T, s *testServer) {
			breaker := &retry.Breaker{Trip: retry.Consecutive(1)}
			s.Policy.Breaker = breaker
			actual := sendRequest(&http.Client{Transport: s.Transport, Timeout: c.timeout}, s.newRequest("GET", nil))
			assert.True(t, os.IsTimeout(actual.err), actual.err)
			assert.Equal(t, c.isFailure, slices.Contains(getEventKinds(s.events), retry.BodyFailed))
			assert.Equal(t, c.isFailure, breaker.State() == retry.Open)
			time.Sleep(time.Second) // the handler returns
		})
	}
}

func TestStallTimeout_LimitsPredicateThatReadsBody(t *testing.T) {
	forEachProtocol(t, "Retryable", serveStall(400), func(t *testing.T, s *testServer) {
		s.Retryable = func(resp *http.Response, err error) bool {
			if err == nil {
				_, _ = io.ReadAll(resp.Body)
			}
			return false
		}
		start := time.Now()
		actual := s.sendGet()
		require.ErrorContains(t, actual.err, "StallTimeout")
		assert.Equal(t, "0123", actual.body)
		assert.Equal(t, time.Minute, time.Since(start))
	})
}

func TestBodyFailed_AbortedBodiesOpenDefaultBreaker(t *testing.T) {
	abortBody := func(_ int, w http.ResponseWriter, _ *http.Request) {
		writeAndFlush(w, "data: 1\n\n")
		panic(http.ErrAbortHandler)
	}
	for _, method := range []string{"GET", "POST"} {
		for _, isResumeDisabled := range []bool{false, true} {
			for _, workerCount := range []int{1, 10} {
				name := fmt.Sprintf("%s, DisableResume %v, %d workers", method, isResumeDisabled, workerCount)
				forEachProtocol(t, name, abortBody, func(t *testing.T, s *testServer) {
					var eventCount, failedBodyCount, rejectionCount atomic.Int32
					s.Breakers, s.DisableResume = new(retry.Group), isResumeDisabled
					s.Policy = retry.Policy{OnEvent: func(_ context.Context, e retry.Event) {
						if e.Kind == retry.BodyFailed {
							eventCount.Add(1)
						}
					}}
					var workers sync.WaitGroup
					for range workerCount {
						workers.Go(func() {
							for range 50 / workerCount {
								if actual := s.send(s.newRequest(method, nil)); actual.status == 200 {
									assert.Error(t, actual.err)
									failedBodyCount.Add(1)
								} else if assert.ErrorIs(t, actual.err, retry.ErrOpen) {
									rejectionCount.Add(1)
								}
							}
						})
					}
					workers.Wait()
					assert.Equal(t, failedBodyCount.Load(), eventCount.Load())
					assert.GreaterOrEqual(t, rejectionCount.Load(), int32(10))
				})
			}
		}
	}
}

func TestBodyFailed_IgnoresCloseCancellationAndIsFailure(t *testing.T) {
	for _, cause := range []string{"Close", "cancel", "IsFailure"} {
		forEachProtocol(t, cause, serveStall(200), func(t *testing.T, s *testServer) {
			s.Breakers, s.DisableResume = newBreakerGroup(1), true
			if cause == "IsFailure" {
				s.IsFailure = func(*http.Response, error) bool { return false }
			}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			resp, err := s.RoundTrip(s.newRequest("GET", nil).WithContext(ctx)) //nolint:bodyclose // it is deferred
			require.NoError(t, err)
			defer resp.Body.Close()
			time.AfterFunc(time.Second, map[string]func(){"Close": func() { resp.Body.Close() }, "cancel": cancel, "IsFailure": func() {}}[cause])
			_, err = io.ReadAll(resp.Body)
			require.Error(t, err)
			assert.Equal(t, cause == "IsFailure", len(s.events) == 1)
			assert.Equal(t, retry.Closed, s.Breakers.Get(s.server.URL).State())
		})
	}
}

func TestBodyFailed_OpenStreamDoesNotHoldHalfOpenBreaker(t *testing.T) {
	forEachProtocol(t, "event stream", func(n int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		writeAndFlush(w, "data: 1\n\n")
		if n == 1 {
			panic(http.ErrAbortHandler)
		}
		<-r.Context().Done()
	}, func(t *testing.T, s *testServer) {
		s.Breakers = newBreakerGroup(1)
		breaker := s.Breakers.Get(s.server.URL)
		require.Error(t, s.sendGet().err)
		require.Equal(t, retry.Open, breaker.State())

		time.Sleep(2 * time.Hour)
		for range 10 {
			resp, err := s.RoundTrip(s.newRequest("GET", nil))
			require.NoError(t, err)
			defer resp.Body.Close()
		}
		assert.Equal(t, retry.Closed, breaker.State())
	})
}

// If Close came first, net/http would drain the body, and stop the clock of a synctest bubble.
func TestStallTimeout_CancelsHedgedRefetchBeforeClose(t *testing.T) {
	forEachProtocol(t, "two stalls", func(n int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `W/"v1"`)
		writeAndFlush(w, "0123456789"[:min(4*n, 10)])
		if n <= 2 {
			<-r.Context().Done()
		}
	}, func(t *testing.T, s *testServer) {
		s.Policy, s.Hedge, s.StallTimeout = retry.Policy{}, 0.05, time.Minute
		s.Base = roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := s.getBase().RoundTrip(req)
			if err == nil {
				resp.Body = cancelCheckingBody{resp.Body, func() { assert.Error(t, req.Context().Err()) }}
			}
			return resp, err
		})
		assert.Equal(t, result{200, "0123456789", nil}, s.sendGet())
	})
}

type cancelCheckingBody struct {
	io.ReadCloser
	assertCanceled func()
}

func (b cancelCheckingBody) Close() error {
	b.assertCanceled()
	return b.ReadCloser.Close()
}

func TestResume_RefetchReleasesRetiredEndpoint(t *testing.T) {
	serve := func(n int, w http.ResponseWriter, _ *http.Request) {
		writeAndFlush(w, "0123")
		if n == 1 {
			panic(http.ErrAbortHandler)
		}
		writeAndFlush(w, "45")
		time.Sleep(10 * time.Second)
	}
	synctest.Test(t, func(t *testing.T) {
		var cleartextHTTP2 http.Protocols // an Addr can't use the test server's TLS dialer
		cleartextHTTP2.SetUnencryptedHTTP2(true)
		s := newUnstartedServer(t, "HTTP2", serve)
		s.server.Config.Protocols = &cleartextHTTP2
		s.connect()
		defer s.CloseIdleConnections()
		s.getBase().Protocols = &cleartextHTTP2
		endpoint := retryhttp.Endpoint{Addr: "old.test:80"}
		s.Base = s.getBase()
		s.Resolver = func(context.Context, *url.URL) ([]retryhttp.Endpoint, error) {
			return []retryhttp.Endpoint{endpoint}, nil
		}
		resp, err := s.RoundTrip(s.newRequest("GET", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		_, err = io.ReadFull(resp.Body, make([]byte, 6))
		require.NoError(t, err)

		endpoint.Addr = "new.test:80"
		time.AfterFunc(time.Second, func() { assert.Equal(t, result{200, "012345", nil}, s.sendGet()) })
		_, err = io.ReadAll(resp.Body)
		require.NoError(t, err)
		time.Sleep(5 * time.Second)
		assert.EqualValues(t, 1, s.openConnCount.Load(), "only the connection to the new endpoint")
	})
}

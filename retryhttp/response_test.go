package retryhttp_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"runtime/pprof"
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

func respondWithPage(status, size int) handler {
	return func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, strings.Repeat("x", size))
	}
}

func TestResponse_WaitingCallHoldsNoConnectionOrGoroutine(t *testing.T) {
	const callers = 10
	serve := func(n int, w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/healthy" {
			respondWithPage(503, 100<<10)(n, w, r)
		}
	}
	forEachProtocol(t, "503 with a large page", serve, func(t *testing.T, s *testServer) {
		s.getBase().MaxConnsPerHost = 2
		ctx, cancel := context.WithCancel(t.Context())
		var waiting, calls sync.WaitGroup
		waiting.Add(callers)
		ctx = retryhttp.WithPolicy(ctx, retry.Policy{Schedule: retry.Constant(time.Hour), OnEvent: func(_ context.Context, e retry.Event) {
			if e.Kind == retry.Retrying {
				waiting.Done()
			}
		}})
		for range callers {
			calls.Go(func() { assert.ErrorIs(t, s.send(s.newRequest("GET", nil).WithContext(ctx)).err, context.Canceled) })
		}
		waiting.Wait()

		assert.Zero(t, s.openBodyCount.Load())
		healthy := s.newRequest("GET", nil)
		healthy.URL.Path = "/healthy"
		assert.Equal(t, 200, s.send(healthy).status)
		assert.EventuallyWithT(t, func(t *assert.CollectT) {
			var stacks strings.Builder
			assert.NoError(t, pprof.Lookup("goroutine").WriteTo(&stacks, 2))
			assert.NotContains(t, stacks.String(), "created by github.com/retry/retry/retryhttp.")
		}, time.Minute, 5*time.Millisecond)
		cancel()
		calls.Wait()
	})
}

// getLastAfterDelay returns a response from base that turns out to be the last
// only after a delay, since its failure has opened the breaker.
func getLastAfterDelay(t *testing.T, resp *http.Response) *http.Response {
	t.Helper()
	base := &fakeBase{serve: func(int, *http.Request) (*http.Response, error) { return resp, nil }}
	transport := &retryhttp.Transport{Base: base, Breakers: newBreakerGroup(1), Policy: retry.Policy{Schedule: retry.Steps(time.Second)}}
	actual, err := transport.RoundTrip(newGetRequest(t.Context(), "http://a.test"))
	require.NoError(t, err)
	return actual
}

func TestResponse_RetainsBodyPrefixDuringDelay(t *testing.T) {
	const kept = 16 << 10
	for _, size := range []int{1, kept, kept + 1, 64 << 10, 1 << 20} {
		for _, length := range []int64{-1, int64(size)} {
			t.Run(fmt.Sprintf("%d bytes, ContentLength %d", size, length), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					text := strings.Repeat("x", size)
					sent := withBody(newResponse(503, "A", "b"), strings.NewReader(text)) //nolint:bodyclose // the transport does
					sent.ContentLength = length
					resp := getLastAfterDelay(t, sent)
					defer resp.Body.Close()

					actual, err := io.ReadAll(resp.Body)
					assert.Equal(t, 503, resp.StatusCode)
					assert.Equal(t, "b", resp.Header.Get("A"))
					assert.Equal(t, text[:min(size, kept)], string(actual))
					if size > kept {
						require.ErrorIs(t, err, io.ErrUnexpectedEOF)
						require.ErrorContains(t, err, "discarded")
					} else {
						require.NoError(t, err)
					}
				})
			})
		}
	}
}

func TestResponse_UninterruptibleBodyDoesNotBlockCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stalled, writer := io.Pipe()
		defer writer.CloseWithError(io.EOF)
		startTime := time.Now()
		// Not even Close interrupts this one.
		resp := getLastAfterDelay(t, withBody(newResponse(503), io.MultiReader(strings.NewReader("start"), stalled))) //nolint:bodyclose // the transport closes the first
		defer resp.Body.Close()
		assert.LessOrEqual(t, time.Since(startTime), time.Second+100*time.Millisecond)

		actual, err := io.ReadAll(resp.Body)
		assert.Equal(t, "start", string(actual))
		require.ErrorContains(t, err, "discarded")
	})
}

func TestResponse_KnownLastIsNotBuffered(t *testing.T) {
	for name, policy := range map[string]retry.Policy{
		"the limit":     {Schedule: retry.Steps(0)},
		"MaxElapsed":    {Schedule: retry.Constant(time.Minute), MaxElapsed: 90 * time.Second},
		"MaxRetryAfter": {MaxRetryAfter: time.Millisecond},
		"If":            {If: func(error) bool { return false }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var last *strings.Reader
				base := &fakeBase{serve: func(int, *http.Request) (*http.Response, error) {
					last = strings.NewReader(strings.Repeat("x", 1<<20))
					return withBody(newResponse(503, "Retry-After", "1"), last), nil
				}}
				resp, err := (&retryhttp.Transport{Base: base, Policy: policy}).RoundTrip(newGetRequest(t.Context(), "http://a.test"))
				require.NoError(t, err)
				defer resp.Body.Close()
				assert.Equal(t, 1<<20, last.Len())
				n, err := io.Copy(io.Discard, resp.Body)
				require.NoError(t, err)
				assert.EqualValues(t, 1<<20, n)
			})
		})
	}
}

// The race detector is what checks this.
func TestResponse_IsNotWrittenAfterRoundTrip(t *testing.T) {
	lateTrailer := func(n int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Trailer", "Checksum")
		w.WriteHeader(http.StatusServiceUnavailable)
		writeAndFlush(w, "busy")
		time.Sleep(time.Duration(40+10*(n%10)) * time.Millisecond) // around the time when the client stops reading
		w.Header().Set("Checksum", "7")
	}
	forEachProtocol(t, "ranging over the trailer", lateTrailer, func(t *testing.T, s *testServer) {
		var calls sync.WaitGroup
		for range 10 {
			calls.Go(func() {
				transport := &retryhttp.Transport{Base: s.Base, Breakers: newBreakerGroup(1), Policy: retry.Policy{Schedule: retry.Steps(0)}}
				resp, err := transport.RoundTrip(s.newRequest("GET", nil))
				if err != nil {
					t.Error(err)
					return
				}
				defer resp.Body.Close()
				for range 20 {
					for name := range resp.Trailer {
						assert.Equal(t, "Checksum", name)
					}
					time.Sleep(time.Millisecond)
				}
				if _, err := io.ReadAll(resp.Body); err == nil {
					assert.Equal(t, "7", resp.Trailer.Get("Checksum"))
				}
			})
		}
		calls.Wait()
	})
	forEachProtocol(t, "behind a reverse proxy", lateTrailer, func(t *testing.T, s *testServer) {
		resp, err := s.newReverseProxy().Client().Do(s.newRequest("GET", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "busy", string(body))
		assert.Equal(t, "7", resp.Trailer.Get("Checksum"))
		assert.EqualValues(t, 3, s.requestCount.Load())
	})
}

// newReverseProxy returns a reverse proxy that uses the Transport of s.
func (s *testServer) newReverseProxy() *httptest.Server {
	target, err := url.Parse(s.server.URL)
	require.NoError(s.t, err)
	return httptest.NewTestServer(s.t, &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }, Transport: s.Transport, ErrorLog: discardLogger,
	})
}

func (s *testServer) sendThroughProxy(method, body string) result {
	return sendRequest(s.newReverseProxy().Client(), s.newRequest(method, strings.NewReader(body)))
}

func TestReverseProxy_SendsPostOnce(t *testing.T) {
	forEachProtocol(t, "dropped", respondWith(0), func(t *testing.T, s *testServer) {
		assert.Equal(t, http.StatusBadGateway, s.sendThroughProxy(http.MethodPost, "order").status)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestResponse_StalledErrorBodyDoesNotStopFakeClock(t *testing.T) {
	forEachProtocol(t, "200, a stalled 503, 200", func(n int, w http.ResponseWriter, r *http.Request) {
		if n%2 == 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
			writeAndFlush(w, "busy")
			<-r.Context().Done()
		}
	}, func(t *testing.T, s *testServer) {
		for range 2 {
			require.Equal(t, result{status: 200}, s.sendGet())
		}
	})
}

func TestResponse_RequestHasCallerContext(t *testing.T) {
	forEachProtocol(t, "after Close", respondWith(503, 200), func(t *testing.T, s *testServer) {
		s.Policy.AttemptTimeout = time.Minute
		resp, err := s.newClient().Do(s.newRequest("GET", nil))
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, 2, retryhttp.Attempt(resp.Request))
		assert.Equal(t, 200, s.send(resp.Request).status)
	})
}

func TestResponse_LastIsReadable(t *testing.T) {
	alternate := func(n int, w http.ResponseWriter, r *http.Request) { respondWith(200, 503)(n%2+1, w, r) }
	forEachProtocol(t, "100 retried GETs share a connection", alternate, func(t *testing.T, s *testServer) {
		for range 100 {
			require.Equal(t, result{200, "echo:", nil}, s.sendGet())
		}
		assert.LessOrEqual(t, s.usedConnCount.Load(), int32(2))
	})
	for name, pause := range map[string]time.Duration{"is slow": 5 * time.Millisecond, "stalls": time.Hour, "is unlimited": time.Millisecond} {
		unlimited := func(_ int, w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			for r.Context().Err() == nil {
				writeAndFlush(w, strings.Repeat("more", int(1+time.Millisecond/pause*1000)))
				select {
				case <-time.After(pause):
				case <-r.Context().Done():
				}
			}
		}
		forEachProtocol(t, "a 503 whose body "+name, unlimited, func(t *testing.T, s *testServer) {
			resp, err := s.newClient().Do(s.newRequest("GET", nil))
			require.NoError(t, err)
			defer resp.Body.Close()
			start, err := io.ReadAll(io.LimitReader(resp.Body, 4))
			require.NoError(t, err)
			assert.Equal(t, "more", string(start))
			assert.EqualValues(t, 3, s.requestCount.Load())
		})
	}
	for _, size := range []int{0, 10, 64 << 10, 1<<20 + 10} {
		text := strings.Repeat("0123456789", size/10)
		forEachProtocol(t, fmt.Sprint("the last 503 is whole, past predicates that read it: ", size), respondWith(503), func(t *testing.T, s *testServer) {
			expected := result{503, "echo:" + text, nil}
			assert.Equal(t, expected, s.send(s.newRequest("PUT", strings.NewReader(text))))
			read := func(resp *http.Response, _ error) bool {
				defer resp.Body.Close()
				seen, err := io.ReadAll(resp.Body)
				assert.Equal(t, expected.body[:min(len(expected.body), 1<<20)], string(seen))
				assert.Equal(t, size > 1<<20, err != nil)
				return true
			}
			s.Transport = &retryhttp.Transport{Base: s.Base, Policy: s.Policy, Retryable: read, IsFailure: read, Breakers: new(retry.Group)}
			assert.Equal(t, expected, s.send(s.newRequest("PUT", strings.NewReader(text))))
		})
	}
	truncate := func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
		writeAndFlush(w, "half")
		panic(http.ErrAbortHandler)
	}
	forEachProtocol(t, "a body that is truncated reports it", truncate, func(t *testing.T, s *testServer) {
		require.Error(t, s.sendGet().err)
	})
}

func TestResponse_UpgradeIsWritable(t *testing.T) {
	for _, protocol := range []string{"HTTP1", "TLS"} {
		runInBubble(t, protocol, func(t *testing.T) {
			s := newTestServer(t, protocol, func(_ int, w http.ResponseWriter, _ *http.Request) {
				conn, _, err := http.NewResponseController(w).Hijack()
				if assert.NoError(t, err) {
					defer conn.Close()
					_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
					_, _ = io.Copy(conn, conn)
				}
			})
			s.Policy.AttemptTimeout = time.Minute
			s.Retryable = func(resp *http.Response, _ error) bool { _, _ = io.ReadAll(resp.Body); return false }
			req := s.newRequest("GET", nil)
			req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
			resp, err := s.newClient().Do(req)
			require.NoError(t, err)
			defer resp.Body.Close()
			_, err = io.WriteString(resp.Body.(io.Writer), "ping")
			require.NoError(t, err)
			require.NoError(t, resp.Body.(interface{ CloseWrite() error }).CloseWrite())
			echo, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, "ping", string(echo))
		})
	}
}

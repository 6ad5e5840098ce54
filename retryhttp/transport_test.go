package retryhttp_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func TestLimits_DefaultIsTenAttemptsWithin20Seconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newStatusBase(503)
		transport := &retryhttp.Transport{Base: base, DisableBudget: true}
		most := 0
		for range 200 {
			startTime := time.Now()
			most = max(most, base.countAttempts(t.Context(), transport, "http://a.test"))
			require.WithinRange(t, time.Now(), startTime.Add(17*time.Second), startTime.Add(20*time.Second))
		}
		assert.Equal(t, 10, most)
	})
}

func TestLimits_ExplicitScheduleReplacesDefaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newStatusBase(503)
		transport := &retryhttp.Transport{Base: base}
		own := retryhttp.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Constant(time.Minute).Limit(11)})
		assert.Equal(t, 12, base.countAttempts(own, transport, "http://a.test"))
	})
}

// noDelayPolicy retries for as long as the budget has tokens.
var noDelayPolicy = retry.Policy{Schedule: retry.Constant(0), MaxElapsed: time.Millisecond}

func TestBudget_IsPerKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newStatusBase(503)
		transport := &retryhttp.Transport{Base: base, Policy: noDelayPolicy}
		full := base.countAttempts(t.Context(), transport, "http://a.test")
		assert.Greater(t, full, 1)
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://A.test:80/other"))
		assert.Equal(t, full, base.countAttempts(t.Context(), transport, "https://a.test"))
		own := noDelayPolicy
		own.Budget = &retry.Budget{Burst: 7}
		assert.Equal(t, 8, base.countAttempts(retryhttp.WithPolicy(t.Context(), own), transport, "http://a.test"))
	})
}

func TestHedge_OutOfRangeIsError(t *testing.T) {
	for _, hedge := range []float64{-1, 5, math.NaN()} {
		transport := &retryhttp.Transport{Base: newStatusBase(200), Hedge: hedge}
		assert.ErrorContains(t, sendRequest(&http.Client{Transport: transport}, newGetRequest(t.Context(), "http://a.test")).err, "must be from 0 to 1")
	}
}

func TestDefaultKey_IsSchemeAndHost(t *testing.T) {
	for raw, expected := range map[string]string{
		"HTTPS://user:pw@Example.COM:443/a?b#c": "https://example.com", "http://example.com:/": "http://example.com",
		"http://example.com:443": "http://example.com:443", "http://[::1]:80": "http://[::1]", "http://[::80]": "http://[::80]",
	} {
		u, err := url.Parse(raw)
		require.NoError(t, err)
		assert.Equal(t, expected, retryhttp.DefaultKey(&http.Request{URL: u}))
	}
}

func TestBudget_ActiveHostSurvivesEviction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newStatusBase(503)
		transport := &retryhttp.Transport{Base: base, Policy: noDelayPolicy}
		once := retryhttp.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Steps()})
		for n := range 11_000 {
			base.countAttempts(once, transport, fmt.Sprint("http://host", n, ".test"))
			if n%100 == 0 {
				base.countAttempts(t.Context(), transport, "http://a.test")
			}
		}
		assert.Equal(t, 1, base.countAttempts(retryhttp.WithPolicy(t.Context(), noDelayPolicy), transport, "http://a.test"))
	})
}

func TestTransport_AllocationCountIsBounded(t *testing.T) {
	req := httptest.NewRequestWithContext(context.Background(), http.MethodGet, "http://a.test", nil)
	for failureCount, expected := range map[int]float64{0: 5, 3: 30} {
		for _, breakers := range []*retry.Group{nil, newBreakerGroup(100)} {
			success, failure, callCount := newResponse(200), newResponse(503), 0 //nolint:bodyclose // they have NoBody
			transport := &retryhttp.Transport{
				Breakers: breakers, Policy: retry.Policy{Schedule: retry.Constant(0).Limit(3), Budget: &retry.Budget{Ratio: 3}},
				Base: roundTripperFunc(func(*http.Request) (*http.Response, error) {
					if callCount++; callCount%(failureCount+1) != 0 {
						return failure, nil
					}
					return success, nil
				}),
			}
			assert.LessOrEqual(t, testing.AllocsPerRun(100, func() { _, _ = transport.RoundTrip(req) }), expected) //nolint:bodyclose // it is NoBody
		}
	}
}

func TestBreaker_GuardsEachAttempt(t *testing.T) {
	forEachProtocol(t, "the last 503 outlives the opening", respondWith(503), func(t *testing.T, s *testServer) {
		s.Breakers = newBreakerGroup(2)
		assert.Equal(t, result{503, "echo:x", nil}, s.send(s.newRequest("PUT", strings.NewReader("x"))))

		var open atomic.Int32
		actual := s.send(s.newRequest("PUT", &trackedBody{Reader: zeroReader{}, closer: http.NoBody, open: &open}))
		require.ErrorIs(t, actual.err, retry.ErrOpen)
		assert.EqualValues(t, -1, open.Load(), "a rejected request's body is closed")
		assert.EqualValues(t, 2, s.requestCount.Load())
	})
	forEachProtocol(t, "a body that can't be read is no fault of the service", respondWith(200), func(t *testing.T, s *testServer) {
		s.Breakers = newBreakerGroup(1)
		require.ErrorContains(t, s.send(s.newRequest("POST", iotest.ErrReader(io.ErrUnexpectedEOF))).err, "unexpected EOF")
		assert.Equal(t, result{200, "echo:x", nil}, s.send(s.newRequest("POST", io.MultiReader(strings.NewReader("x")))))
	})
	forEachProtocol(t, "with no retries, and a fixed name", respondWith(404, 429, 501), func(t *testing.T, s *testServer) {
		s.Breakers, s.Policy.Schedule = newBreakerGroup(1), retry.Steps()
		s.Key = func(*http.Request) string { return "payments" }
		for _, expected := range []int{404, 429, 501} {
			assert.Equal(t, expected, s.sendGet().status)
		}
		require.ErrorContains(t, s.sendGet().err, `breaker "payments" is open`)
	})
}

func TestTransport_ObeysRetryAfterInSecondsAndAsDate(t *testing.T) {
	date := time.Date(2001, 2, 3, 4, 5, 6, 0, time.UTC) // the server's clock is far from ours
	later := date.Add(30 * time.Second)
	const schedule, atOnce = time.Millisecond, -1
	for value, expected := range map[string]time.Duration{
		"30": 30 * time.Second, "0": schedule, "86400": atOnce, "9223372037": atOnce, "99999999999999999999": atOnce,
		later.Format(http.TimeFormat): 30 * time.Second, later.Format(time.ANSIC): 30 * time.Second,
		later.Format("Monday, 02-Jan-06 15:04:05 GMT"): 30 * time.Second, "Fri, 31 Dec 9999 23:59:59 GMT": atOnce,
		"Mon, 01 Jan 1990 00:00:00 GMT": schedule, "1m0s": schedule, "-5": schedule, "+5": schedule, "": schedule,
	} {
		respondWithRetryAfter := func(n int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Date", date.Format(http.TimeFormat))
			w.Header().Set("Retry-After", value)
			respondWith(503, 200)(n, w, r)
		}
		forEachProtocol(t, value, respondWithRetryAfter, func(t *testing.T, s *testServer) {
			if expected == atOnce {
				assert.Equal(t, result{503, "echo:", nil}, s.sendGet())
				require.ErrorContains(t, s.events[0].Err, "MaxRetryAfter")
				return
			}
			assert.Equal(t, 200, s.sendGet().status)
			assert.True(t, expected <= s.events[0].Delay && s.events[0].Delay <= expected+expected/10, s.events[0].Delay)
		})
	}
}

func TestTimeout_IsReportedByURLError(t *testing.T) {
	hang := func(_ int, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	const short = 20 * time.Millisecond
	for name, limit := range map[string]func(*testServer, *http.Client){
		"AttemptTimeout":        func(s *testServer, _ *http.Client) { s.Policy.AttemptTimeout = short },
		"ResponseHeaderTimeout": func(s *testServer, _ *http.Client) { s.getBase().ResponseHeaderTimeout = short },
		"Client.Timeout":        func(_ *testServer, c *http.Client) { c.Timeout = short },
	} {
		for method, attempts := range map[string]int{"GET": 3, "POST": 1} {
			forEachProtocol(t, name+" says Timeout for "+method, hang, func(t *testing.T, s *testServer) {
				s.Breakers = newBreakerGroup(1e6)
				client := s.newClient()
				limit(s, client)
				var e *url.Error
				require.ErrorAs(t, sendRequest(client, s.newRequest(method, nil)).err, &e)
				assert.True(t, e.Timeout(), e)
				if name == "ResponseHeaderTimeout" {
					assert.EqualValues(t, attempts, s.attemptCount.Load())
				}
				assert.EqualValues(t, s.attemptCount.Load(), s.Breakers.Get(s.server.URL).Stats().Failures)
			})
		}
	}
	const timeout = 250 * time.Millisecond
	slowBody := func(_ int, w http.ResponseWriter, _ *http.Request) {
		writeAndFlush(w, "slow")
		time.Sleep(2 * timeout)
		writeAndFlush(w, "ly")
	}
	forEachProtocol(t, "AttemptTimeout ends at the headers", slowBody, func(t *testing.T, s *testServer) {
		s.Policy.AttemptTimeout = timeout
		assert.Equal(t, result{200, "slowly", nil}, s.sendGet())
	})
	forEachProtocol(t, "canceling during a delay", respondWith(503), func(t *testing.T, s *testServer) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		s.Policy.OnEvent = func(context.Context, retry.Event) { cancel() }
		require.ErrorIs(t, s.send(s.newRequest("GET", nil).WithContext(ctx)).err, context.Canceled)
	})
}

func TestAttempt_NumbersEachAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var numbers []int
		base := &fakeBase{serve: func(n int, req *http.Request) (*http.Response, error) {
			numbers = append(numbers, retryhttp.Attempt(req))
			if n%3 != 0 {
				return newResponse(503), nil
			}
			return newResponse(200), nil
		}}
		client := &http.Client{Transport: &retryhttp.Transport{Base: base}}
		req := newGetRequest(t.Context(), "http://a.test")
		sendRequest(client, req)
		sendRequest(client, req)
		assert.Equal(t, []int{1, 2, 3, 1, 2, 3}, numbers)
		assert.Equal(t, 1, retryhttp.Attempt(req))
	})
}

func TestBreaker_OneRequestCannotOpenDefaultTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newStatusBase(500)
		transport := &retryhttp.Transport{Base: base, Breakers: new(retry.Group)}
		assert.Equal(t, 10, base.countAttempts(t.Context(), transport, "http://a.test"))
		assert.Equal(t, retry.Closed, transport.Breakers.Get("http://a.test").State())

		for range 20 {
			go sendRequest(&http.Client{Transport: transport}, newGetRequest(t.Context(), "http://a.test"))
		}
		synctest.Wait()
		assert.Equal(t, retry.Open, transport.Breakers.Get("http://a.test").State(), "many requests can")
		time.Sleep(time.Minute)
	})
}

func TestBreaker_CustomIsFailureDecidesOnTimeouts(t *testing.T) {
	only5xx := func(resp *http.Response, err error) bool { return err == nil && resp.StatusCode >= 500 }
	for name, c := range map[string]struct {
		isFailure                func(*http.Response, error) bool
		deadline, attemptTimeout time.Duration
		expected                 retry.State
	}{
		"the caller's deadline":             {only5xx, time.Second, 0, retry.Closed},
		"AttemptTimeout":                    {only5xx, time.Hour, time.Second, retry.Closed},
		"the caller's deadline, by default": {nil, time.Second, 0, retry.Open},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := &fakeBase{serve: blockUntilCanceled}
				transport := &retryhttp.Transport{Base: base, Breakers: newBreakerGroup(1), IsFailure: c.isFailure, Policy: retry.Policy{AttemptTimeout: c.attemptTimeout}}
				ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
				defer cancel()
				base.countAttempts(ctx, transport, "http://a.test")
				assert.Equal(t, c.expected, transport.Breakers.Get("http://a.test").State())
			})
		})
	}
}

func TestBreaker_CountsSlowCanceledCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := &retry.Breaker{Trip: retry.Consecutive(1), SlowCall: time.Second}
		transport := &retryhttp.Transport{Base: &fakeBase{serve: blockUntilCanceled}, Policy: retry.Policy{Breaker: breaker}}
		for _, c := range []struct {
			duration time.Duration
			expected retry.State
		}{{time.Millisecond, retry.Closed}, {2 * time.Second, retry.Open}} {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(c.duration, cancel)
			require.ErrorIs(t, sendRequest(&http.Client{Transport: transport}, newGetRequest(ctx, "http://a.test")).err, context.Canceled)
			assert.Equal(t, c.expected, breaker.State())
		}
	})
}

func TestWithPolicy_InheritsHook(t *testing.T) {
	forEachProtocol(t, "", respondWith(503, 200), func(t *testing.T, s *testServer) {
		ctx := retryhttp.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Steps(0)})
		assert.Equal(t, 200, s.send(s.newRequest("GET", nil).WithContext(ctx)).status)
		assert.Equal(t, retry.Recovered, s.lastEvent().Kind)
	})
}

package retryhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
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

// newOutageBase returns a Base that fails for the given time, and then responds with 200.
func newOutageBase(length time.Duration, fail func() (*http.Response, error)) *fakeBase {
	end := time.Now().Add(length)
	return &fakeBase{serve: func(int, *http.Request) (*http.Response, error) {
		if time.Now().Before(end) {
			return fail()
		}
		return newResponse(200), nil
	}}
}

func returnUnavailable() (*http.Response, error) { return newResponse(503), nil }
func returnRefused() (*http.Response, error)     { return nil, errRefused }

func TestLimits_DefaultAllowsFirstRetry(t *testing.T) {
	for name, c := range map[string]struct {
		after time.Duration
		err   error
	}{
		"a dial that times out": {30 * time.Second, &net.OpError{Op: "dial", Err: os.ErrDeadlineExceeded}},
		"an upload that drops":  {21 * time.Second, io.ErrUnexpectedEOF},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := newOutageBase(time.Second, func() (*http.Response, error) {
					time.Sleep(c.after)
					return nil, c.err
				})
				req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://a.test", strings.NewReader("x"))
				require.NoError(t, err)
				assert.Equal(t, result{status: 200}, sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: base}}, req))
			})
		})
	}
}

func TestLimits_ExplicitMaxElapsedHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := &fakeBase{serve: blockUntilCanceled}
		transport := &retryhttp.Transport{Base: base, Policy: retry.Policy{AttemptTimeout: 30 * time.Second, MaxElapsed: 20 * time.Second}}
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://a.test"))
	})
}

func TestLimits_LongAttemptTimeoutAllowsThreeAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := &fakeBase{serve: blockUntilCanceled}
		transport := &retryhttp.Transport{Base: base, Policy: retry.Policy{AttemptTimeout: 30 * time.Second}}
		assert.GreaterOrEqual(t, base.countAttempts(t.Context(), transport, "http://a.test"), 3)
	})
}

func TestLimits_RetryAfterPastDefaultIsObeyed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := failOnce(func() *http.Response { return newResponse(429, "Retry-After", "240") })
		transport := &retryhttp.Transport{Base: base, Policy: retry.Policy{MaxRetryAfter: 5 * time.Minute}}
		assert.Equal(t, 200, sendRequest(&http.Client{Transport: transport}, newGetRequest(t.Context(), "http://a.test")).status)
	})
}

func TestLimits_MaxElapsedRemovesAttemptLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base, startTime := newStatusBase(503), time.Now()
		base.countAttempts(t.Context(), &retryhttp.Transport{Base: base, Policy: retry.Policy{MaxElapsed: 5 * time.Minute}}, "http://a.test")
		assert.WithinRange(t, time.Now(), startTime.Add(290*time.Second), startTime.Add(300*time.Second))
	})
}

func TestLimits_SingleRequestOutlastsRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 100 {
			transport := &retryhttp.Transport{Base: newOutageBase(14*time.Second, returnRefused)}
			require.Equal(t, result{status: 200}, sendRequest(&http.Client{Transport: transport}, newGetRequest(t.Context(), "http://a.test")))
		}
	})
}

func TestBudget_ShortScheduleBoundsTokenWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{Transport: &retryhttp.Transport{Base: newStatusBase(429), Policy: retry.Policy{Schedule: retry.Constant(10 * time.Millisecond).Limit(1)}}}
		var calls sync.WaitGroup
		for range 500 {
			calls.Go(func() {
				startTime := time.Now()
				assert.Equal(t, 429, sendRequest(client, newGetRequest(t.Context(), "http://a.test")).status)
				assert.LessOrEqual(t, time.Since(startTime), 1100*time.Millisecond)
			})
			time.Sleep(10 * time.Millisecond)
		}
		calls.Wait()
	})
}

func TestBudget_DeclinedResponseRefillsTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := &fakeBase{serve: func(n int, _ *http.Request) (*http.Response, error) { return newResponse([]int{500, 503}[n%2]), nil }}
		policy := retry.Policy{Schedule: retry.Constant(0).Limit(1), If: func(err error) bool {
			return errors.Is(err, retryhttp.StatusError{Method: "GET", Code: 503})
		}}
		transport, startTime := &retryhttp.Transport{Base: base, Policy: policy}, time.Now()
		for range 200 {
			require.Equal(t, 2, base.countAttempts(t.Context(), transport, "http://a.test"))
		}
		assert.Zero(t, time.Since(startTime))
	})
}

func TestThrottle_FitsWorkersToRateLimit(t *testing.T) {
	for _, status := range []int{429, 503, 529} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var mu sync.Mutex
				var nextFree time.Time
				base := &fakeBase{serve: func(_ int, req *http.Request) (*http.Response, error) {
					defer time.Sleep(20 * time.Millisecond)
					mu.Lock()
					defer mu.Unlock()
					if req.URL.Host == "limited.test" {
						if time.Now().Before(nextFree) {
							return newResponse(status), nil
						}
						nextFree = time.Now().Add(time.Second / 20)
					}
					return newResponse(200), nil
				}}
				client := &http.Client{Transport: &retryhttp.Transport{Base: base, Throttle: true}}
				const workers, jobsEach = 50, 10
				var calls sync.WaitGroup
				for range workers {
					calls.Go(func() {
						for range jobsEach {
							assert.Equal(t, 200, sendRequest(client, newGetRequest(t.Context(), "http://limited.test")).status)
						}
					})
				}
				time.Sleep(5 * time.Second)
				startTime := time.Now()
				sendRequest(client, newGetRequest(t.Context(), "http://other.test"))
				assert.Equal(t, 20*time.Millisecond, time.Since(startTime), "another key has its own throttle")
				calls.Wait()
				assert.Less(t, int(base.attemptCount.Load()), workers*jobsEach*13/10)
			})
		})
	}
}

func TestThrottle_CountsPostThatIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := new(retry.Throttle)
		req := newGetRequest(t.Context(), "http://a.test")
		req.Method = http.MethodPost
		sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: newStatusBase(529), Policy: retry.Policy{Throttle: throttle}}}, req)
		_, limiting := throttle.Rate()
		assert.True(t, limiting)
	})
}

func TestPolicyFor_IsCalledForEachRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base, retries := newStatusBase(503), map[string]int{"http://b.test": 2}
		transport := &retryhttp.Transport{
			Base: base, Policy: retry.Policy{Schedule: retry.Constant(0).Limit(7)},
			PolicyFor: func(key string) retry.Policy { return retry.Policy{Schedule: retry.Constant(0).Limit(retries[key])} },
		}
		assert.Equal(t, 1, base.countAttempts(t.Context(), transport, "http://a.test"))
		assert.Equal(t, 3, base.countAttempts(t.Context(), transport, "http://b.test"))
		retries["http://b.test"] = 1
		assert.Equal(t, 2, base.countAttempts(t.Context(), transport, "http://b.test"))
		own := retryhttp.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Steps(0)})
		assert.Equal(t, 2, base.countAttempts(own, transport, "http://a.test"))
	})
}

// newRequestOp returns an op that fails unless it gets 200.
func newRequestOp(client *http.Client, method string) func(context.Context) error {
	return func(ctx context.Context) error {
		req := newGetRequest(ctx, "http://a.test")
		req.Method = method
		actual := sendRequest(client, req)
		if actual.err == nil && actual.status != 200 {
			return fmt.Errorf("status %d", actual.status)
		}
		return actual.err
	}
}

func TestOuterLoop_UnlimitedScheduleOutlastsOutage(t *testing.T) {
	for failure, fail := range map[string]func() (*http.Response, error){"refused": returnRefused, "503": returnUnavailable} {
		for _, method := range []string{"GET", "POST"} {
			for _, withBreakers := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s %s, breakers %v", method, failure, withBreakers), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						transport := &retryhttp.Transport{Base: newOutageBase(5*time.Minute, fail)}
						if withBreakers {
							transport.Breakers = new(retry.Group)
						}
						var loops sync.WaitGroup
						for range 50 {
							loops.Go(func() {
								unlimited := retry.Exponential(2).Cap(30 * time.Second).FullJitter()
								assert.NoError(t, retry.Run(t.Context(), unlimited, newRequestOp(&http.Client{Transport: transport}, method)))
							})
						}
						loops.Wait()
					})
				})
			}
		}
	}
}

func TestOuterLoop_PollLastsUntilMaxElapsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{Transport: &retryhttp.Transport{Base: newOutageBase(9*time.Minute, returnRefused)}}
		var polls sync.WaitGroup
		for range 50 {
			polls.Go(func() {
				_, err := retry.Poll(t.Context(), retry.Policy{Schedule: retry.Constant(time.Second), MaxElapsed: 10 * time.Minute},
					func(ctx context.Context) (bool, error) { return true, newRequestOp(client, "GET")(ctx) },
					func(done bool) bool { return done })
				assert.NoError(t, err)
			})
		}
		polls.Wait()
	})
}

func TestOuterLoop_IgnoresClientDecision(t *testing.T) {
	for name, c := range map[string]struct {
		method string
		err    error
		policy retry.Policy
	}{
		"a POST that may have arrived": {"POST", io.ErrUnexpectedEOF, retry.Policy{}},
		"a permanent error":            {"GET", &net.DNSError{IsNotFound: true}, retry.Policy{}},
		"an invalid address":           {"GET", &net.AddrError{}, retry.Policy{}},
		"If":                           {"GET", errRefused, retry.Policy{If: func(error) bool { return false }}},
		"the limit":                    {"GET", errRefused, retry.Policy{Schedule: retry.Steps(0, 0)}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := newOutageBase(time.Hour, func() (*http.Response, error) { return nil, c.err })
				client := &http.Client{Transport: &retryhttp.Transport{Base: base, Policy: c.policy, Breakers: newBreakerGroup(100)}}
				outer := &retry.Breaker{Trip: retry.Consecutive(100)}
				var attempts atomic.Int32
				err := retry.Run(t.Context(), retry.Constant(time.Second).Limit(2), outer.Guard(func(ctx context.Context) error {
					attempts.Add(1)
					return newRequestOp(client, c.method)(ctx)
				}))
				require.ErrorIs(t, err, c.err)
				assert.EqualValues(t, 3, attempts.Load())
				assert.Equal(t, 3, outer.Stats().Failures)
			})
		})
	}
}

func TestOuterLoop_StopsOnPermanentErrorOfBase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newOutageBase(time.Hour, func() (*http.Response, error) { return nil, retry.Permanent(errRefused) })
		err := retry.Run(t.Context(), retry.Constant(time.Second).Limit(2), newRequestOp(&http.Client{Transport: &retryhttp.Transport{Base: base}}, "GET"))
		assert.True(t, retry.IsPermanent(err))
		assert.EqualValues(t, 1, base.attemptCount.Load())
	})
}

func TestLimiter_SlotEndsAtResponseHeaders(t *testing.T) {
	forEachProtocol(t, "", func(_ int, w http.ResponseWriter, r *http.Request) {
		time.Sleep(time.Second)
		writeAndFlush(w, "start")
		<-r.Context().Done()
	}, func(t *testing.T, s *testServer) {
		s.Policy.Limiter = &retry.Limiter{Min: 1, Max: 1}
		startTime := time.Now()
		var requests sync.WaitGroup
		for range 3 {
			requests.Go(func() {
				resp, err := s.newClient().Do(s.newRequest("GET", nil))
				if assert.NoError(t, err) {
					t.Cleanup(func() { resp.Body.Close() })
				}
			})
		}
		requests.Wait()
		assert.Equal(t, 3*time.Second, time.Since(startTime))
	})
}

func TestLimitConcurrency_BoundsAttemptsForEachKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := &fakeBase{serve: blockUntilCanceled}
		client := &http.Client{Transport: &retryhttp.Transport{Base: base, LimitConcurrency: true}}
		var counts []int32
		for _, target := range []string{"http://a.test", "http://b.test"} {
			for range 1000 {
				go sendRequest(client, newGetRequest(t.Context(), target))
			}
			synctest.Wait()
			counts = append(counts, base.attemptCount.Swap(0))
		}
		assert.Equal(t, counts[0], counts[1])
		assert.Positive(t, counts[0])
		assert.Less(t, counts[0], int32(1000))
	})
}

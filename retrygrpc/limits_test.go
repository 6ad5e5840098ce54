package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

func TestDefaults_TenAttemptsWithin20s(t *testing.T) {
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			s, startTime := newMemoryFixture(t, respondAlways(errUnavailable)), time.Now()
			require.ErrorIs(t, s.call(t.Context(), put), retry.ErrExhausted)
			assert.InDelta(t, 9, s.requestCount.Load(), 1)
			assert.InDelta(t, 19, time.Since(startTime).Seconds(), 1)
		})
	}
}

func TestBudget_OnePerKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondAlways(errUnavailable))
		s.Key = func(_, method string) string { return method }
		s.Policy.Schedule, s.Policy.MaxElapsed = retry.Constant(0).Limit(999), time.Millisecond
		attemptCount := func(method string) int32 {
			require.Error(t, s.call(t.Context(), method))
			return s.requestCount.Swap(0)
		}
		initialCount := attemptCount(put)
		assert.Less(t, initialCount, int32(100))
		assert.Less(t, attemptCount(put), initialCount)
		assert.Equal(t, initialCount, attemptCount(get))
		s.DisableBudget = true
		assert.EqualValues(t, 1000, attemptCount(put))
	})
}

func TestDefaults_MaxElapsedRemovesAttemptLimit(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s, startTime := newMemoryFixture(t, respondAlways(errUnavailable)), time.Now()
			s.Policy.MaxElapsed = 5 * time.Minute
			require.ErrorIs(t, s.call(t.Context(), method), errUnavailable)
			assert.InDelta(t, 295, time.Since(startTime).Seconds(), 5)
		})
	})
}

func TestDefaults_TimeLimitAllowsSlowAttempts(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		t.Run("three attempts with a long AttemptTimeout", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
				s.Policy.AttemptTimeout = 30 * time.Second
				assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(t.Context(), method)))
				assert.GreaterOrEqual(t, s.requestCount.Load(), int32(3))
			})
		})
		t.Run("a retry after a slow failure", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newMemoryFixture(t, func(ctx context.Context, n int) error {
					time.Sleep(30 * time.Second)
					return respondInOrder(errUnavailable, nil)(ctx, n)
				})
				require.NoError(t, s.call(t.Context(), method))
			})
		})
		t.Run("a RetryInfo delay of 30s", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, startTime := newMemoryFixture(t, respondInOrder(newRetryInfoError(codes.ResourceExhausted, 30*time.Second), nil)), time.Now()
				require.NoError(t, s.call(t.Context(), method))
				assert.GreaterOrEqual(t, time.Since(startTime), 30*time.Second)
			})
		})
	})
}

func TestServiceConfig_TimeoutCoversAllAttempts(t *testing.T) {
	const timeout = 300 * time.Millisecond
	config := grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{"service": "retrytest.Store"}], "timeout": "0.3s"}]}`)
	for name, serve := range map[string]handler{
		"every attempt fails": respondAlways(errUnavailable),
		"a retry hangs": func(ctx context.Context, n int) error {
			if n%2 == 1 {
				return errUnavailable
			}
			return blockUntilCanceled(ctx)
		},
		"a retry hangs after it has sent its headers": func(ctx context.Context, n int) error {
			if n%2 == 1 {
				return errUnavailable
			}
			_ = grpc.SendHeader(ctx, nil)
			return blockUntilCanceled(ctx)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
				synctest.Test(t, func(t *testing.T) {
					s := newMemoryFixture(t, serve, config)
					s.DisableBudget = true
					for _, channel := range []string{"new", "connected"} {
						startTime := time.Now()
						err := s.call(t.Context(), method)
						assert.LessOrEqual(t, time.Since(startTime), timeout, channel)
						assert.Greater(t, s.requestCount.Swap(0), int32(1), channel)
						assert.True(t, status.Code(err) == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded), "%s: %v", channel, err)
						assert.NotErrorIs(t, err, context.Canceled, channel)
					}
				})
			})
		})
	}
}

// A restartableFixture is a fixture on a fake clock whose server can be restarted.
type restartableFixture struct {
	fixture
	listener atomic.Pointer[bufconn.Listener]
}

func newRestartableFixture(t *testing.T, wrap func(net.Conn) net.Conn, options ...grpc.DialOption) *restartableFixture {
	t.Helper()
	s := &restartableFixture{serve: respondAlways(nil)}
	s.restart(t)
	s.dial(t, "memory", append(options, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		conn, err := s.listener.Load().DialContext(ctx)
		return wrap(conn), err
	}))...)
	s.Policy = retry.Policy{}
	return s
}

func (s *restartableFixture) restart(t *testing.T) {
	t.Helper()
	listener := bufconn.Listen(1 << 16)
	s.start(t, listener)
	s.listener.Store(listener)
}

func TestDefaults_CallSurvives10sRestart(t *testing.T) {
	runForMethods(t, []string{put, add, drain, upload}, func(t *testing.T, method string) {
		const calls = 100
		successCount := 0
		for range calls {
			synctest.Test(t, func(t *testing.T) {
				s := newRestartableFixture(t, func(conn net.Conn) net.Conn { return conn })
				require.NoError(t, s.call(t.Context(), put))
				s.server.Stop()
				synctest.Wait()
				time.AfterFunc(10*time.Second, func() { s.restart(t) })
				if s.call(t.Context(), method) == nil {
					successCount++
				}
			})
		}
		assert.GreaterOrEqual(t, successCount, calls*95/100)
	})
}

// A blackholeConn loses what is written to it once it is set to discard.
type blackholeConn struct {
	net.Conn
	isDiscarding atomic.Bool
}

func (c *blackholeConn) Write(p []byte) (int, error) {
	if c.isDiscarding.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// The manual recommends these settings.
func TestKeepalive_RetryReplacesUnresponsiveConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var latest atomic.Pointer[blackholeConn]
		s := newRestartableFixture(t, func(conn net.Conn) net.Conn {
			latest.Store(&blackholeConn{Conn: conn})
			return latest.Load()
		}, grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 3 * time.Second}))
		s.Policy.AttemptTimeout = 2 * time.Second
		require.NoError(t, s.call(t.Context(), put))
		synctest.Wait()
		latest.Load().isDiscarding.Store(true)
		require.NoError(t, s.call(t.Context(), put))
	})
}

// newRateLimitedHandler accepts one request in each interval, and rejects the rest.
func newRateLimitedHandler(interval time.Duration, throttlingErr error) handler {
	var mu sync.Mutex
	var next time.Time
	return func(context.Context, int) error {
		time.Sleep(20 * time.Millisecond)
		mu.Lock()
		defer mu.Unlock()
		if time.Now().Before(next) {
			return throttlingErr
		}
		next = time.Now().Add(interval)
		return nil
	}
}

func TestThrottle_AllCallsSucceed(t *testing.T) {
	bare := status.Error(codes.ResourceExhausted, "slow down")
	for name, c := range map[string]struct {
		method        string
		throttlingErr error
	}{
		"no delay":           {put, bare},
		"no delay, a stream": {watch, bare},
		"RetryInfo":          {put, newRetryInfoError(codes.ResourceExhausted, 50*time.Millisecond)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const workers, jobs = 50, 10
				s := newMemoryFixture(t, newRateLimitedHandler(50*time.Millisecond, c.throttlingErr))
				s.Throttle = true
				var wg sync.WaitGroup
				for range workers {
					wg.Go(func() {
						for range jobs {
							assert.NoError(t, s.call(t.Context(), c.method))
						}
					})
				}
				wg.Wait()
				assert.Less(t, float64(s.requestCount.Load()), 1.3*workers*jobs)
				assert.NotEmpty(t, s.filterEvents(retry.Throttled))
			})
		})
	}
}

func TestThrottle_LearnsFromUnretriedError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondAlways(status.Error(codes.ResourceExhausted, "slow down")))
		s.Policy.Throttle = new(retry.Throttle)
		assert.Equal(t, codes.ResourceExhausted, status.Code(s.call(t.Context(), add)))
		assert.EqualValues(t, 1, s.requestCount.Load())
		_, limiting := s.Policy.Throttle.Rate()
		assert.True(t, limiting)
	})
}

func TestThrottle_WaitPastDeadlineIsDeadlineExceeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondAlways(newRetryInfoError(codes.ResourceExhausted, time.Minute)))
		s.Throttle, s.Policy.Schedule = true, retry.Steps()
		require.Error(t, s.call(t.Context(), put))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(ctx, put)))
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestThrottle_NotAdmittedIsResourceExhausted(t *testing.T) {
	runForMethods(t, []string{put, add, watch, upload}, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s := newMemoryFixture(t, respondAlways(newRetryInfoError(codes.ResourceExhausted, time.Minute)))
			s.Throttle, s.Policy.Schedule, s.Policy.MaxQueueWait = true, retry.Steps(), time.Second
			require.Error(t, s.call(t.Context(), put))
			err := s.call(t.Context(), method)
			require.ErrorIs(t, err, retry.ErrNotAdmitted)
			require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.Equal(t, codes.ResourceExhausted, status.Code(err))
			assert.EqualValues(t, 1, s.requestCount.Load())
		})
	})
}

func TestLimitConcurrency_BoundsCallsToOverloadedServer(t *testing.T) {
	countPeakRequests := func(isLimited bool) (peakCount int) {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			runningCount, isWarm := 0, false
			workers := make(chan struct{}, 4)
			s := newMemoryFixture(t, func(context.Context, int) error {
				mu.Lock()
				runningCount++
				if isWarm {
					peakCount = max(peakCount, runningCount)
				}
				mu.Unlock()
				workers <- struct{}{}
				time.Sleep(10 * time.Millisecond)
				<-workers
				mu.Lock()
				defer mu.Unlock()
				runningCount--
				return nil
			})
			s.LimitConcurrency = isLimited
			time.AfterFunc(2*time.Second, func() { mu.Lock(); defer mu.Unlock(); isWarm = true })
			var wg sync.WaitGroup
			for range 200 {
				wg.Go(func() {
					for range 8 {
						assert.NoError(t, s.call(t.Context(), add))
					}
				})
			}
			wg.Wait()
		})
		return peakCount
	}
	assert.Greater(t, countPeakRequests(false), 150)
	assert.Less(t, countPeakRequests(true), 75)
}

func TestLimitConcurrency_StreamHoldsSlotUntilEstablished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, func(ctx context.Context, _ int) error {
			time.Sleep(time.Second)
			sendFirstMessage(ctx)
			return blockUntilCanceled(ctx)
		})
		s.Policy.Limiter, s.Policy.MaxQueueWait = &retry.Limiter{Min: 1, Max: 1}, -1
		stream, err := s.open(t.Context(), watch, new(stringValue))
		require.NoError(t, err)
		err = s.call(t.Context(), add)
		require.ErrorIs(t, err, retry.ErrNotAdmitted)
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))

		require.NoError(t, stream.RecvMsg(new(stringValue)))
		for _, method := range []string{upload, upload, watch} {
			_, err = s.open(t.Context(), method, new(stringValue))
			require.NoError(t, err)
		}
		time.Sleep(2 * time.Second)
	})
}

func TestOuterLoop_UnlimitedSurvivesOutage(t *testing.T) {
	for _, method := range []string{put, add, watch} {
		for name, breakers := range map[string]*retry.Group{"no breaker": nil, "a breaker": new(retry.Group)} {
			t.Run(fmt.Sprint(method, " with ", name), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					recoveryTime := time.Now().Add(3 * time.Minute)
					s := newMemoryFixture(t, func(context.Context, int) error {
						if time.Now().Before(recoveryTime) {
							return errUnavailable
						}
						return nil
					})
					s.Breakers = breakers
					var wg sync.WaitGroup
					for range 20 {
						wg.Go(func() {
							unlimited := retry.Exponential(2).Cap(30 * time.Second)
							assert.NoError(t, retry.Run(t.Context(), unlimited, func(ctx context.Context) error { return s.call(ctx, method) }))
						})
					}
					wg.Wait()
				})
			})
		}
	}
}

func TestOuterLoop_IgnoresInterceptorDecisions(t *testing.T) {
	declining := retry.Policy{If: func(error) bool { return false }}
	for name, c := range map[string]struct {
		method string
		policy retry.Policy
		serve  handler
	}{
		"not idempotent": {add, retry.Policy{}, respondAlways(errUnavailable)},
		"not retryable":  {put, retry.Policy{}, respondAlways(status.Error(codes.Internal, ""))},
		"declined by If": {put, declining, respondAlways(errUnavailable)},
		"a client error": {put, retry.Policy{}, respondAlways(status.Error(codes.ResourceExhausted, "message larger than max"))},
		"pushback":       {watch, retry.Policy{}, func(ctx context.Context, _ int) error { setPushback(ctx, "-1"); return errUnavailable }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newFixture(t, c.serve)
			outer := &retry.Breaker{Trip: retry.Consecutive(100)}
			call := outer.Guard(func(ctx context.Context) error { return s.call(retrygrpc.WithPolicy(ctx, c.policy), c.method) })
			require.ErrorIs(t, retry.Run(t.Context(), retry.Constant(0).Limit(2), call), retry.ErrExhausted)
			assert.EqualValues(t, 3, s.requestCount.Load())
			assert.Equal(t, 3, outer.Stats().Failures)
		})
	}
}

func TestOuterLoop_ObeysRetryInfo(t *testing.T) {
	for _, code := range []codes.Code{codes.Unavailable, codes.Aborted} {
		synctest.Test(t, func(t *testing.T) {
			s, startTime := newMemoryFixture(t, respondInOrder(newRetryInfoError(code, time.Minute), nil)), time.Now()
			s.Policy.Schedule = retry.Steps()
			require.NoError(t, retry.Run(t.Context(), retry.Steps(0), func(ctx context.Context) error { return s.call(ctx, put) }))
			assert.GreaterOrEqual(t, time.Since(startTime), time.Minute, code)
		})
	}
}

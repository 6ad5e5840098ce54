package retrygrpc_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
)

// failingCredentials fail with an error, or else give a value that can't be sent.
type failingCredentials struct {
	err    error
	secure bool
}

func (c failingCredentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "line\nbreak"}, c.err
}

func (c failingCredentials) RequireTransportSecurity() bool { return c.secure }

func TestBreaker_ExcludesClientErrors(t *testing.T) {
	type clientError struct {
		metadata metadata.MD
		request  string
		option   grpc.CallOption
	}
	creds := func(c failingCredentials) clientError { return clientError{option: grpc.PerRPCCredentials(c)} }
	clientErrors := map[string]clientError{
		"a metadata value that isn't ASCII":   {metadata: metadata.Pairs("user", "José")},
		"a metadata key with a space":         {metadata: metadata.MD{"a b": {"c"}}},
		"more metadata than the server takes": {metadata: metadata.Pairs("big", strings.Repeat("x", 5000))},
		"credentials that fail":               creds(failingCredentials{err: errors.New("expired")}),
		"credentials that can't be sent":      creds(failingCredentials{}),
		"credentials that need TLS":           creds(failingCredentials{secure: true}),
		"a compressor that isn't installed":   {option: grpc.UseCompressor("missing")},
		"a codec that isn't installed":        {option: grpc.CallContentSubtype("missing")},
		"a request that can't be encoded":     {request: "\xff"},
		"a request over the client's limit":   {request: "too long", option: grpc.MaxCallSendMsgSize(1)},
		"a request over the server's limit":   {request: strings.Repeat("x", 2000)},
	}
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		for name, m := range clientErrors {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := newMemoryFixture(t, respondInOrder(status.Error(codes.Internal, "broken"), nil))
					s.Breakers, s.Throttle, s.Retryable = newBreakerGroup(1), true, func(err error) bool { return status.Convert(err).Message() != "broken" }
					callWithClientError := func() {
						s.attemptCount.Store(0)
						options := []grpc.CallOption{cmp.Or[grpc.CallOption](m.option, grpc.EmptyCallOption{})}
						_, err := s.callWithRequest(metadata.NewOutgoingContext(t.Context(), m.metadata), method, m.request, options...)
						require.Error(t, err)
						assert.False(t, retry.IsPermanent(err))
						assert.EqualValues(t, 1, s.attemptCount.Load(), err)
					}
					callWithClientError() // on a channel that is not yet connected
					callWithClientError()
					assert.Equal(t, retry.Closed, s.getBreaker().State(), "it was counted")

					require.Error(t, s.call(t.Context(), method))
					time.Sleep(time.Minute)
					callWithClientError()
					assert.Equal(t, retry.HalfOpen, s.getBreaker().State(), "it was taken for a probe")
					require.NoError(t, s.call(t.Context(), method))
					assert.Empty(t, s.filterEvents(retry.Throttled))
				})
			})
		}
	})
}

// flakyCredentials return UNAVAILABLE while failureCount is positive.
type flakyCredentials struct{ failureCount atomic.Int32 }

func (c *flakyCredentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if c.failureCount.Add(-1) >= 0 {
		return nil, status.Error(codes.Unavailable, "token service is restarting")
	}
	return nil, nil
}

func (*flakyCredentials) RequireTransportSecurity() bool { return false }

func TestCallCredentials_UnavailableIsRetriedAndNotCounted(t *testing.T) {
	runForMethods(t, []string{put, add, drain, upload}, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			creds := new(flakyCredentials)
			s := newMemoryFixture(t, respondInOrder(nil, status.Error(codes.Internal, "broken"), nil), grpc.WithPerRPCCredentials(creds))
			s.Breakers = newBreakerGroup(1)
			creds.failureCount.Store(2)
			require.NoError(t, s.call(t.Context(), method))
			assert.EqualValues(t, 3, s.attemptCount.Load())
			assert.EqualValues(t, 1, s.requestCount.Load())

			require.Error(t, s.call(t.Context(), put))
			time.Sleep(time.Minute)
			creds.failureCount.Store(100)
			require.ErrorContains(t, s.call(t.Context(), method), "token service is restarting")
			assert.Equal(t, retry.HalfOpen, s.getBreaker().State(), "an unsent attempt is not a probe")
		})
	})
}

func TestConnectionError_UsesSharedTable(t *testing.T) {
	for message, expected := range map[string]struct{ attemptCount, failureCount int }{
		"connect: connection refused":               {3, 3},
		"lookup users.test: server misbehaving":     {3, 3},
		"remote error: tls: internal error":         {3, 3},
		"lookup users.test: no such host":           {1, 1},
		"remote error: tls: certificate required":   {1, 1},
		"address a:b:c: too many colons in address": {1, 0},
	} {
		s := newClient(t, "unused", grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.New(message) }))
		s.Breakers = newBreakerGroup(100)
		assert.Equal(t, codes.Unavailable, status.Code(s.call(t.Context(), add)))
		assert.EqualValues(t, expected.attemptCount, s.attemptCount.Load(), message)
		assert.Equal(t, expected.failureCount, s.getBreaker().Stats().Failures, message)
	}
}

func TestConnectionError_IgnoresTextFromServer(t *testing.T) {
	const forwarded = `connection error: desc = "transport: Error while dialing: lookup db: no such host"`
	s := newFixture(t, respondInOrder(status.Error(codes.Unavailable, forwarded), nil))
	require.NoError(t, s.call(t.Context(), put))
}

func TestBreaker_CountsSlowCanceledCall(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		for cancelDelay, expected := range map[time.Duration]retry.State{time.Millisecond: retry.Closed, 2 * time.Second: retry.Open} {
			synctest.Test(t, func(t *testing.T) {
				s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
				s.Policy.Breaker = &retry.Breaker{Trip: retry.Consecutive(1), SlowCall: time.Second}
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(cancelDelay, cancel)
				assert.Equal(t, codes.Canceled, status.Code(s.call(ctx, method)))
				assert.Equal(t, expected, s.Policy.Breaker.State())
			})
		}
	})
}

func TestBreaker_ExcludesDeadlineBelowBaseline(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return respondAfter(ctx, 50*time.Millisecond, nil) })
			s.Breakers = new(retry.Group)
			for range 10 {
				require.NoError(t, s.call(t.Context(), method))
			}
			for range 50 {
				ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
				assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(ctx, method)))
				cancel()
			}
			assert.Zero(t, s.getBreaker().Stats().Failures)
		})
	})
}

func TestBreaker_CountsServerEncodingError(t *testing.T) {
	s := newFixture(t, respondAlways(status.Error(codes.Internal, "grpc: error while marshaling: string field contains invalid UTF-8")))
	s.Breakers = newBreakerGroup(1)
	require.Error(t, s.call(t.Context(), put))
	assert.Equal(t, retry.Open, s.getBreaker().State())
}

// A droppingPicker is a load balancer that drops every call.
type droppingPicker struct{ picks *atomic.Int32 }

func (d droppingPicker) Build(base.PickerBuildInfo) balancer.Picker { return d }

func (d droppingPicker) Pick(balancer.PickInfo) (balancer.PickResult, error) {
	d.picks.Add(1)
	return balancer.PickResult{}, status.Error(codes.Unavailable, "dropped")
}

var drops atomic.Int32

func init() {
	balancer.Register(base.NewBalancerBuilder("dropper", droppingPicker{&drops}, base.Config{}))
}

func TestLoadBalancerDrop_NotRetried(t *testing.T) {
	runForMethods(t, []string{put, add, watch, upload}, func(t *testing.T, method string) {
		s := newFixture(t, respondAlways(nil), grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"dropper": {}}]}`))
		s.Breakers = newBreakerGroup(1)
		for range 3 {
			drops.Store(0)
			assert.Equal(t, "dropped", status.Convert(s.call(t.Context(), method)).Message())
			assert.EqualValues(t, 1, drops.Load())
		}
	})
}

// A downBalancer has no connection, and fails every pick with err.
type downBalancer struct {
	balancer.Balancer
	conn balancer.ClientConn
	err  error
}

func (b downBalancer) Name() string { return "down" }
func (b downBalancer) Close()       {}
func (b downBalancer) ExitIdle()    {}

func (b downBalancer) Build(conn balancer.ClientConn, _ balancer.BuildOptions) balancer.Balancer {
	b.conn = conn
	return b
}

func (b downBalancer) UpdateClientConnState(balancer.ClientConnState) error {
	b.conn.UpdateState(balancer.State{ConnectivityState: connectivity.TransientFailure, Picker: base.NewErrPicker(b.err)})
	return nil
}

func TestLoadBalancerDrop_NotRetriedInTransientFailure(t *testing.T) {
	for _, test := range []struct {
		pickErr                error
		attemptCount, failures int
	}{
		{status.Error(codes.Unavailable, "RPC is dropped"), 1, 0},
		{status.Error(codes.Unavailable, "Drop: over capacity"), 1, 0},
		{status.Error(codes.Unavailable, "max requests 1024 exceeded on service users"), 1, 0},
		{errors.New("no backends"), 3, 3},
		{errors.New("last connection error: the proxy dropped it"), 3, 3},
		{errors.New("name resolver error: no address for drop.example"), 3, 3},
	} {
		balancer.Register(downBalancer{err: test.pickErr})
		for _, method := range []string{put, add, watch, upload} {
			s := newClient(t, "unused", grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"down": {}}]}`))
			s.Breakers = newBreakerGroup(100)
			assert.Equal(t, codes.Unavailable, status.Code(s.call(t.Context(), method)))
			assert.EqualValues(t, test.attemptCount, s.attemptCount.Load(), "%s: %v", method, test.pickErr)
			assert.Equal(t, test.failures, s.getBreaker().Stats().Failures, "%s: %v", method, test.pickErr)
		}
	}
}

func TestTLS_PermanentErrorIsNotRetried(t *testing.T) {
	selfSigned := httptest.NewUnstartedServer(nil)
	selfSigned.StartTLS()
	selfSigned.Close()
	for name, serverCreds := range map[string]credentials.TransportCredentials{
		"an unknown certificate": credentials.NewServerTLSFromCert(&selfSigned.TLS.Certificates[0]),
		"no TLS":                 insecure.NewCredentials(),
	} {
		t.Run(name, func(t *testing.T) {
			s, listener := &fixture{serve: respondAlways(nil)}, listen(t)
			s.start(t, listener, grpc.Creds(serverCreds))
			s.dial(t, listener.Addr().String(), grpc.WithTransportCredentials(credentials.NewTLS(new(tls.Config))))
			s.Breakers = newBreakerGroup(100)
			err := s.call(t.Context(), put)
			assert.EqualValues(t, 1, s.attemptCount.Load(), err)
			assert.Equal(t, 1, s.getBreaker().Stats().Failures)
		})
	}
}

func TestBreaker_OneCallCannotOpenDefault(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s := newMemoryFixture(t, respondAlways(errUnavailable))
			s.Breakers, s.DisableBudget = new(retry.Group), true
			s.Policy.Schedule = retry.Constant(time.Second).Limit(19)
			require.ErrorIs(t, s.call(t.Context(), method), retry.ErrExhausted)
			assert.EqualValues(t, 20, s.requestCount.Load())
			assert.Equal(t, retry.Closed, s.getBreaker().State())
			for range 9 {
				require.Error(t, s.call(t.Context(), method))
			}
			assert.Equal(t, retry.Open, s.getBreaker().State(), "ten calls can")
		})
	})
}

func TestIsFailure_ClassifiesTimeouts(t *testing.T) {
	onlyInternal := func(err error) bool { return status.Code(err) == codes.Internal }
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		for name, c := range map[string]struct {
			set      func(*fixture)
			expected retry.State
		}{
			"by default they count":      {func(*fixture) {}, retry.Open},
			"the interceptor's declines": {func(s *fixture) { s.IsFailure = onlyInternal }, retry.Closed},
			"the breaker's declines":     {func(s *fixture) { s.getBreaker().IsFailure = onlyInternal }, retry.Closed},
		} {
			for _, attemptTimeout := range []time.Duration{0, time.Millisecond} {
				t.Run(fmt.Sprint(name, ", AttemptTimeout ", attemptTimeout), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
						s.Breakers, s.Policy.AttemptTimeout = newBreakerGroup(1), attemptTimeout
						c.set(s)
						ctx, cancel := context.WithTimeout(t.Context(), time.Second)
						defer cancel()
						require.Error(t, s.call(ctx, method))
						assert.Equal(t, c.expected, s.getBreaker().State())
						if c.expected == retry.Closed && attemptTimeout > 0 {
							assert.Greater(t, s.requestCount.Load(), int32(1), "it is still retried")
						}
					})
				})
			}
		}
	})
}

func TestBreaker_DeclinedTimeoutIsNotSuccessfulProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondInOrder(status.Error(codes.Internal, ""), status.Error(codes.DeadlineExceeded, "")))
		s.Breakers, s.IsFailure = newBreakerGroup(1), func(err error) bool { return status.Code(err) == codes.Internal }
		require.Error(t, s.call(t.Context(), put))
		time.Sleep(time.Minute)
		require.Error(t, s.call(t.Context(), put))
		assert.Equal(t, retry.HalfOpen, s.getBreaker().State())
	})
}

func TestBreaker_ExcludesCanceledProbe(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			s := newMemoryFixture(t, func(ctx context.Context, n int) error {
				if n == 1 {
					return errUnavailable
				}
				cancel()
				return blockUntilCanceled(ctx)
			})
			s.Breakers = newBreakerGroup(1)
			require.Error(t, s.call(ctx, method))
			time.Sleep(time.Minute)
			assert.Equal(t, codes.Canceled, status.Code(s.call(ctx, method)))
			synctest.Wait()
			assert.Equal(t, retry.HalfOpen, s.getBreaker().State())
		})
	})
}

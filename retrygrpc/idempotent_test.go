package retrygrpc_test

import (
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

func TestDefaultIdempotent_ReadsOptionNotName(t *testing.T) {
	for _, method := range []string{get, put, watch, "retrytest.Store/Get"} {
		assert.True(t, retrygrpc.DefaultIdempotent(method), method)
	}
	for _, method := range []string{
		add, drain, "/retrytest.Store/GetNext", "/retrytest.Store/GetMissing", "/other.Store/Get", "/retrytest.Store.Get",
		"/google.protobuf.StringValue/value", "/retrytest.Store/Get/more", "/retrytest.Store/", "/", "", "/\xff/\x00",
	} {
		assert.False(t, retrygrpc.DefaultIdempotent(method), method)
	}
}

func TestWrite_NotResentIfPossiblyApplied(t *testing.T) {
	responses := map[string]func(*fixture, context.Context) error{
		"the server says UNAVAILABLE": func(*fixture, context.Context) error { return errUnavailable },
		"the connection drops":        func(s *fixture, _ context.Context) error { s.dropConnections(); return nil },
		"the server forwards its own refused dial": func(*fixture, context.Context) error {
			return status.Error(codes.Unavailable, `connection error: desc = "transport: Error while dialing: refused"`)
		},
		"the server forwards its own refused stream": func(*fixture, context.Context) error {
			return status.Error(codes.Unavailable, "stream terminated by RST_STREAM with error code: REFUSED_STREAM")
		},
	}
	runForMethods(t, nonIdempotentMethods, func(t *testing.T, method string) {
		for name, response := range responses {
			t.Run(name, func(t *testing.T) {
				var s *fixture
				ready := make(chan struct{})
				s = newFixture(t, func(ctx context.Context, _ int) error { <-ready; return response(s, ctx) })
				s.Breakers = newBreakerGroup(100)
				close(ready)
				assert.Equal(t, codes.Unavailable, status.Code(s.call(t.Context(), method)))
				assert.EqualValues(t, 1, s.attemptCount.Load())
				assert.Equal(t, 1, s.getBreaker().Stats().Failures)
				require.ErrorContains(t, s.getGaveUpError(t), "not idempotent")
			})
		}
		t.Run("it runs into AttemptTimeout", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
				s.Policy.AttemptTimeout = time.Second
				assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(t.Context(), method)))
				assert.EqualValues(t, 1, s.attemptCount.Load())
				require.ErrorContains(t, s.getGaveUpError(t), "not idempotent")
			})
		})
		t.Run("Retryable accepts everything", func(t *testing.T) {
			s := newFixture(t, respondAlways(status.Error(codes.Internal, "half done")))
			s.Retryable = func(error) bool { return true }
			require.Error(t, s.call(t.Context(), method))
			assert.EqualValues(t, 1, s.attemptCount.Load())
		})
		t.Run("a proxy responds with 502", func(t *testing.T) {
			proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				http.Error(w, `connection error: desc = "transport: Error while dialing`, http.StatusBadGateway)
			}))
			proxy.Config.Protocols = new(http.Protocols)
			proxy.Config.Protocols.SetUnencryptedHTTP2(true)
			proxy.Start()
			t.Cleanup(proxy.Close)
			s := newClient(t, proxy.Listener.Addr().String())
			assert.Equal(t, codes.Unavailable, status.Code(s.call(t.Context(), method)))
			assert.EqualValues(t, 1, s.attemptCount.Load())
		})
	})
}

func TestWrite_NotResentIfCallOptionsAreDropped(t *testing.T) {
	dropOptions := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, _ ...grpc.CallOption) error {
		return next(ctx, method, req, reply, cc)
	}
	s := newFixture(t, respondAlways(errUnavailable), grpc.WithChainUnaryInterceptor(dropOptions))
	require.ErrorIs(t, s.call(t.Context(), add), errUnavailable)
	assert.EqualValues(t, 1, s.requestCount.Load())
}

type addresslessConn struct{ net.Conn }

func (addresslessConn) RemoteAddr() net.Addr { return nil }

func TestWrite_NotResentOnConnectionWithoutAddress(t *testing.T) {
	s := newFixture(t, respondAlways(errUnavailable), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		return addresslessConn{conn}, err
	}))
	s.Breakers = newBreakerGroup(100)
	require.ErrorIs(t, s.call(t.Context(), add), errUnavailable)
	assert.EqualValues(t, 1, s.requestCount.Load())
	assert.Equal(t, 1, s.getBreaker().Stats().Failures)
}

func TestIdempotent_OverridesOption(t *testing.T) {
	s := newFixture(t, respondAlways(errUnavailable))
	s.Idempotent = func(method string) bool { return method == add }
	require.Error(t, s.call(t.Context(), add))
	assert.EqualValues(t, 3, s.requestCount.Swap(0))
	require.Error(t, s.call(t.Context(), get))
	assert.EqualValues(t, 1, s.requestCount.Load())
}

func TestWrite_ResentAfterPushback(t *testing.T) {
	runForMethods(t, nonIdempotentMethods, func(t *testing.T, method string) {
		for _, code := range []codes.Code{codes.Unavailable, codes.ResourceExhausted} {
			t.Run(code.String()+" with pushback", func(t *testing.T) {
				s := newFixture(t, func(ctx context.Context, n int) error {
					if n > 1 {
						return nil
					}
					setPushback(ctx, "1")
					return status.Error(code, "later")
				})
				require.NoError(t, s.call(t.Context(), method))
			})
		}
	})
}

func TestWrite_NotResentAfterForwardedRetryInfo(t *testing.T) {
	runForMethods(t, nonIdempotentMethods, func(t *testing.T, method string) {
		for _, code := range []codes.Code{codes.Unavailable, codes.ResourceExhausted} {
			forwarded := newRetryInfoError(code, time.Millisecond)
			s := newFixture(t, respondAlways(forwarded))
			s.Throttle = true
			err := s.call(t.Context(), method)
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.True(t, proto.Equal(status.Convert(forwarded).Proto(), status.Convert(err).Proto()), err)
			assert.EqualValues(t, 1, s.requestCount.Load())
		}
	})
}

var ambiguousCodes = []codes.Code{
	codes.Canceled, codes.Unknown, codes.DeadlineExceeded, codes.ResourceExhausted, codes.Internal, codes.Unavailable, codes.DataLoss,
}

func TestErrOutcomeUnknown_MatchesAmbiguousCodesOfWrites(t *testing.T) {
	runForMethods(t, []string{get, put, add, watch, drain, upload}, func(t *testing.T, method string) {
		for _, sendsHeaders := range []bool{false, true} {
			var serverErr atomic.Pointer[error]
			s := newFixture(t, func(ctx context.Context, _ int) error {
				if sendsHeaders {
					_ = grpc.SendHeader(ctx, nil)
				}
				return *serverErr.Load()
			})
			s.DisableBudget = true
			for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
				expected, err := status.New(code, "message").WithDetails(&errdetails.ErrorInfo{Reason: "WHY"})
				require.NoError(t, err)
				serverErr.Store(new(expected.Err()))
				err = s.call(t.Context(), method)
				isWrite := method != get && method != watch
				assert.Equal(t, isWrite && slices.Contains(ambiguousCodes, code), errors.Is(err, retry.ErrOutcomeUnknown), err)
				assert.True(t, proto.Equal(expected.Proto(), status.Convert(err).Proto()), err)
			}
		}
	})
}

func TestErrOutcomeUnknown_MatchesWhenCallerStopsWaiting(t *testing.T) {
	runForMethods(t, []string{put, add, drain, upload}, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			err := s.call(ctx, method)
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
			require.NotErrorIs(t, s.call(ctx, method), retry.ErrOutcomeUnknown, "the second call is never sent")
		})
	})
}

func TestErrOutcomeUnknown_MatchesOversizedResponseButNotRequest(t *testing.T) {
	s := newFixture(t, respondAlways(nil))
	require.ErrorIs(t, s.call(t.Context(), add, grpc.MaxCallRecvMsgSize(1)), retry.ErrOutcomeUnknown)
	err := s.call(t.Context(), add, grpc.MaxCallSendMsgSize(1))
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
	assert.EqualValues(t, 1, s.requestCount.Load())
}

// A rejectingServer is an HTTP/2 server that responds to each new stream with one frame.
type rejectingServer struct {
	listener net.Listener
	streams  atomic.Int32
	reject   func(r *rejectingServer, framer *http2.Framer, stream uint32) error
}

func newRejectingServer(t *testing.T, reject func(r *rejectingServer, framer *http2.Framer, stream uint32) error) *rejectingServer {
	t.Helper()
	return startRejectingServer(listen(t), reject)
}

func startRejectingServer(listener net.Listener, reject func(r *rejectingServer, framer *http2.Framer, stream uint32) error) *rejectingServer {
	r := &rejectingServer{listener: listener, reject: reject}
	go func() {
		for {
			conn, err := r.listener.Accept()
			if err != nil {
				return
			}
			go r.serve(conn)
		}
	}()
	return r
}

func (r *rejectingServer) serve(conn net.Conn) {
	defer conn.Close()
	if _, err := io.ReadFull(conn, make([]byte, len(http2.ClientPreface))); err != nil {
		return
	}
	framer := http2.NewFramer(conn, conn)
	for err := framer.WriteSettings(); err == nil; {
		var frame http2.Frame
		frame, err = framer.ReadFrame()
		if headers, ok := frame.(*http2.HeadersFrame); ok {
			r.streams.Add(1)
			err = r.reject(r, framer, headers.StreamID)
		}
	}
}

func TestWrite_ResentIfUnprocessed(t *testing.T) {
	runForMethods(t, nonIdempotentMethods, func(t *testing.T, method string) {
		requireRetried := func(t *testing.T, s *fixture, code codes.Code) {
			t.Helper()
			s.Breakers = newBreakerGroup(100)
			err := s.call(t.Context(), method)
			assert.Equal(t, code, status.Code(err))
			require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.EqualValues(t, 3, s.attemptCount.Load(), s.getGaveUpError(t))
			assert.Equal(t, 3, s.getBreaker().Stats().Failures)
		}
		t.Run("the dial is refused", func(t *testing.T) { requireRetried(t, newClient(t, "nowhere", withRefusedDials()), codes.Unavailable) })
		t.Run("the dial hangs past AttemptTimeout", func(t *testing.T) {
			s := newClient(t, "nowhere", grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return nil, blockUntilCanceled(ctx) }))
			s.Policy.AttemptTimeout = time.Millisecond
			requireRetried(t, s, codes.DeadlineExceeded)
		})
		t.Run("the server closes the connection before its preface", func(t *testing.T) {
			requireRetried(t, newClient(t, "nowhere", grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
				clientEnd, serverEnd := net.Pipe()
				return clientEnd, serverEnd.Close()
			})), codes.Unavailable)
		})
		for name, reject := range map[string]func(*rejectingServer, *http2.Framer, uint32) error{
			"every stream is refused": func(_ *rejectingServer, framer *http2.Framer, stream uint32) error {
				return framer.WriteRSTStream(stream, http2.ErrCodeRefusedStream)
			},
			"every connection is draining": func(_ *rejectingServer, framer *http2.Framer, _ uint32) error {
				return framer.WriteGoAway(0, http2.ErrCodeNo, nil)
			},
			"the server shuts down, and grpc's own retry finds no connection": func(r *rejectingServer, framer *http2.Framer, _ uint32) error {
				_ = r.listener.Close()
				return framer.WriteGoAway(0, http2.ErrCodeNo, nil)
			},
		} {
			t.Run(name, func(t *testing.T) {
				requireRetried(t, newClient(t, newRejectingServer(t, reject).listener.Addr().String()), codes.Unavailable)
			})
		}
	})
}

// A requestDelayer pauses between the headers of each stream and its request message.
type requestDelayer struct{}

func (requestDelayer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (requestDelayer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (requestDelayer) HandleConn(context.Context, stats.ConnStats)                       {}

func (requestDelayer) HandleRPC(_ context.Context, event stats.RPCStats) {
	if _, ok := event.(*stats.OutHeader); ok {
		time.Sleep(time.Millisecond)
	}
}

func TestCall_ResentIfTransparentRetryEndsBeforeRequest(t *testing.T) {
	refuseSecondStreamEarly := func(r *rejectingServer, framer *http2.Framer, stream uint32) error {
		if r.streams.Load()%2 == 1 {
			time.Sleep(time.Second)
		}
		return framer.WriteRSTStream(stream, http2.ErrCodeRefusedStream)
	}
	runForMethods(t, []string{get, add, watch, drain}, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			listener := bufconn.Listen(1 << 16)
			t.Cleanup(func() { _ = listener.Close() })
			r := startRejectingServer(listener, refuseSecondStreamEarly)
			s := newClient(t, "memory", withMemoryDialer(listener), grpc.WithStatsHandler(requestDelayer{}))
			err := s.call(t.Context(), method)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
			assert.EqualValues(t, 3, s.attemptCount.Load())
			assert.EqualValues(t, 6, r.streams.Load())
		})
	})
}

func TestWrite_NotResentAfterEOFFromInterceptor(t *testing.T) {
	replaceResult := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		_ = next(ctx, method, req, reply, cc, opts...)
		return io.EOF
	}
	for _, response := range []error{nil, errUnavailable} {
		s := newFixture(t, respondAlways(response), grpc.WithChainUnaryInterceptor(replaceResult))
		require.ErrorIs(t, s.call(t.Context(), add), retry.ErrOutcomeUnknown)
		assert.EqualValues(t, 1, s.requestCount.Load())
	}
}

func TestWrite_NotResentAfterOtherStreamResets(t *testing.T) {
	runForMethods(t, nonIdempotentMethods, func(t *testing.T, method string) {
		for code := http2.ErrCodeNo; code <= http2.ErrCodeHTTP11Required; code++ {
			if code == http2.ErrCodeRefusedStream {
				continue
			}
			r := newRejectingServer(t, func(_ *rejectingServer, framer *http2.Framer, stream uint32) error {
				return framer.WriteRSTStream(stream, code)
			})
			s := newClient(t, r.listener.Addr().String())
			s.Retryable = func(error) bool { return true }
			require.Error(t, s.call(t.Context(), method))
			assert.EqualValues(t, 1, r.streams.Load(), code)
		}
	})
}

func TestWrite_ConflictAfterPossiblyAppliedAttempt(t *testing.T) {
	aborted := status.Error(codes.Aborted, "still running")
	t.Run("ABORTED is retried until the real response comes", func(t *testing.T) {
		require.NoError(t, newFixture(t, respondInOrder(errUnavailable, aborted, nil)).call(t.Context(), put))
	})
	for _, code := range []codes.Code{codes.Aborted, codes.AlreadyExists, codes.FailedPrecondition} {
		conflict := status.Error(code, "taken")
		t.Run(code.String()+" has the earlier code", func(t *testing.T) {
			s := newFixture(t, respondInOrder(errUnavailable, conflict))
			err := s.call(t.Context(), put)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			assert.Contains(t, status.Convert(err).Message(), code.String()+": taken")
			require.ErrorIs(t, err, conflict)
			require.ErrorContains(t, s.getGaveUpError(t), "an earlier attempt")
			assert.Empty(t, s.filterEvents(retry.Recovered))
			assert.False(t, retry.IsPermanent(err))
		})
		t.Run(code.String()+" keeps its code when no earlier attempt had an effect", func(t *testing.T) {
			assert.Equal(t, code, status.Code(newFixture(t, respondInOrder(errUnavailable, conflict)).call(t.Context(), get)))
			s := newFixture(t, func(ctx context.Context, n int) error {
				if n > 1 {
					return conflict
				}
				setPushback(ctx, "0")
				return errUnavailable
			})
			assert.Equal(t, code, status.Code(s.call(t.Context(), put)))
		})
	}
	t.Run("other responses keep their code", func(t *testing.T) {
		assert.Equal(t, codes.NotFound, status.Code(newFixture(t, respondInOrder(errUnavailable, status.Error(codes.NotFound, ""))).call(t.Context(), put)))
	})
}

// The server commits the write, unless it asks for a retry. Then anything may happen.
func TestWrite_AppliedAtMostOnce(t *testing.T) {
	type step func(ctx context.Context, s *fixture, code codes.Code) error
	rejections := map[string]step{
		"pushback": func(ctx context.Context, _ *fixture, _ codes.Code) error {
			setPushback(ctx, "0")
			return errUnavailable
		},
	}
	afterCommitSteps := map[string]step{
		"succeed":     func(context.Context, *fixture, codes.Code) error { return nil },
		"unavailable": func(context.Context, *fixture, codes.Code) error { return errUnavailable },
		"fail":        func(_ context.Context, _ *fixture, code codes.Code) error { return status.Error(code, "failed") },
		"hang":        func(ctx context.Context, _ *fixture, _ codes.Code) error { return blockUntilCanceled(ctx) },
		"drop":        func(_ context.Context, s *fixture, _ codes.Code) error { s.dropConnections(); return nil },
		"response, drop": func(ctx context.Context, s *fixture, _ codes.Code) error {
			sendFirstMessage(ctx)
			s.dropConnections()
			return nil
		},
		"forwarded RetryInfo": func(_ context.Context, _ *fixture, code codes.Code) error { return newRetryInfoError(code, 0) },
		"bad pushback": func(ctx context.Context, _ *fixture, _ codes.Code) error {
			setPushback(ctx, "-1")
			return errUnavailable
		},
	}
	names := slices.Concat(slices.Sorted(maps.Keys(rejections)), slices.Sorted(maps.Keys(afterCommitSteps)))

	rapid.Check(t, func(t *rapid.T) {
		stepNames := rapid.SliceOfN(rapid.SampledFrom(names), 6, 6).Draw(t, "script")
		code := codes.Code(rapid.Uint32Range(1, 16).Draw(t, "code"))
		refusedDials := rapid.Int32Range(0, 2).Draw(t, "refused dials")
		maxBytes := rapid.SampledFrom([]int{math.MaxInt, math.MaxInt, 10, 50, 150, 200, 300}).Draw(t, "bytes until a connection is closed")

		var effects, dials atomic.Int32
		s, listener := new(fixture), listen(t)
		s.serve = func(ctx context.Context, n int) error {
			name := stepNames[(n-1)%len(stepNames)]
			if reject, ok := rejections[name]; ok {
				return reject(ctx, s, code)
			}
			effects.Add(1)
			return afterCommitSteps[name](ctx, s, code)
		}
		s.start(t, listener)
		fastRedial := grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 1, MaxDelay: time.Millisecond}, MinConnectTimeout: time.Minute})
		s.dial(t, listener.Addr().String(), fastRedial, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			if dials.Add(1) <= refusedDials {
				return nil, io.ErrClosedPipe
			}
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			return &truncatingConn{Conn: conn, remainingBytes: maxBytes}, err
		}))
		s.Policy = retry.Policy{Schedule: retry.Constant(time.Millisecond).Limit(5), AttemptTimeout: 20 * time.Millisecond}
		s.Hedge = 1
		if rapid.Bool().Draw(t, "Retryable accepts everything") {
			s.Retryable = func(error) bool { return true }
		}

		err := s.call(context.Background(), rapid.SampledFrom(nonIdempotentMethods).Draw(t, "method"))
		s.server.Stop() // and wait for its handlers
		require.LessOrEqual(t, effects.Load(), int32(1))
		if err == nil {
			require.EqualValues(t, 1, effects.Load())
		} else if effects.Load() == 1 && slices.Contains(ambiguousCodes, status.Code(err)) {
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
		}
	})
}

// A truncatingConn closes once a number of bytes have been written to it.
type truncatingConn struct {
	net.Conn
	remainingBytes int
}

func (c *truncatingConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p[:min(len(p), c.remainingBytes)])
	c.remainingBytes -= n
	if c.remainingBytes == 0 {
		return n, errors.Join(io.ErrClosedPipe, c.Close())
	}
	return n, err
}

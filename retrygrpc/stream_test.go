package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

func TestStream_RetryResendsRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondInOrder(errUnavailable, errUnavailable, nil))
		request := wrapperspb.String("first")
		stream, err := s.open(t.Context(), watch, request)
		require.NoError(t, err)
		request.Value = "reused"
		replies, err := readAll(stream)
		require.NoError(t, err)
		assert.Equal(t, []string{"reply 3"}, replies)
		assert.Equal(t, []string{"first", "first", "first"}, s.requests)
		assert.Len(t, s.filterEvents(retry.Recovered), 1)
	})
}

func TestStream_NoRetryAfterMessage(t *testing.T) {
	s := newFixture(t, func(ctx context.Context, _ int) error {
		sendFirstMessage(ctx)
		sendFirstMessage(ctx)
		return newRetryInfoError(codes.Unavailable, 0)
	})
	s.Breakers = newBreakerGroup(1)
	replies, err := s.callWithRequest(t.Context(), watch, "")
	assert.Equal(t, codes.Unavailable, status.Code(err))
	assert.Len(t, replies, 2)
	assert.EqualValues(t, 1, s.requestCount.Load())
	assert.Equal(t, retry.Closed, s.getBreaker().State())
}

func TestStream_RetriedBeforeFirstRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, respondInOrder(errUnavailable, nil))
		s.Breakers, s.Policy.WaitWhenOpen, s.Policy.AttemptTimeout = newBreakerGroup(1), true, time.Second
		stream, err := s.open(t.Context(), watch, new(stringValue))
		require.NoError(t, err)
		synctest.Wait()
		assert.Equal(t, retry.Open, s.getBreaker().State())
		time.Sleep(time.Hour)
		assert.Equal(t, retry.Closed, s.getBreaker().State())
		replies, err := readAll(stream)
		require.NoError(t, err)
		assert.Equal(t, []string{"reply 2"}, replies)
	})
}

func TestStream_MetadataComesFromLastAttempt(t *testing.T) {
	for _, last := range []error{nil, errUnavailable} {
		s := newFixture(t, func(ctx context.Context, n int) error {
			_ = grpc.SetTrailer(ctx, metadata.Pairs("attempt", strconv.Itoa(n)))
			if n < 3 || last != nil {
				return errUnavailable
			}
			return grpc.SetHeader(ctx, metadata.Pairs("began", "yes"))
		})
		stream, err := s.open(t.Context(), watch, new(stringValue))
		require.NoError(t, err)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Equal(t, last == nil, header["began"] != nil)
		_, err = readAll(stream)
		assert.Equal(t, status.Code(last), status.Code(err))
		assert.Equal(t, []string{"3"}, stream.Trailer()["attempt"])
		require.Error(t, stream.Context().Err())
	}
}

func TestStream_EmptySucceeds(t *testing.T) {
	s, listener := new(fixture), listen(t)
	s.start(t, listener, grpc.StreamInterceptor(func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error { return nil }))
	s.dial(t, listener.Addr().String())
	s.Breakers = newBreakerGroup(1)
	stream, err := s.open(t.Context(), watch, new(stringValue))
	require.NoError(t, err)
	assert.Same(t, io.EOF, stream.RecvMsg(new(stringValue)))
	assert.Same(t, io.EOF, stream.RecvMsg(new(stringValue)))
	assert.EqualValues(t, 1, s.attemptCount.Load())
	assert.Equal(t, retry.Closed, s.getBreaker().State())
}

// A wrappingStream turns every error of its stream into one that wraps io.EOF.
type wrappingStream struct{ grpc.ClientStream }

func (s wrappingStream) RecvMsg(m any) error {
	return fmt.Errorf("%w: %w", s.ClientStream.RecvMsg(m), io.EOF)
}

func TestStream_WrappedEOFIsFailure(t *testing.T) {
	wrapping := func(ctx context.Context, d *grpc.StreamDesc, cc *grpc.ClientConn, m string, open grpc.Streamer, o ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := open(ctx, d, cc, m, o...)
		return wrappingStream{stream}, err
	}
	stream, err := newFixture(t, respondAlways(errUnavailable), grpc.WithChainStreamInterceptor(wrapping)).open(t.Context(), watch, new(stringValue))
	require.NoError(t, err)
	require.ErrorIs(t, stream.RecvMsg(new(stringValue)), errUnavailable)
}

func TestStream_ConcurrentSendAndReceive(t *testing.T) {
	s := newFixture(t, respondInOrder(errUnavailable, nil))
	stream, err := s.conn.NewStream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, watch)
	require.NoError(t, err)
	sent := make(chan error)
	go func() { sent <- stream.SendMsg(new(stringValue)) }()
	replies, err := readAll(stream)
	require.NoError(t, errors.Join(<-sent, err))
	assert.Equal(t, codes.Internal, status.Code(stream.SendMsg(new(stringValue))), "a second request")
	assert.Equal(t, []string{"reply 2"}, replies)
}

func TestStream_AttemptTimeoutEndsAtHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var openContexts []context.Context
		flaky := func(ctx context.Context, d *grpc.StreamDesc, cc *grpc.ClientConn, m string, open grpc.Streamer, o ...grpc.CallOption) (grpc.ClientStream, error) {
			openContexts = append(openContexts, ctx)
			switch len(openContexts) {
			case 1:
				return nil, errUnavailable
			case 2:
				<-ctx.Done()
			}
			return open(ctx, d, cc, m, o...)
		}
		s := newMemoryFixture(t, func(ctx context.Context, n int) error {
			if n == 1 {
				return blockUntilCanceled(ctx)
			}
			_ = grpc.SendHeader(ctx, nil)
			time.Sleep(time.Hour)
			return nil
		}, grpc.WithChainStreamInterceptor(flaky))
		s.Policy.AttemptTimeout = time.Second
		replies, err := s.callWithRequest(t.Context(), watch, "")
		require.NoError(t, err)
		assert.Equal(t, []string{"reply 2"}, replies)
		require.Len(t, openContexts, 4)
		for _, ctx := range openContexts {
			require.Error(t, ctx.Err(), "a context was not canceled")
		}
	})
}

func TestStream_ClientStreamRetriesOnlyOpening(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var openContexts []context.Context
		flaky := func(ctx context.Context, d *grpc.StreamDesc, cc *grpc.ClientConn, m string, open grpc.Streamer, o ...grpc.CallOption) (grpc.ClientStream, error) {
			openContexts = append(openContexts, ctx)
			if len(openContexts) == 1 {
				return nil, errUnavailable
			}
			return open(ctx, d, cc, m, o...)
		}
		s := newMemoryFixture(t, func(context.Context, int) error { time.Sleep(time.Hour); return errUnavailable }, grpc.WithChainStreamInterceptor(flaky))
		s.Policy.AttemptTimeout = time.Second
		require.ErrorIs(t, s.call(t.Context(), upload), errUnavailable)
		assert.EqualValues(t, 1, s.requestCount.Load())
		require.Len(t, openContexts, 2)
		require.Error(t, openContexts[1].Err(), "a context was not canceled")
	})
}

func TestStream_OutlivesAttemptTimeoutAndHedgeOfOuterLoop(t *testing.T) {
	type op = retry.Op[grpc.ClientStream]
	for name, wrap := range map[string]func(op) op{
		"AttemptTimeout": func(open op) op { return retry.With(retry.Policy{AttemptTimeout: time.Second}, open) },
		"Hedge":          func(open op) op { return retry.Hedge(retry.Steps(time.Second), open, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newMemoryFixture(t, func(ctx context.Context, _ int) error {
					time.Sleep(time.Hour)
					sendFirstMessage(ctx)
					return blockUntilCanceled(ctx)
				})
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				stream, err := wrap(func(ctx context.Context) (grpc.ClientStream, error) { return s.open(ctx, watch, new(stringValue)) })(ctx)
				require.NoError(t, err)
				require.NoError(t, stream.RecvMsg(new(stringValue)))
				runtime.GC()
				cancel()
				assert.Equal(t, codes.Canceled, status.Code(stream.RecvMsg(new(stringValue))))
			})
		})
	}
}

func TestStream_OnFinishRunsOnce(t *testing.T) {
	for name, c := range map[string]struct {
		serve    handler
		expected codes.Code
	}{
		"it recovers":    {respondInOrder(errUnavailable, nil), codes.OK},
		"it gives up":    {respondAlways(errUnavailable), codes.Unavailable},
		"it fails later": {func(ctx context.Context, _ int) error { sendFirstMessage(ctx); return status.Error(codes.DataLoss, "") }, codes.DataLoss},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var finished []codes.Code
			err := newFixture(t, c.serve).call(ctx, watch, grpc.OnFinish(func(err error) {
				finished = append(finished, status.Code(err))
				cancel()
			}))
			assert.Equal(t, c.expected, status.Code(err))
			assert.Equal(t, []codes.Code{c.expected}, finished)
		})
	}
}

// synctest fails the test if a goroutine is left.
func TestStream_UnreadLeaksNoGoroutine(t *testing.T) {
	for _, end := range []string{"cancel", "close"} {
		synctest.Test(t, func(t *testing.T) {
			s := newMemoryFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			finished := make(chan error)
			_, err := s.open(ctx, watch, new(stringValue), grpc.OnFinish(func(err error) { finished <- err }))
			require.NoError(t, err)
			synctest.Wait()
			if end == "cancel" {
				cancel()
			} else {
				require.NoError(t, s.conn.Close())
			}
			require.Error(t, <-finished)
		})
	}
}

func TestStream_HookPanicReachesCaller(t *testing.T) {
	s := newFixture(t, respondAlways(errUnavailable))
	s.Policy.OnEvent = func(context.Context, retry.Event) { panic("hook") }
	defer func() { assert.Regexp(t, `(?s)panicked: hook.*stream_test\.go`, recover()) }()
	_ = s.call(t.Context(), watch)
}

func TestStream_NestedInterceptors(t *testing.T) {
	inner := &retrygrpc.Interceptor{Policy: retry.Policy{Schedule: retry.Constant(0).Limit(1)}}
	s := newFixture(t, respondInOrder(errUnavailable, errUnavailable, errUnavailable, nil), grpc.WithChainStreamInterceptor(inner.Stream))
	replies, err := s.callWithRequest(t.Context(), watch, "")
	require.NoError(t, err)
	assert.Equal(t, []string{"reply 4"}, replies)
}

// A headerlessStream is like that of an in-process transport.
type headerlessStream struct {
	grpc.ClientStream
	messages int
}

func (*headerlessStream) Header() (metadata.MD, error) { return nil, nil }
func (*headerlessStream) Context() context.Context     { return context.Background() }

func (s *headerlessStream) RecvMsg(any) error {
	if s.messages == 0 {
		return io.EOF
	}
	s.messages--
	return nil
}

func TestStream_WithoutHeadersLosesNoMessage(t *testing.T) {
	stream, err := new(retrygrpc.Interceptor).Stream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, nil, watch,
		func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
			return &headerlessStream{messages: 2}, nil
		})
	require.NoError(t, err)
	replies, err := readAll(stream)
	require.NoError(t, err)
	assert.Len(t, replies, 2)
}

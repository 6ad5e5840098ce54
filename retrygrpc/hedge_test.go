package retrygrpc_test

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

const baselineLatency = 10 * time.Millisecond

// newHedgedFixture returns a fixture whose hedger has learned the baseline latency. The next
// request is the first that serve gets.
func newHedgedFixture(t *testing.T, serve handler) *fixture {
	t.Helper()
	const warmUpCount = 200
	s := newMemoryFixture(t, func(ctx context.Context, n int) error {
		if n > warmUpCount {
			return serve(ctx, n-warmUpCount)
		}
		time.Sleep(baselineLatency)
		return nil
	})
	s.Hedge = 0.05
	for range warmUpCount {
		require.NoError(t, s.call(t.Context(), put))
	}
	require.EqualValues(t, warmUpCount, s.attemptCount.Swap(0))
	return s
}

// respondAfter waits, unless the attempt is canceled, and then gives the response.
func respondAfter(ctx context.Context, d time.Duration, response error) error {
	select {
	case <-time.After(d):
		return response
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestHedge_OutputsComeFromWinner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		canceled := make(chan error, 1)
		s := newHedgedFixture(t, func(ctx context.Context, n int) error {
			_ = grpc.SendHeader(ctx, metadata.Pairs("attempt", strconv.Itoa(n)))
			if n == 1 {
				canceled <- blockUntilCanceled(ctx)
			} else {
				assert.Equal(t, []string{"1"}, metadata.ValueFromIncomingContext(ctx, attemptsHeader))
			}
			return grpc.SetTrailer(ctx, metadata.Pairs("attempt", strconv.Itoa(n)))
		})
		s.Breakers = newBreakerGroup(1)
		var (
			header, trailer metadata.MD
			server          peer.Peer
			finished        []error
		)
		reply, startTime := wrapperspb.String("stale"), time.Now()
		require.NoError(t, s.conn.Invoke(t.Context(), put, new(stringValue), reply, grpc.Header(&header), grpc.Trailer(&trailer),
			grpc.Peer(&server), grpc.OnFinish(func(err error) { finished = append(finished, err) })))
		assert.Less(t, time.Since(startTime), 3*baselineLatency)
		assert.Equal(t, codes.Canceled, status.Code(<-canceled))
		synctest.Wait()

		assert.Equal(t, "reply 202", reply.GetValue())
		assert.Equal(t, [][]string{{"2"}, {"2"}}, [][]string{header["attempt"], trailer["attempt"]})
		assert.Equal(t, "bufconn", server.Addr.Network())
		assert.Equal(t, []error{nil}, finished)
		assert.Equal(t, retry.Closed, s.getBreaker().State())
		assert.Len(t, s.filterEvents(retry.Hedged), 1)
		assert.Len(t, s.filterEvents(retry.HedgeWon), 1)
	})
}

func TestHedge_FailureWaitsForPendingSuccess(t *testing.T) {
	for _, code := range []codes.Code{codes.Unavailable, codes.NotFound, codes.AlreadyExists, codes.Aborted, codes.ResourceExhausted} {
		synctest.Test(t, func(t *testing.T) {
			s := newHedgedFixture(t, func(ctx context.Context, n int) error {
				if n == 1 {
					return respondAfter(ctx, time.Second, nil)
				}
				return status.Error(code, "")
			})
			replies, err := s.callWithRequest(t.Context(), put, "")
			require.NoError(t, err, code)
			assert.Equal(t, []string{"reply 201"}, replies)
			assert.EqualValues(t, 2, s.attemptCount.Load())
		})
	}
}

func TestHedge_AllAttemptsFail(t *testing.T) {
	for name, c := range map[string]struct {
		slow, fast   error
		expected     codes.Code
		attemptCount int
	}{
		"the attempt is retried":          {errUnavailable, errUnavailable, codes.OK, 3},
		"a response ends the call":        {errUnavailable, status.Error(codes.NotFound, ""), codes.NotFound, 2},
		"a conflict has the earlier code": {errUnavailable, status.Error(codes.AlreadyExists, ""), codes.Unavailable, 2},
		"a wait that is too long counts":  {errUnavailable, newRetryInfoError(codes.Unavailable, time.Hour), codes.Unavailable, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newHedgedFixture(t, func(ctx context.Context, n int) error {
					if n == 1 {
						return respondAfter(ctx, time.Second, c.slow)
					}
					return respondInOrder(c.fast, nil)(ctx, n-1)
				})
				err := s.call(t.Context(), put)
				assert.Equal(t, c.expected, status.Code(err))
				assert.False(t, retry.IsPermanent(err))
				assert.EqualValues(t, c.attemptCount, s.attemptCount.Load())
			})
		})
	}
}

func TestHedge_InvalidExtraIsAnError(t *testing.T) {
	runForMethods(t, []string{put, add, watch, upload}, func(t *testing.T, method string) {
		for _, extra := range []float64{5, -1, math.NaN()} {
			s := newFixture(t, respondAlways(nil))
			s.Hedge = extra
			err := s.call(t.Context(), method)
			require.ErrorContains(t, err, fmt.Sprint("Hedge is ", extra))
			assert.Equal(t, codes.Internal, status.Code(err))
			assert.Zero(t, s.attemptCount.Load())
		}
	})
}

func TestHedge_EndsWithContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newHedgedFixture(t, func(ctx context.Context, _ int) error { return blockUntilCanceled(ctx) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(ctx, put)))
	})
}

func TestHedge_OnlyIdempotentUnaryCalls(t *testing.T) {
	runForMethods(t, []string{add, watch}, func(t *testing.T, method string) {
		synctest.Test(t, func(t *testing.T) {
			s := newHedgedFixture(t, func(ctx context.Context, _ int) error { return respondAfter(ctx, time.Second, nil) })
			require.NoError(t, s.call(t.Context(), method))
			assert.EqualValues(t, 1, s.attemptCount.Load())
		})
	})
}

func TestHedge_SkipsNonProtobufReply(t *testing.T) {
	var reply string
	err := (&retrygrpc.Interceptor{Hedge: 1}).Unary(t.Context(), get, "request", &reply, nil,
		func(_ context.Context, _ string, _, reply any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
			*reply.(*string) = "filled"
			return nil
		})
	require.NoError(t, err)
	assert.Equal(t, "filled", reply)
}

func TestHedge_StaysWithinExtra(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 500
		s := newHedgedFixture(t, func(ctx context.Context, _ int) error { return respondAfter(ctx, 20*baselineLatency, nil) })
		for range calls {
			require.NoError(t, s.call(t.Context(), put))
		}
		assert.LessOrEqual(t, float64(s.attemptCount.Load()-calls), 0.05*(calls+200))
	})
}

// This is for the race detector. Each caller reuses all that it passed as soon as
// its call returns, while a loser may still be running.
func TestHedge_LoserSharesNoCallerMemory(t *testing.T) {
	stamping := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		req.(*stringValue).Value += " stamped"
		return next(ctx, method, req, reply, cc, opts...)
	}
	s := newFixture(t, func(ctx context.Context, _ int) error {
		id := metadata.ValueFromIncomingContext(ctx, "id")
		return grpc.SetHeader(ctx, metadata.MD{"id": id})
	}, grpc.WithChainUnaryInterceptor(stamping))
	s.Hedge = 0.9
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			var request, reply stringValue
			var header, trailer metadata.MD
			for i := range 150 {
				id := fmt.Sprint(worker, "/", i)
				request.Value, reply.Value, header, trailer = id, "", nil, nil
				ctx := metadata.AppendToOutgoingContext(t.Context(), "id", id)
				err := s.conn.Invoke(ctx, put, &request, &reply, grpc.Header(&header), grpc.Trailer(&trailer))
				assert.Equal(t, codes.OK, status.Code(err), err)
				assert.Equal(t, []string{id}, header["id"])
				assert.Contains(t, reply.GetValue(), "reply")
			}
		})
	}
	wg.Wait()
	assert.NotEmpty(t, s.filterEvents(retry.Hedged))
}

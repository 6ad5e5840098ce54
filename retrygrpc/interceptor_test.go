package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

const attemptsHeader = "grpc-previous-rpc-attempts"

func TestInterceptor_SendsPreviousAttemptCount(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		s := newFixture(t, func(ctx context.Context, n int) error {
			assert.Equal(t, [][]string{nil, {"1"}, {"2"}}[n-1], metadata.ValueFromIncomingContext(ctx, attemptsHeader))
			assert.Equal(t, []string{"ann"}, metadata.ValueFromIncomingContext(ctx, "user"))
			if n < 3 {
				return errUnavailable
			}
			return grpc.SetTrailer(ctx, metadata.Pairs("own", "yes"))
		})
		var trailer metadata.MD
		require.NoError(t, s.call(metadata.AppendToOutgoingContext(t.Context(), "user", "ann"), method, grpc.Trailer(&trailer)))
		assert.Equal(t, []string{"yes"}, trailer["own"])
	})
}

func TestInterceptor_ReplacesForwardedAttemptCount(t *testing.T) {
	s := newFixture(t, func(ctx context.Context, n int) error {
		assert.Equal(t, [][]string{{"7"}, {"1"}, {"2"}}[n-1], metadata.ValueFromIncomingContext(ctx, attemptsHeader))
		assert.Equal(t, []string{"ann"}, metadata.ValueFromIncomingContext(ctx, "user"))
		return errUnavailable
	})
	md := metadata.Pairs(attemptsHeader, "7", "user", "ann")
	require.Error(t, s.call(metadata.NewOutgoingContext(t.Context(), md), put))
	assert.EqualValues(t, 3, s.requestCount.Load())
	assert.Equal(t, []string{"7"}, md.Get(attemptsHeader))
}

func TestInterceptor_ClassifiesEachCode(t *testing.T) {
	failures := map[codes.Code]int{codes.Unavailable: 3, codes.Unknown: 1, codes.Internal: 1, codes.DataLoss: 1, codes.DeadlineExceeded: 1}
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
			t.Run(code.String(), func(t *testing.T) {
				expected, err := status.New(code, "the server's own").WithDetails(&errdetails.ErrorInfo{Reason: "WHY"})
				require.NoError(t, err)
				s := newFixture(t, respondAlways(expected.Err()))
				s.Breakers = newBreakerGroup(100)
				err = s.call(t.Context(), method)
				assert.True(t, proto.Equal(expected.Proto(), status.Convert(err).Proto()), err)
				assert.Equal(t, code == codes.Unavailable, errors.Is(err, retry.ErrExhausted))
				assert.False(t, retry.IsPermanent(err))
				assert.EqualValues(t, max(1, failures[code]), s.requestCount.Load())
				assert.Equal(t, failures[code], s.getBreaker().Stats().Failures)
			})
		}
	})
}

func TestInterceptor_NoRetryAfterResponseHeaders(t *testing.T) {
	s := newFixture(t, func(ctx context.Context, _ int) error {
		_ = grpc.SendHeader(ctx, nil)
		return errUnavailable
	})
	require.ErrorIs(t, s.call(t.Context(), put), errUnavailable)
	require.ErrorContains(t, s.getGaveUpError(t), "sent its headers")
	require.ErrorIs(t, s.call(t.Context(), watch), errUnavailable)
	assert.EqualValues(t, 2, s.requestCount.Load())
}

func TestInterceptor_ObeysPushbackAndRetryInfo(t *testing.T) {
	const stop = -1
	for _, code := range []codes.Code{codes.Unavailable, codes.ResourceExhausted} {
		for _, c := range []struct {
			pushback       []string
			info, expected time.Duration
		}{
			{[]string{"30000"}, 0, 30 * time.Second}, {nil, time.Minute, time.Minute}, {[]string{"5"}, time.Minute, time.Minute},
			{[]string{"0"}, 0, time.Millisecond}, {[]string{"-1"}, time.Second, stop}, {[]string{"soon"}, 0, stop},
			{[]string{"1", "2"}, 0, stop}, {[]string{"9223372036854775807"}, 0, stop}, {nil, time.Hour, stop},
		} {
			t.Run(fmt.Sprint(code, c), func(t *testing.T) {
				s := newFixture(t, func(ctx context.Context, _ int) error {
					setPushback(ctx, c.pushback...)
					return newRetryInfoError(code, c.info)
				})
				assert.Equal(t, code, status.Code(s.call(t.Context(), put)))
				if c.expected == stop {
					assert.EqualValues(t, 1, s.requestCount.Load())
					return
				}
				assert.EqualValues(t, 3, s.requestCount.Load())
				delay := s.filterEvents(retry.Retrying)[0].Delay
				assert.True(t, c.expected <= delay && delay <= c.expected+c.expected/10, delay)
			})
		}
	}
}

func TestBreaker_RejectionIsUnavailable(t *testing.T) {
	s := newFixture(t, respondAlways(errUnavailable))
	s.Breakers = newBreakerGroup(2)
	first, second := s.call(t.Context(), put), s.call(t.Context(), put)
	for _, err := range []error{first, second, s.call(t.Context(), watch), s.call(t.Context(), upload)} {
		require.ErrorIs(t, err, retry.ErrOpen)
		assert.Equal(t, codes.Unavailable, status.Code(err))
	}
	assert.Equal(t, "down", status.Convert(first).Message())
	assert.Equal(t, "breaker is open", status.Convert(second).Message())
	assert.EqualValues(t, 2, s.requestCount.Load())
	assert.NotContains(t, fmt.Sprint(first, second, s.events), "secret")
}

func TestBreaker_RejectionOmitsOtherCallersError(t *testing.T) {
	s := newFixture(t, respondAlways(status.Error(codes.Internal, "bad token hunter2")))
	s.Breakers = newBreakerGroup(1)
	require.ErrorContains(t, s.call(t.Context(), put), "hunter2")
	err := s.call(t.Context(), put)
	assert.NotContains(t, fmt.Sprint(err, status.Convert(err).Message()), "hunter2")
	var open *retry.OpenError
	require.ErrorAs(t, err, &open)
	assert.Equal(t, codes.Internal, status.Code(open.Cause))
}

func TestInterceptor_RedactsTargetSecrets(t *testing.T) {
	for _, quote := range []string{`bad query ?f={"token":"secret"}`, "token=secret is refused", "lookup user:secret@x: server misbehaving"} {
		quoting := grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.New(quote) })
		s := newClient(t, "nowhere", quoting)
		s.Breakers = &retry.Group{New: func(key string) *retry.Breaker {
			return &retry.Breaker{Name: key, Trip: retry.Consecutive(3), OnEvent: s.record}
		}}
		err := s.call(t.Context(), put)
		require.ErrorContains(t, err, "Error while dialing")
		require.NotEmpty(t, s.filterEvents(retry.StateChanged))
		for _, e := range s.events {
			assert.NotContains(t, fmt.Sprint(err, e.Name, e.Err), "secret")
		}
	}
}

func TestInterceptor_CallerContextEndsCall(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		for _, stage := range []string{"before", "in the call", "in the wait"} {
			t.Run("canceled "+stage, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				s := newFixture(t, func(ctx context.Context, _ int) error {
					if stage == "in the call" {
						cancel()
						<-ctx.Done()
					}
					return errUnavailable
				})
				s.Policy.OnEvent = func(context.Context, retry.Event) { cancel() }
				if stage == "before" {
					cancel()
				}
				err := s.call(ctx, method)
				assert.Equal(t, codes.Canceled, status.Code(err))
				require.ErrorIs(t, err, context.Canceled)
			})
		}
		t.Run("a wait past the deadline leaves the server's status", func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			err := newFixture(t, respondAlways(errUnavailable)).call(retrygrpc.WithPolicy(ctx, retry.Policy{Schedule: retry.Constant(time.Hour)}), method)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			require.ErrorIs(t, err, context.DeadlineExceeded)
		})
	})
}

// A delayedCancelContext ends, with a Permanent cause, right after it is first asked.
type delayedCancelContext struct {
	context.Context
	cancel context.CancelCauseFunc
}

func (c delayedCancelContext) Err() error {
	defer c.cancel(retry.Permanent(io.EOF))
	return c.Context.Err()
}

func TestInterceptor_UnsentCallReturnsError(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	succeed := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil }
	err := (&retrygrpc.Interceptor{Breakers: newBreakerGroup(1)}).Unary(delayedCancelContext{ctx, cancel}, put, nil, nil, nil, succeed)
	assert.Equal(t, codes.Canceled, status.Code(err))
}

func TestDefaultKey_RemovesUserInfoAndQuery(t *testing.T) {
	for target, expected := range map[string]string{
		"u:secret@h:443": "h:443", "dns:///u:secret@h:443": "dns:///h:443", "dns://secret@h/x?secret": "dns://h/x", "unix:///run/a@b": "unix:///run/a@b",
	} {
		assert.Equal(t, expected, retrygrpc.DefaultKey(target, ""))
	}
}

func TestDefaultRetryable_ResourceExhaustedNeedsRetryInfo(t *testing.T) {
	assert.True(t, retrygrpc.DefaultRetryable(errUnavailable))
	assert.True(t, retrygrpc.DefaultRetryable(newRetryInfoError(codes.ResourceExhausted, 0)))
	assert.False(t, retrygrpc.DefaultRetryable(status.Error(codes.ResourceExhausted, "quota")))
	assert.False(t, retrygrpc.DefaultRetryable(newRetryInfoError(codes.Aborted, time.Second)))
}

func TestInterceptor_UsesCustomPredicates(t *testing.T) {
	s := newFixture(t, respondAlways(status.Error(codes.Aborted, "conflict")))
	s.Retryable = func(err error) bool { return status.Code(err) == codes.Aborted }
	s.IsFailure, s.Breakers, s.Key = s.Retryable, newBreakerGroup(100), func(_, method string) string { return method }
	assert.Equal(t, codes.Aborted, status.Code(s.call(t.Context(), put)))
	never := retry.Policy{If: func(err error) bool { return status.Convert(err).Message() != "conflict" }}
	assert.Equal(t, codes.Aborted, status.Code(s.call(retrygrpc.WithPolicy(t.Context(), never), put)))
	assert.Equal(t, 4, s.Breakers.Get(put).Stats().Failures)
}

func TestPolicyFor_SelectsPolicyByKey(t *testing.T) {
	s := newFixture(t, respondAlways(errUnavailable))
	retries := map[string]int{get: 0, put: 3, watch: 1}
	s.Key = func(_, method string) string { return method }
	s.PolicyFor = func(key string) retry.Policy { return retry.Policy{Schedule: retry.Constant(0).Limit(retries[key])} }
	attemptCount := func(ctx context.Context, method string) int {
		require.ErrorIs(t, s.call(ctx, method), errUnavailable)
		return int(s.requestCount.Swap(0))
	}
	assert.Equal(t, []int{1, 4, 2}, []int{attemptCount(t.Context(), get), attemptCount(t.Context(), put), attemptCount(t.Context(), watch)})

	retries[get] = 1
	assert.Equal(t, 2, attemptCount(t.Context(), get), "it is asked at each call")
	own := retrygrpc.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Steps()})
	assert.Equal(t, 1, attemptCount(own, put), "WithPolicy wins")
}

func TestWithPolicy_InheritsHook(t *testing.T) {
	runForMethods(t, idempotentMethods, func(t *testing.T, method string) {
		s := newFixture(t, respondInOrder(errUnavailable, nil))
		require.NoError(t, s.call(retrygrpc.WithPolicy(t.Context(), retry.Policy{Schedule: retry.Steps(0)}), method))
		assert.Len(t, s.filterEvents(retry.Recovered), 1)
	})
}

func TestUnary_RetriesAfterAttemptTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newMemoryFixture(t, func(ctx context.Context, _ int) error {
			if metadata.ValueFromIncomingContext(ctx, attemptsHeader) == nil {
				return blockUntilCanceled(ctx)
			}
			return nil
		})
		s.Policy.AttemptTimeout = time.Second
		require.NoError(t, s.call(t.Context(), put))
		assert.Equal(t, codes.DeadlineExceeded, status.Code(s.filterEvents(retry.Retrying)[0].Err))
		s.Retryable = retrygrpc.DefaultRetryable
		assert.Equal(t, codes.DeadlineExceeded, status.Code(s.call(t.Context(), put)))
	})
}

func TestInterceptor_WorksWithoutClientConn(t *testing.T) {
	for name, conn := range map[string]*grpc.ClientConn{"nil": nil, "zero": new(grpc.ClientConn)} {
		t.Run(name, func(t *testing.T) {
			i := &retrygrpc.Interceptor{Policy: retry.Policy{Schedule: retry.Constant(0).Limit(2)}, Breakers: new(retry.Group)}
			attemptCount := 0
			err := i.Unary(t.Context(), put, nil, nil, conn, func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
				attemptCount++
				return errUnavailable
			})
			require.ErrorIs(t, err, errUnavailable)
			_, err = i.Stream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, conn, watch,
				func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
					attemptCount++
					return nil, errUnavailable
				})
			require.ErrorIs(t, err, errUnavailable)
			assert.Equal(t, 6, attemptCount)
		})
	}
}

func TestUnary_OnFinishRunsForEachAttempt(t *testing.T) {
	var finished []codes.Code
	onFinish := grpc.OnFinish(func(err error) { finished = append(finished, status.Code(err)) })
	require.NoError(t, newFixture(t, respondInOrder(errUnavailable, nil)).call(t.Context(), put, onFinish))
	assert.Equal(t, []codes.Code{codes.Unavailable, codes.OK}, finished)
}

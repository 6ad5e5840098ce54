//go:build integration

package connect

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
	"github.com/retry/retry/retryhttp"
)

type message = wrapperspb.StringValue

// A handler serves the nth request, counted from 1.
type handler func(ctx context.Context, n int32) (reply string, err error)

const (
	procedure = "/test.Store/Call"
	read      = connect.IdempotencyNoSideEffects
	put       = connect.IdempotencyIdempotent
	write     = connect.IdempotencyUnknown
)

// respondWithCodes fails one request with each code in order, and then succeeds.
func respondWithCodes(codes ...connect.Code) handler {
	return func(_ context.Context, n int32) (string, error) {
		if int(n) > len(codes) {
			return "reply", nil
		}
		return "", connect.NewError(codes[n-1], errors.New("from the handler"))
	}
}

func respondUnavailable(ctx context.Context, _ int32) (string, error) {
	return respondWithCodes(connect.CodeUnavailable)(ctx, 1)
}

// A fixture is a Connect server on loopback, with HTTP/2 and TLS.
type fixture struct {
	*httptest.Server
	protocol     connect.ClientOption
	config       retryclient.Config
	requestCount atomic.Int32
}

func newFixture(t *testing.T, protocol connect.ClientOption, serve handler, options ...connect.HandlerOption) *fixture {
	f := &fixture{protocol: protocol}
	f.config.Policy.Schedule = retry.Constant(time.Millisecond).Limit(2)
	f.Server = httptest.NewUnstartedServer(connect.NewUnaryHandler(procedure,
		func(ctx context.Context, req *connect.Request[message]) (*connect.Response[message], error) {
			if req.Msg.GetValue() == "" { // a client that fails to encode its request sends an empty one
				return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("empty request"))
			}
			reply, err := serve(ctx, f.requestCount.Add(1))
			if err != nil {
				return nil, err
			}
			return connect.NewResponse(wrapperspb.String(reply)), nil
		}, options...))
	f.EnableHTTP2 = true
	f.StartTLS()
	t.Cleanup(f.Close)
	return f
}

func (f *fixture) newClient(level connect.IdempotencyLevel) *connect.Client[message, message] {
	return connect.NewClient[message, message](f.Client(), f.URL+procedure,
		f.protocol, connect.WithIdempotency(level), connect.WithInterceptors(NewInterceptor(f.config)))
}

func callProcedure(t *testing.T, client *connect.Client[message, message]) error {
	resp, err := client.CallUnary(t.Context(), connect.NewRequest(wrapperspb.String("request")))
	if err == nil {
		assert.Equal(t, "reply", resp.Msg.GetValue())
	}
	return err
}

func runForProtocols(t *testing.T, test func(*testing.T, connect.ClientOption)) {
	for name, protocol := range map[string]connect.ClientOption{
		"Connect": connect.WithClientOptions(), "gRPC": connect.WithGRPC(), "gRPC-Web": connect.WithGRPCWeb(),
	} {
		t.Run(name, func(t *testing.T) { test(t, protocol) })
	}
}

func TestInterceptor_RetriesIdempotentMethods(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		for _, level := range []connect.IdempotencyLevel{read, put} {
			f := newFixture(t, protocol, respondWithCodes(connect.CodeUnavailable, connect.CodeUnavailable))
			require.NoError(t, callProcedure(t, f.newClient(level)))
			assert.EqualValues(t, 3, f.requestCount.Load())
		}
	})
}

func TestInterceptor_RetriesAfterAttemptTimeout(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, func(ctx context.Context, n int32) (string, error) {
			if n == 1 {
				<-ctx.Done()
			}
			return "reply", ctx.Err()
		})
		f.config.Policy = retry.Policy{AttemptTimeout: 200 * time.Millisecond}
		require.NoError(t, callProcedure(t, f.newClient(read)))
		assert.GreaterOrEqual(t, f.requestCount.Load(), int32(2))
	})
}

func TestInterceptor_WriteRunsOnce(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		for name, serve := range map[string]handler{
			"unavailable":        respondUnavailable,
			"resource exhausted": respondWithCodes(connect.CodeResourceExhausted),
			"response too large": respondWithLargeReply,
			"stream reset":       func(context.Context, int32) (string, error) { panic(http.ErrAbortHandler) },
		} {
			f := newFixture(t, protocol, serve, connect.WithSendMaxBytes(20))
			require.ErrorIs(t, callProcedure(t, f.newClient(write)), retry.ErrOutcomeUnknown, name)
			assert.EqualValues(t, 1, f.requestCount.Load(), name)
		}
	})
}

func TestInterceptor_ResendsWriteAfterFailedDial(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondWithCodes())
		var dialCount atomic.Int32
		f.Client().Transport.(*http.Transport).DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
			if dialCount.Add(1) <= 2 {
				return nil, errors.New("connection refused")
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		require.NoError(t, callProcedure(t, f.newClient(write)))
		assert.EqualValues(t, 1, f.requestCount.Load())
	})
}

func TestInterceptor_ReturnsDefiniteErrorUnchanged(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondWithCodes(connect.CodeNotFound))
		err := callProcedure(t, f.newClient(put))
		require.EqualError(t, err, "not_found: from the handler")
		assert.True(t, connect.IsWireError(err))
		assert.EqualValues(t, 1, f.requestCount.Load())
	})
}

func TestInterceptor_ConflictAfterRetryIsOutcomeUnknown(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondWithCodes(connect.CodeUnavailable, connect.CodeAlreadyExists))
		err := callProcedure(t, f.newClient(put))
		require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
		assert.Equal(t, connect.CodeUnavailable, connect.CodeOf(err))
	})
}

func TestInterceptor_BudgetLimitsRetries(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondUnavailable)
		f.config.Policy = retry.Policy{Schedule: retry.Constant(0).Limit(999), MaxQueueWait: -1}
		require.ErrorIs(t, callProcedure(t, f.newClient(read)), retry.ErrBudget)
		assert.Less(t, f.requestCount.Load(), int32(200))
	})
}

func TestInterceptor_BreakerCountsOnlyServerFailures(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondUnavailable)
		f.config.Breakers = &retry.Group{New: func(string) *retry.Breaker { return &retry.Breaker{Trip: retry.Consecutive(2)} }}
		client := f.newClient(write)
		for range 3 {
			_, err := client.CallUnary(t.Context(), connect.NewRequest(wrapperspb.String("invalid UTF-8 \xff")))
			assert.Equal(t, connect.CodeInternal, connect.CodeOf(err))
		}
		for range 2 {
			require.NotErrorIs(t, callProcedure(t, client), retry.ErrOpen)
		}
		err := callProcedure(t, client)
		require.ErrorIs(t, err, retry.ErrOpen)
		assert.Equal(t, connect.CodeUnavailable, connect.CodeOf(err))
		assert.EqualValues(t, 2, f.requestCount.Load())
	})
}

func respondWithLargeReply(context.Context, int32) (string, error) {
	return strings.Repeat("x", 10_000), nil
}

// The Connect protocol reports the oversized response of a successful handler as 429.
func TestRetryHTTP_OversizedResponseDoesNotRepeatWrite(t *testing.T) {
	runForProtocols(t, func(t *testing.T, protocol connect.ClientOption) {
		f := newFixture(t, protocol, respondWithLargeReply, connect.WithSendMaxBytes(20))
		httpClient := &http.Client{Transport: &retryhttp.Transport{Base: f.Client().Transport, Policy: f.config.Policy}}
		err := callProcedure(t, connect.NewClient[message, message](httpClient, f.URL+procedure, protocol))
		assert.Equal(t, connect.CodeResourceExhausted, connect.CodeOf(err))
		assert.EqualValues(t, 1, f.requestCount.Load())
	})
}

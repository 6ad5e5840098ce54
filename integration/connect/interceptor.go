//go:build integration

package connect

import (
	"context"
	"errors"
	"net/http/httptrace"
	"strings"
	"sync/atomic"

	"connectrpc.com/connect"

	"github.com/retry/retry/retryclient"
)

var idempotencyByLevel = map[connect.IdempotencyLevel]retryclient.Idempotency{
	connect.IdempotencyNoSideEffects: retryclient.ReadOnly,
	connect.IdempotencyIdempotent:    retryclient.Idempotent,
}

// NewInterceptor returns a client interceptor that retries by idempotency level. Each
// host has a budget, and a breaker if config.Breakers is set.
func NewInterceptor(config retryclient.Config) connect.UnaryInterceptorFunc {
	services := new(retryclient.Services)
	return func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (resp connect.AnyResponse, err error) {
			call, err := services.NewCall(&config, req.Peer().Addr, nil)
			if err != nil {
				return nil, connect.NewError(connect.CodeInternal, err)
			}
			call.Idempotency = idempotencyByLevel[req.Spec().IdempotencyLevel]
			err = call.Run(ctx, func(ctx context.Context) retryclient.Outcome {
				var askedForConn, gotConn atomic.Bool
				ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
					GetConn: func(string) { askedForConn.Store(true) },
					GotConn: func(httptrace.GotConnInfo) { gotConn.Store(true) },
				})
				resp, err = next(ctx, req)
				return classifyError(err, askedForConn.Load() && !gotConn.Load())
			})
			if err != nil {
				return nil, addCode(ctx, err, call.HasOwnConflict())
			}
			return resp, nil
		}
	}
}

func classifyError(err error, wasNeverSent bool) retryclient.Outcome {
	o := retryclient.Outcome{Err: err} // Delivery is NoResponse unless there is proof
	if err == nil {
		return o
	}
	switch connect.CodeOf(err) {
	case connect.CodeUnavailable:
		o.Failure, o.Retryable = true, true
	case connect.CodeDeadlineExceeded:
		o.Failure, o.Retryable, o.Timeout = true, true, true
	case connect.CodeInternal, connect.CodeUnknown, connect.CodeDataLoss:
		o.Failure = true
		o.Local = !connect.IsWireError(err) && strings.HasPrefix(err.Error(), "internal: marshal")
	case connect.CodeResourceExhausted, connect.CodeCanceled: // the handler may have acted
	case connect.CodeAlreadyExists, connect.CodeFailedPrecondition, connect.CodeAborted:
		o.Delivery, o.Conflict = retryclient.Declined, true
	default:
		if connect.IsWireError(err) {
			o.Delivery = retryclient.Declined
		}
	}
	if wasNeverSent {
		kind := retryclient.ClassifyConnectionError(err)
		o.Delivery = retryclient.Unprocessed
		o.Retryable, o.Local = kind == retryclient.Transient, kind == retryclient.InvalidAddress
	}
	return o
}

// addCode gives err a code, if the last attempt's code is absent or misleading.
func addCode(ctx context.Context, err error, hasOwnConflict bool) error {
	_, hasCode := errors.AsType[*connect.Error](err)
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return connect.NewError(connect.CodeCanceled, err)
	case ctx.Err() != nil:
		return connect.NewError(connect.CodeDeadlineExceeded, err)
	case hasOwnConflict || !hasCode: // without a code, no attempt was admitted
		return connect.NewError(connect.CodeUnavailable, err)
	default:
		return err
	}
}

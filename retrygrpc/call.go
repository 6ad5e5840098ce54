package retrygrpc

import (
	"context"
	"strconv"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// A call is one RPC with all of its attempts.
type call struct {
	*retryclient.Call
	settings *Interceptor
	channel  channel
	method   string

	lastErr error // grpc's error for the latest attempt
	// ambiguousStatus is that of the latest failed attempt that may have been applied.
	ambiguousStatus atomic.Pointer[status.Status]
}

// initCall sets up c, which must be zero. The error is for an invalid setting.
func (i *Interceptor) initCall(ctx context.Context, c *call, cc *grpc.ClientConn, method string) error {
	c.settings, c.channel, c.method = i, newChannel(cc), method
	getKey := i.Key
	if getKey == nil {
		getKey = DefaultKey
	}
	config := retryclient.Config{
		Policy: i.Policy, PolicyFor: i.PolicyFor, Breakers: i.Breakers, DisableBudget: i.DisableBudget,
		Throttle: i.Throttle, LimitConcurrency: i.LimitConcurrency, Hedge: i.Hedge,
	}
	override, _ := ctx.Value(policyKey{}).(*retry.Policy)
	var err error
	c.Call, err = i.services.NewCall(&config, getKey(c.channel.target, method), override)
	if err != nil {
		return &statusError{err, status.New(codes.Internal, err.Error())}
	}
	c.ManagesTimeout = true
	return nil
}

// runAttempts calls send for each attempt, and returns the error for the caller.
func (c *call) runAttempts(ctx context.Context, send func(context.Context) (*attempt, retryclient.Outcome)) error {
	err := c.Run(ctx, func(ctx context.Context) retryclient.Outcome {
		a, o := send(ctx)
		c.lastErr = a.err
		if a.err != nil {
			c.Idempotency = c.getIdempotency() // the lookup is too slow for the successful path
			c.channel.applyLateTimeout(c.method)
		}
		return o
	})
	if err == nil {
		return nil
	}
	return c.addStatus(ctx, err)
}

func (c *call) getIdempotency() retryclient.Idempotency {
	declared := getDeclaredIdempotency(c.method)
	switch {
	case c.settings.Idempotent == nil:
		return declared
	case c.settings.Idempotent(c.method):
		return max(declared, retryclient.Idempotent)
	default:
		return retryclient.NotIdempotent
	}
}

// beginAttempt counts an attempt, and tells the server how many came before it. A proxy
// may be forwarding its own caller's count, which is replaced.
func (c *call) beginAttempt(ctx context.Context) (_ context.Context, isFirst bool) {
	const header = "grpc-previous-rpc-attempts"
	previousCount := c.NextAttempt() - 1
	if previousCount == 0 {
		return ctx, true
	}
	if md, _ := metadata.FromOutgoingContext(ctx); md[header] != nil {
		delete(md, header) // md is a copy
		ctx = metadata.NewOutgoingContext(ctx, md)
	}
	return metadata.AppendToOutgoingContext(ctx, header, strconv.Itoa(previousCount)), false
}

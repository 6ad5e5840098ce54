package retrygrpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// A channel is one call's view of its ClientConn. Tests and in-process transports call
// interceptors with no real ClientConn, so conn may be nil.
type channel struct {
	conn         *grpc.ClientConn
	target       string
	initialState connectivity.State
	lateTimeout  *lateTimeoutContext // set while the service config may be yet to arrive
}

func newChannel(cc *grpc.ClientConn) channel {
	const zeroTarget = ":///" // of a ClientConn that was never dialed
	if cc == nil || cc.Target() == "" && cc.CanonicalTarget() == zeroTarget {
		return channel{}
	}
	return channel{conn: cc, target: cc.Target(), initialState: cc.GetState()}
}

// isDownBeforeAttempt reports whether the channel has failed to connect to every address.
func (ch *channel) isDownBeforeAttempt(isFirst bool) bool {
	if isFirst || ch.conn == nil {
		return ch.initialState == connectivity.TransientFailure
	}
	return ch.conn.GetState() == connectivity.TransientFailure
}

// isDownAfterFailure is isDownBeforeAttempt for an attempt that has just failed. grpc
// shows calls a new state just before GetState has it. It holds a lock meanwhile, for
// which GetMethodConfig waits.
func (ch *channel) isDownAfterFailure() bool {
	if ch.conn == nil {
		return false
	}
	ch.conn.GetMethodConfig("")
	return ch.conn.GetState() == connectivity.TransientFailure
}

// withConfigTimeout applies the timeout of the service config to all the attempts of a
// call together, as gRPC proposal A6 does. grpc would restart it for each.
func (ch *channel) withConfigTimeout(ctx context.Context, method string) (context.Context, context.CancelFunc) {
	if ch.conn == nil {
		return ctx, func() {}
	}
	if timeout, ok := ch.getConfigTimeout(method); ok {
		return context.WithTimeout(ctx, timeout)
	}
	if ch.initialState == connectivity.Ready {
		return ctx, func() {}
	}
	late := &lateTimeoutContext{Context: ctx, startTime: time.Now()}
	late.inner, late.cancel = context.WithCancelCause(ctx)
	ch.lateTimeout = late
	return late, func() { late.cancel(nil) }
}

// applyLateTimeout is called after a failed attempt, during which a new channel may
// have received its service config.
func (ch *channel) applyLateTimeout(method string) {
	if ch.lateTimeout == nil {
		return
	}
	if timeout, ok := ch.getConfigTimeout(method); ok {
		ch.lateTimeout.setTimeout(timeout)
		ch.lateTimeout = nil
	}
}

func (ch *channel) getConfigTimeout(method string) (time.Duration, bool) {
	timeout := ch.conn.GetMethodConfig(method).Timeout
	if timeout == nil || *timeout < 0 {
		return 0, false
	}
	return *timeout, true
}

// A lateTimeoutContext is a context whose timeout is set after it is created.
type lateTimeoutContext struct {
	context.Context // the parent
	inner           context.Context
	cancel          context.CancelCauseFunc
	startTime       time.Time
}

func (c *lateTimeoutContext) Done() <-chan struct{} { return c.inner.Done() }

func (c *lateTimeoutContext) Err() error {
	if c.inner.Err() != nil && c.Context.Err() == nil {
		return context.Cause(c.inner)
	}
	return c.inner.Err()
}

// setTimeout makes c expire at timeout after its creation.
func (c *lateTimeoutContext) setTimeout(timeout time.Duration) {
	expire := func() { c.cancel(context.DeadlineExceeded) }
	remainingTime := timeout - time.Since(c.startTime)
	if remainingTime <= 0 {
		expire()
		return
	}
	timer := time.AfterFunc(remainingTime, expire)
	context.AfterFunc(c.inner, func() { timer.Stop() })
}

package retrygrpc

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retry/retry/retryclient"
)

// Unary is a [grpc.UnaryClientInterceptor]. Interceptors that come after it in the
// chain run once for each attempt.
func (i *Interceptor) Unary(
	ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	u := &unaryCall{cc: cc, invoker: invoker}
	if err := i.initCall(ctx, &u.call, cc, method); err != nil {
		return err
	}
	ctx, cancel := u.channel.withConfigTimeout(ctx, method)
	defer cancel()
	if hedged := newHedgedCall(u, req, reply, opts); hedged != nil {
		defer hedged.releaseRequest()
		return u.runAttempts(ctx, hedged.sendAttempt)
	}
	return u.runAttempts(ctx, func(ctx context.Context) (*attempt, retryclient.Outcome) {
		a := u.invoke(ctx, req, reply, opts)
		return a, u.classifyAttempt(a)
	})
}

var errRequestUnwritten = status.Error(codes.Unavailable, "retrygrpc: the server ended the stream before the request was written")

type unaryCall struct {
	call
	cc      *grpc.ClientConn
	invoker grpc.UnaryInvoker

	firstAttempt attempt // shares the call's allocation
}

// invoke sends the request once. Hedged attempts call it concurrently.
func (u *unaryCall) invoke(ctx context.Context, req, reply any, opts []grpc.CallOption) *attempt {
	timeout := u.Policy.AttemptTimeout
	if timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	ctx, isFirst := u.beginAttempt(ctx)
	a := &u.firstAttempt
	if !isFirst {
		a = new(attempt)
	}
	a.peer.Addr = unsetPeer
	opts = a.addEvidenceOptions(opts, func(err error) { a.isFinished, a.isFinishedOK = true, err == nil })
	wasDown := u.channel.isDownBeforeAttempt(isFirst)

	a.err = u.invoker(ctx, u.method, req, reply, u.cc, opts...)
	// If the stream of a transparent retry ends before its request is written, grpc
	// discards the status, finishes the call as OK and returns io.EOF.
	if isEOF(a.err) && a.isFinishedOK && a.header == nil {
		a.err = errRequestUnwritten
	}
	if a.err != nil {
		a.isTimedOut = timeout != 0 && status.Code(a.err) == codes.DeadlineExceeded && retryclient.HasDeadlinePassed(ctx)
		a.wasChannelDown = wasDown || u.channel.isDownAfterFailure()
	}
	return a
}

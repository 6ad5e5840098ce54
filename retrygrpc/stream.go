package retrygrpc

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retry/retry/retryclient"
)

// Stream is a [grpc.StreamClientInterceptor].
//
// A stream is retried, limited by AttemptTimeout and LimitConcurrency, and counted by
// the breaker only until it is established. After that it is never restarted.
//
// A server-streaming call is established when the server's headers arrive, which is with
// its first message at the latest. Its attempts run in their own goroutine, as do the
// policy's hooks. If the client streams, the stream is established once it has a connection.
func (i *Interceptor) Stream(
	ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	s := &streamCall{desc: desc, cc: cc, streamer: streamer, callerOptions: opts}
	if err := i.initCall(ctx, &s.call, cc, method); err != nil {
		s.notifyFinish(err)
		return nil, err
	}
	ctx, s.cancel = s.channel.withConfigTimeout(ctx, method)
	if !desc.ClientStreams {
		return startServerStream(ctx, s)
	}
	err := s.establishStream(ctx, func(*streamAttempt) error { return nil })
	if err != nil {
		s.endCall(err)
		return nil, err
	}
	s.lastOpened.setOnFinish(s.endCall)
	return &clientStream{s.lastOpened.stream, s}, nil
}

// A clientStream is an established stream on which the client sends.
type clientStream struct {
	grpc.ClientStream
	call *streamCall
}

func (s *clientStream) SendMsg(m any) error {
	return s.call.annotateStreamError(s.ClientStream.SendMsg(m))
}

func (s *clientStream) RecvMsg(m any) error {
	return s.call.annotateStreamError(s.ClientStream.RecvMsg(m))
}

// A streamCall is a call that continues after its last attempt, until its stream ends.
type streamCall struct {
	call
	desc          *grpc.StreamDesc
	cc            *grpc.ClientConn
	streamer      grpc.Streamer
	callerOptions []grpc.CallOption

	lastOpened *streamAttempt
	cancel     context.CancelFunc
	finishOnce sync.Once
}

// establishStream runs the attempts. Each opens a stream and passes it to start, and has
// succeeded if that returns nil.
func (s *streamCall) establishStream(ctx context.Context, start func(*streamAttempt) error) error {
	return s.runAttempts(ctx, func(ctx context.Context) (*attempt, retryclient.Outcome) {
		a := s.openStream(ctx, start)
		return a, s.classifyAttempt(a)
	})
}

// notifyFinish runs the caller's grpc.OnFinish options, once. They are not given to each
// attempt, because they may cancel the context that a retry needs.
func (s *streamCall) notifyFinish(err error) {
	s.finishOnce.Do(func() { callOnFinish(s.callerOptions, err) })
}

// endCall is called when the whole call is over, and releases its contexts.
func (s *streamCall) endCall(err error) {
	s.notifyFinish(err)
	if s.lastOpened != nil {
		s.lastOpened.cancel()
	}
	s.cancel()
}

// openStream makes one attempt.
func (s *streamCall) openStream(ctx context.Context, start func(*streamAttempt) error) *attempt {
	sa := &streamAttempt{evidence: newAttempt(nil)}
	ctx, isFirst := s.beginAttempt(ctx)
	ctx, sa.cancel = context.WithCancel(ctx)
	opts := sa.evidence.addEvidenceOptions(removeOnFinish(s.callerOptions), sa.recordFinish)
	wasDown := s.channel.isDownBeforeAttempt(isFirst)
	timeout := s.Policy.AttemptTimeout
	stopTimer := cancelAfter(timeout, sa.cancel)

	stream, err := s.streamer(ctx, s.desc, s.cc, s.method, opts...)
	isOpened := err == nil
	if isOpened {
		sa.stream, s.lastOpened = stream, sa
		err = start(sa)
	}
	isExpired := !stopTimer()
	if err == nil && !isExpired {
		return newAttempt(nil)
	}

	sa.cancel()
	a := sa.copyEvidence()
	a.err, a.isUnopened = err, !isOpened
	a.wasChannelDown = wasDown || s.channel.isDownAfterFailure()
	if isExpired && (err == nil || status.Code(err) == codes.Canceled) {
		a.isTimedOut = true
		a.err = status.Errorf(codes.DeadlineExceeded, "no stream within the AttemptTimeout of %v", timeout)
	}
	return a
}

// cancelAfter replaces a deadline, which would also limit reading the stream. A timeout
// of 0 is none. stop returns false if the timeout has expired.
func cancelAfter(timeout time.Duration, cancel context.CancelFunc) (stop func() bool) {
	if timeout == 0 {
		return func() bool { return true }
	}
	return time.AfterFunc(timeout, cancel).Stop
}

func removeOnFinish(opts []grpc.CallOption) []grpc.CallOption {
	isOnFinish := func(opt grpc.CallOption) bool {
		_, ok := opt.(grpc.OnFinishCallOption)
		return ok
	}
	if !slices.ContainsFunc(opts, isOnFinish) {
		return opts
	}
	return slices.DeleteFunc(slices.Clone(opts), isOnFinish)
}

// A streamAttempt is one attempt of a streaming call. grpc may finish its stream at any
// time, on any goroutine.
type streamAttempt struct {
	stream   grpc.ClientStream
	cancel   context.CancelFunc
	evidence *attempt // grpc may write it until it calls recordFinish

	mu         sync.Mutex
	isFinished bool
	finishErr  error
	onFinish   func(error)
}

func (sa *streamAttempt) recordFinish(err error) {
	sa.mu.Lock()
	sa.isFinished, sa.finishErr = true, err
	onFinish := sa.onFinish
	sa.mu.Unlock()
	if onFinish != nil {
		onFinish(err)
	}
}

// setOnFinish arranges for f to be called with the stream's status. If the stream has
// already finished, it calls f now.
func (sa *streamAttempt) setOnFinish(f func(error)) {
	sa.mu.Lock()
	sa.onFinish = f
	isFinished, err := sa.isFinished, sa.finishErr
	sa.mu.Unlock()
	if isFinished {
		f(err)
	}
}

// copyEvidence returns the evidence, which is empty until the stream has finished.
func (sa *streamAttempt) copyEvidence() *attempt {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	if !sa.isFinished {
		return newAttempt(nil)
	}
	a := *sa.evidence
	a.isFinished = true
	return &a
}

package retrygrpc

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime/debug"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A serverStream is the caller's end of a call that sends one request and reads
// a stream.
//
// Its attempts run in their own goroutine until a server has sent its headers, or the
// retries are over. So the request is sent, and the breaker records the outcome,
// however late the caller first reads.
type serverStream struct {
	call *streamCall
	ctx  context.Context

	opened   chan struct{} // closed when the first stream is open
	done     chan struct{} // closed when the two fields below are set, and call.lastOpened is final
	err      error         // how the call ended with no message, which is io.EOF for OK
	panicErr error         // from a hook or another interceptor, to raise in the caller

	mu            sync.Mutex     // held while sending
	current       *streamAttempt // nil between attempts
	sendErr       error          // of current
	request       any            // kept for the next attempt
	isRequestSent bool
	isSendClosed  bool
}

var (
	errAborted       = status.Error(codes.Internal, "retrygrpc: a hook or an interceptor ended the call's goroutine")
	errSecondRequest = status.Error(codes.Internal, "retrygrpc: SendMsg after the request of a server-streaming call was complete")
	errNoHeaders     = status.Error(codes.Internal, "retrygrpc: a finished stream with no headers gave a message")
)

func startServerStream(ctx context.Context, call *streamCall) (grpc.ClientStream, error) {
	s := &serverStream{call: call, ctx: ctx, opened: make(chan struct{}), done: make(chan struct{})}
	go s.runAttempts()
	select {
	case <-s.opened:
	case <-s.done:
	}
	if isClosed(s.opened) {
		return s, nil
	}
	return nil, s.waitUntilEstablished()
}

// runAttempts is the goroutine that establishes the stream.
func (s *serverStream) runAttempts() {
	defer func() {
		if p := recover(); p != nil {
			s.panicErr = fmt.Errorf("retrygrpc: a stream's attempt panicked: %v\n\n%s", p, debug.Stack())
		}
		if s.err != nil {
			s.endCall(s.err)
		} else {
			s.call.lastOpened.setOnFinish(s.call.notifyFinish)
		}
		close(s.done)
		s.releaseRequest()
	}()
	s.err = errAborted // unless establishStream returns
	isEmpty := false
	s.err = s.call.establishStream(s.ctx, func(sa *streamAttempt) error {
		err := s.startAttempt(sa)
		isEmpty = isEOF(err)
		if isEmpty {
			return nil
		}
		return err
	})
	if s.err == nil && isEmpty {
		s.err = io.EOF
	}
}

// startAttempt sends the request on a new stream, and waits for the server's
// headers. If the stream ends before that, it returns what RecvMsg does.
func (s *serverStream) startAttempt(sa *streamAttempt) error {
	s.attachAttempt(sa)
	if !isClosed(s.opened) {
		close(s.opened)
	}
	header, err := sa.stream.Header()
	if header != nil && err == nil {
		return nil
	}
	if sendErr := s.getSendError(); sendErr != nil {
		err = sendErr
	}
	if err == nil {
		// A stream that isn't grpc's own may have messages and no headers.
		if !sa.copyEvidence().isFinished && sa.stream.Context().Err() == nil {
			return nil
		}
		err = cmp.Or(sa.stream.RecvMsg(new(emptypb.Empty)), errNoHeaders)
	}
	s.detachAttempt()
	return err
}

// attachAttempt makes sa the current attempt, and repeats on it what the caller has done so far.
func (s *serverStream) attachAttempt(sa *streamAttempt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current, s.sendErr = sa, nil
	if s.isRequestSent {
		s.sendLocked(s.request)
	}
	if s.isSendClosed {
		_ = sa.stream.CloseSend() // a failure shows in the stream's status
	}
}

func (s *serverStream) detachAttempt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current = nil
}

// sendLocked sends the request on the current attempt, and ends the attempt if that fails.
func (s *serverStream) sendLocked(request any) {
	err := s.current.stream.SendMsg(request)
	if err != nil && !isEOF(err) {
		s.sendErr = err
		s.current.cancel()
	}
}

func (s *serverStream) getSendError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sendErr
}

func (s *serverStream) releaseRequest() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.request = nil
}

// waitUntilEstablished waits until the attempts are over, and returns the call's error if it has ended.
func (s *serverStream) waitUntilEstablished() error {
	<-s.done
	if s.panicErr != nil {
		panic(s.panicErr)
	}
	return s.err
}

// endCall ends the call with an error such as RecvMsg returns.
func (s *serverStream) endCall(err error) {
	if isEOF(err) {
		err = nil
	}
	s.call.endCall(err)
}

func (s *serverStream) SendMsg(request any) error {
	isAccepted := s.submitRequest(request)
	if !isAccepted {
		return errSecondRequest
	}
	if s.getSendError() == nil {
		return nil
	}
	// The caller would take an error as the end of the call, but a retry may follow.
	err := s.waitUntilEstablished()
	if err != nil && !isEOF(err) {
		return err
	}
	return s.getSendError()
}

// submitRequest gives the request to the current attempt and to later ones. It returns false
// if it is too late for a request.
func (s *serverStream) submitRequest(request any) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isRequestSent || s.isSendClosed {
		return false
	}
	s.isRequestSent = true
	if !isClosed(s.done) {
		s.request = request
		if m := toValidMessage(request); m != nil {
			s.request = proto.Clone(m) // the caller may change it before a retry
		}
	}
	if s.current != nil {
		s.sendLocked(request)
	}
	return true
}

func (s *serverStream) CloseSend() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isSendClosed = true
	if s.current == nil {
		return nil
	}
	return s.current.stream.CloseSend()
}

func (s *serverStream) RecvMsg(m any) error {
	err := s.waitUntilEstablished()
	if err != nil {
		return err
	}
	err = s.call.lastOpened.stream.RecvMsg(m)
	if err != nil || !s.call.desc.ServerStreams {
		s.endCall(err)
	}
	return s.call.annotateStreamError(err)
}

func (s *serverStream) Header() (metadata.MD, error) {
	err := s.waitUntilEstablished()
	if err != nil {
		return nil, nil //nolint:nilerr // as in grpc, the status is for RecvMsg to return
	}
	return s.call.lastOpened.stream.Header()
}

func (s *serverStream) Trailer() metadata.MD {
	if !isClosed(s.done) {
		return nil
	}
	return s.call.lastOpened.stream.Trailer()
}

func (s *serverStream) Context() context.Context {
	if !isClosed(s.done) {
		return s.ctx
	}
	return s.call.lastOpened.stream.Context()
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// isEOF reports the clean end of a stream. An error that only wraps io.EOF is a failure.
func isEOF(err error) bool {
	return err == io.EOF //nolint:errorlint // grpc never wraps it
}

package retrygrpc

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/retry/retry/retryclient"
)

// A hedgedCall is a unary call whose attempts may run concurrently. A losing attempt
// may still be running when the call returns. So no attempt is given the caller's
// request, reply or output options.
type hedgedCall struct {
	*unaryCall
	reply         proto.Message
	replyType     protoreflect.MessageType
	sharedOptions []grpc.CallOption
	outputOptions []grpc.CallOption

	mu      sync.Mutex
	request proto.Message // nil once the call has returned
}

// A hedgedResult is one attempt with its own reply.
type hedgedResult struct {
	*attempt
	reply proto.Message
}

// newHedgedCall returns nil if the call is not to be hedged.
func newHedgedCall(u *unaryCall, req, reply any, opts []grpc.CallOption) *hedgedCall {
	if !u.IsHedgingEnabled() {
		return nil
	}
	u.Idempotency = u.getIdempotency()
	h := &hedgedCall{unaryCall: u, request: toValidMessage(req), reply: toValidMessage(reply)}
	if !u.CanHedge() || h.request == nil || h.reply == nil { // only protocol buffers can be cloned
		return nil
	}
	h.replyType = h.reply.ProtoReflect().Type()
	for _, opt := range opts {
		switch opt.(type) {
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
			h.outputOptions = append(h.outputOptions, opt)
		default:
			h.sharedOptions = append(h.sharedOptions, opt)
		}
	}
	return h
}

// toValidMessage returns v if it is a protocol buffer and not a nil pointer, or else nil.
func toValidMessage(v any) proto.Message {
	if m, ok := v.(proto.Message); ok && m.ProtoReflect().IsValid() {
		return m
	}
	return nil
}

// sendAttempt sends the request once or twice, and gives the caller one of the results.
func (h *hedgedCall) sendAttempt(ctx context.Context) (*attempt, retryclient.Outcome) {
	result, o := h.Hedge(ctx, h.sendClone, nil)
	switch {
	case result.attempt == nil: // ctx ended before any result
		result.attempt = newAttempt(status.FromContextError(ctx.Err()).Err())
		o = h.classifyAttempt(result.attempt)
	case result.err == nil:
		proto.Reset(h.reply)
		proto.Merge(h.reply, result.reply)
	}
	h.fillOutputOptions(result.attempt)
	return result.attempt, o
}

func (h *hedgedCall) sendClone(ctx context.Context) (hedgedResult, retryclient.Outcome) {
	request := h.cloneRequest()
	if request == nil {
		return hedgedResult{}, retryclient.Outcome{Err: context.Canceled}
	}
	reply := h.replyType.New().Interface()
	a := h.invoke(ctx, request, reply, h.sharedOptions)
	return hedgedResult{a, reply}, h.classifyAttempt(a)
}

// cloneRequest returns nil if the call has returned.
func (h *hedgedCall) cloneRequest() proto.Message {
	h.mu.Lock()
	defer h.mu.Unlock()
	return proto.Clone(h.request)
}

// releaseRequest must be called before the caller can change its request again.
func (h *hedgedCall) releaseRequest() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.request = nil
}

// fillOutputOptions does for the caller's options what grpc would have done.
func (h *hedgedCall) fillOutputOptions(a *attempt) {
	if a.hadStream() {
		for _, opt := range h.outputOptions {
			switch opt := opt.(type) {
			case grpc.HeaderCallOption:
				*opt.HeaderAddr = a.header
			case grpc.TrailerCallOption:
				*opt.TrailerAddr = a.trailer
			case grpc.PeerCallOption:
				*opt.PeerAddr = a.peer
			}
		}
	}
	callOnFinish(h.outputOptions, a.err)
}

// callOnFinish calls the functions of the grpc.OnFinish options among opts.
func callOnFinish(opts []grpc.CallOption, err error) {
	for _, opt := range opts {
		if opt, ok := opt.(grpc.OnFinishCallOption); ok {
			opt.OnFinish(err)
		}
	}
}

package retrygrpc_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

// The methods of the test service.
const (
	get    = "/retrytest.Store/Get"    // NO_SIDE_EFFECTS
	put    = "/retrytest.Store/Put"    // IDEMPOTENT
	add    = "/retrytest.Store/Add"    // not idempotent
	watch  = "/retrytest.Store/Watch"  // a server stream, NO_SIDE_EFFECTS
	drain  = "/retrytest.Store/Drain"  // a server stream, not idempotent
	upload = "/retrytest.Store/Upload" // a client stream
)

// registerService does what the service's generated code would.
func registerService() error {
	const types = `input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue"`
	const descriptorText = `name: "retrytest.proto" package: "retrytest" syntax: "proto3" dependency: "google/protobuf/wrappers.proto"
		service {
			name: "Store"
			method { name: "Get" ` + types + ` options { idempotency_level: NO_SIDE_EFFECTS } }
			method { name: "Put" ` + types + ` options { idempotency_level: IDEMPOTENT } }
			method { name: "Add" ` + types + ` }
			method { name: "GetNext" ` + types + ` options { deprecated: true } }
			method { name: "Watch" ` + types + ` server_streaming: true options { idempotency_level: NO_SIDE_EFFECTS } }
			method { name: "Drain" ` + types + ` server_streaming: true }
			method { name: "Upload" ` + types + ` client_streaming: true }
		}`
	var source descriptorpb.FileDescriptorProto
	if err := prototext.Unmarshal([]byte(descriptorText), &source); err != nil {
		return err
	}
	file, err := protodesc.NewFile(&source, protoregistry.GlobalFiles)
	if err != nil {
		return err
	}
	return protoregistry.GlobalFiles.RegisterFile(file)
}

// TestMain seeds the property tests. To explore, pass -rapid.seed=0, which picks a
// seed at random, and a larger -rapid.checks.
func TestMain(m *testing.M) {
	if err := errors.Join(registerService(), flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "150")); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

type stringValue = wrapperspb.StringValue

var errUnavailable = status.Error(codes.Unavailable, "down")

// A handler serves the nth request that a server gets, counted from 1. If it returns
// nil, the reply is "reply n".
type handler func(ctx context.Context, n int) error

// respondAlways responds to every request alike.
func respondAlways(err error) handler { return respondInOrder(err) }

// respondInOrder gives its responses in order, and repeats the last.
func respondInOrder(errs ...error) handler {
	return func(_ context.Context, n int) error { return errs[min(n, len(errs))-1] }
}

// blockUntilCanceled waits until the client has given up on the attempt.
func blockUntilCanceled(ctx context.Context) error {
	<-ctx.Done()
	return status.FromContextError(ctx.Err()).Err()
}

func newRetryInfoError(code codes.Code, wait time.Duration) error {
	s, _ := status.New(code, "later").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
	return s.Err()
}

func setPushback(ctx context.Context, values ...string) {
	_ = grpc.SetTrailer(ctx, metadata.MD{"grpc-retry-pushback-ms": values})
}

type streamKey struct{}

// sendFirstMessage sends a message from inside a handler.
func sendFirstMessage(ctx context.Context) {
	_ = ctx.Value(streamKey{}).(grpc.ServerStream).SendMsg(wrapperspb.String("early"))
}

// A fixture is a real server with a client for it.
type fixture struct {
	retrygrpc.Interceptor
	conn         *grpc.ClientConn
	server       *grpc.Server
	serve        handler
	requestCount atomic.Int32 // requests that the server has run
	attemptCount atomic.Int32 // calls that the interceptor has made

	mu       sync.Mutex
	events   []retry.Event
	requests []string
	accepted []net.Conn
}

// testingT is what a fixture needs of a *testing.T or a *rapid.T.
type testingT interface {
	require.TestingT
	Cleanup(func())
}

// newFixture returns a fixture on loopback whose client makes three attempts, and skips every
// delay.
func newFixture(t testingT, serve handler, options ...grpc.DialOption) *fixture {
	s, listener := &fixture{serve: serve}, listen(t)
	s.start(t, listener)
	s.dial(t, listener.Addr().String(), options...)
	return s
}

// newClient is newFixture for a server of the test's own, or for none.
func newClient(t testingT, address string, options ...grpc.DialOption) *fixture {
	s := new(fixture)
	s.dial(t, address, options...)
	return s
}

// newMemoryFixture returns a fixture that works on a fake clock. Its client has the
// default policy, and its server takes only small requests.
func newMemoryFixture(t testingT, serve handler, options ...grpc.DialOption) *fixture {
	s, listener := &fixture{serve: serve}, bufconn.Listen(1<<16)
	s.start(t, listener, grpc.MaxHeaderListSize(4096), grpc.MaxRecvMsgSize(1024))
	s.dial(t, "memory", append([]grpc.DialOption{withMemoryDialer(listener)}, options...)...)
	s.Policy = retry.Policy{OnEvent: s.record}
	return s
}

func listen(t testingT) net.Listener {
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func withMemoryDialer(listener *bufconn.Listener) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) })
}

// withRefusedDials makes every dial fail.
func withRefusedDials() grpc.DialOption {
	return grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.New("connection refused") })
}

func (s *fixture) start(t testingT, listener net.Listener, options ...grpc.ServerOption) {
	s.server = grpc.NewServer(append(options, grpc.UnknownServiceHandler(s.handle), grpc.WaitForHandlers(true))...)
	go func(server *grpc.Server) { _ = server.Serve(trackingListener{listener, s}) }(s.server)
	t.Cleanup(s.server.Stop)
}

func (s *fixture) handle(_ any, stream grpc.ServerStream) error {
	var request stringValue
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	s.mu.Lock()
	s.requests = append(s.requests, request.GetValue())
	s.mu.Unlock()
	n := int(s.requestCount.Add(1))
	if err := s.serve(context.WithValue(stream.Context(), streamKey{}, stream), n); err != nil {
		return err
	}
	return stream.SendMsg(wrapperspb.String(fmt.Sprint("reply ", n)))
}

type trackingListener struct {
	net.Listener
	fixture *fixture
}

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.fixture.mu.Lock()
		defer l.fixture.mu.Unlock()
		l.fixture.accepted = append(l.fixture.accepted, conn)
	}
	return conn, err
}

// dropConnections closes the server's connections with no GOAWAY.
func (s *fixture) dropConnections() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.accepted {
		_ = conn.Close()
	}
}

func (s *fixture) dial(t testingT, address string, options ...grpc.DialOption) {
	wake := make(chan struct{}, 1)
	s.Policy = retry.Policy{Schedule: retry.Constant(time.Millisecond).Limit(2), Wake: wake, OnEvent: func(ctx context.Context, e retry.Event) {
		s.record(ctx, e)
		select {
		case wake <- struct{}{}:
		default:
		}
	}}
	var err error
	s.conn, err = grpc.NewClient("passthrough://user:secret@x/"+address+"?token=secret", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithChainUnaryInterceptor(s.Unary, s.countUnary), grpc.WithChainStreamInterceptor(s.Stream, s.countStream),
	}, options...)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.conn.Close() })
}

func (s *fixture) countUnary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	s.attemptCount.Add(1)
	return next(ctx, method, req, reply, cc, opts...)
}

func (s *fixture) countStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s.attemptCount.Add(1)
	return next(ctx, desc, cc, method, opts...)
}

func (s *fixture) record(_ context.Context, e retry.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, e)
}

// filterEvents returns the events of one kind.
func (s *fixture) filterEvents(kind retry.EventKind) []retry.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.events), func(e retry.Event) bool { return e.Kind != kind })
}

// getGaveUpError returns the error in the only GaveUp event.
func (s *fixture) getGaveUpError(t *testing.T) error {
	t.Helper()
	events := s.filterEvents(retry.GaveUp)
	require.Len(t, events, 1)
	return events[0].Err
}

// call calls a method of any kind, as generated code does, and reads all of its response.
func (s *fixture) call(ctx context.Context, method string, options ...grpc.CallOption) error {
	_, err := s.callWithRequest(ctx, method, "request", options...)
	return err
}

// callWithRequest is call with the request and the replies.
func (s *fixture) callWithRequest(ctx context.Context, method, request string, options ...grpc.CallOption) (replies []string, err error) {
	var reply stringValue
	if method != watch && method != drain && method != upload {
		if err := s.conn.Invoke(ctx, method, wrapperspb.String(request), &reply, options...); err != nil {
			return nil, err
		}
		return []string{reply.GetValue()}, nil
	}
	stream, err := s.open(ctx, method, wrapperspb.String(request), options...)
	if err != nil {
		return nil, err
	}
	return readAll(stream)
}

func (s *fixture) open(ctx context.Context, method string, request *stringValue, options ...grpc.CallOption) (grpc.ClientStream, error) {
	desc := &grpc.StreamDesc{ServerStreams: method != upload, ClientStreams: method == upload}
	stream, err := s.conn.NewStream(ctx, desc, method, options...)
	if err != nil {
		return nil, err
	}
	if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return stream, stream.CloseSend()
}

func readAll(stream grpc.ClientStream) (replies []string, err error) {
	for {
		var reply stringValue
		switch err := stream.RecvMsg(&reply); {
		case errors.Is(err, io.EOF):
			return replies, nil
		case err != nil:
			return replies, err
		}
		replies = append(replies, reply.GetValue())
	}
}

func (s *fixture) getBreaker() *retry.Breaker {
	return s.Breakers.Get(retrygrpc.DefaultKey(s.conn.Target(), ""))
}

func newBreakerGroup(failures int) *retry.Group {
	return &retry.Group{New: func(key string) *retry.Breaker { return &retry.Breaker{Name: key, Trip: retry.Consecutive(failures)} }}
}

// runForMethods runs a subtest for each method.
func runForMethods(t *testing.T, methods []string, test func(t *testing.T, method string)) {
	t.Helper()
	for _, method := range methods {
		t.Run(method[len("/retrytest.Store/"):], func(t *testing.T) { test(t, method) })
	}
}

// Each list has a unary method and a server stream, which follow the same rules.
var (
	idempotentMethods    = []string{put, watch}
	nonIdempotentMethods = []string{add, drain}
)

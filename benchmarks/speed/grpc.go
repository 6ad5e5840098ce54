package speed

import (
	"context"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/failsafegrpc"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	middleware "github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
	"github.com/retry/retry/retryotel"
)

func dial(b *testing.B, options ...grpc.DialOption) *grpc.ClientConn {
	b.Helper()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	must(err)
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	b.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	must(err)
	b.Cleanup(func() { _ = conn.Close() })
	conn.Connect()
	for state := conn.GetState(); state != connectivity.Ready; state = conn.GetState() {
		conn.WaitForStateChange(ctx, state)
	}
	return conn
}

func everyMethod(string) bool { return true }

// unaryRow times the interceptors, with what use makes of each. A row with failures
// has no budget, which would hold its retries back.
func unaryRow(name string, failures int, use func(grpc.UnaryClientInterceptor) job) Row {
	return row(name,
		newOurContender(func(b *testing.B) func() {
			retries := &retrygrpc.Interceptor{Idempotent: everyMethod}
			if failures > 0 {
				retries.Policy.Schedule, retries.DisableBudget = retry.Constant(0).Limit(failures), true
			}
			return use(retries.Unary)(b)
		}),
		newContender(Floor, use(interceptMinimally)),
		newContender("go-grpc-middleware", use(middleware.UnaryClientInterceptor(middleware.WithMax(10), middleware.WithBackoff(middleware.BackoffLinear(0))))),
	)
}

// interceptMinimally records the time, for MaxElapsed. It asks for the headers, the trailers
// and the peer, which say whether the call may be retried.
func interceptMinimally(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	time.Since(epoch)
	for attemptCtx, attemptCount := ctx, 1; ctx.Err() == nil; attemptCount++ {
		var response struct {
			header, trailer metadata.MD
			peer            peer.Peer
			options         [4]grpc.CallOption
		}
		options := append(append(response.options[:0], opts...), grpc.Header(&response.header), grpc.Trailer(&response.trailer), grpc.Peer(&response.peer))
		if invoke(attemptCtx, method, req, reply, cc, options...) == nil {
			break
		}
		attemptCtx = metadata.AppendToOutgoingContext(ctx, "grpc-previous-rpc-attempts", strconv.Itoa(attemptCount))
	}
	return ctx.Err()
}

//go:noinline
func newInvokeJob(failures int) func(grpc.UnaryClientInterceptor) job {
	return func(intercept grpc.UnaryClientInterceptor) job {
		return func(b *testing.B) func() {
			conn, f := dial(b), &failingOp{n: failures, err: status.Error(codes.Unavailable, "down")}
			invoke := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
				if failures == 0 {
					return nil
				}
				return f.run()
			}
			options := []grpc.CallOption{grpc.StaticMethod()} // as generated clients pass
			return func() { must(intercept(ctx, "/a.B/C", nil, nil, conn, invoke, options...)) }
		}
	}
}

//go:noinline
func newCheckJob(intercept grpc.UnaryClientInterceptor) job {
	return func(b *testing.B) func() {
		client := grpc_health_v1.NewHealthClient(dial(b, grpc.WithUnaryInterceptor(intercept)))
		return func() { mustSucceed(client.Check(ctx, new(grpc_health_v1.HealthCheckRequest))) }
	}
}

// newWatchJob opens a server stream and reads its first message. A nil interceptor is none.
//
//go:noinline
func newWatchJob(intercept grpc.StreamClientInterceptor) job {
	return func(b *testing.B) func() {
		client := grpc_health_v1.NewHealthClient(dial(b, grpc.WithStreamInterceptor(intercept)))
		return func() {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			stream, err := client.Watch(ctx, new(grpc_health_v1.HealthCheckRequest))
			must(err)
			mustSucceed(stream.Recv())
		}
	}
}

func serverStreamRow() Row {
	return row("gRPC server stream to its first message, on loopback",
		newOurContender(func(b *testing.B) func() { return newWatchJob(new(retrygrpc.Interceptor).Stream)(b) }),
		newContender(Floor, newWatchJob(nil)),
		newContender("go-grpc-middleware", newWatchJob(middleware.StreamClientInterceptor(middleware.WithMax(10)))),
	)
}

// hedgedUnaryRow times what hedging costs a call that isn't slow. Ours also sends
// its share of hedged attempts. The peer's would write to the same reply, so
// its delay is too long for one to start.
func hedgedUnaryRow() Row {
	return row("gRPC unary with hedging on, on loopback",
		newOurContender(func(b *testing.B) func() {
			return newCheckJob((&retrygrpc.Interceptor{Hedge: 0.05, Idempotent: everyMethod}).Unary)(b)
		}),
		newContender(Floor, newCheckJob(nil)),
		newContender("failsafe-go", newCheckJob(failsafegrpc.NewUnaryClientInterceptor[any](hedgepolicy.NewWithDelay[any](time.Minute)))),
	)
}

func grpcRows() []Row {
	return append(withParallel(unaryRow("gRPC unary, in memory", 0, newInvokeJob(0))),
		unaryRow("gRPC unary after three failures, in memory", 3, newInvokeJob(3)),
		unaryRow("gRPC unary, on loopback", 0, newCheckJob),
		hedgedUnaryRow(),
		serverStreamRow(),
		row("OpenTelemetry hook, a retry", newOurContender(func(*testing.B) func() {
			hook, err := retryotel.Hook(metric.NewMeterProvider(metric.WithReader(metric.NewManualReader())))
			must(err)
			return func() { hook(ctx, retry.Event{Kind: retry.Retrying, Name: "db", Delay: time.Second}) }
		})),
	)
}

package retrygrpc_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retrygrpc"
)

func Example() {
	ctx := context.Background()

	// The server fails its first two calls.
	var calls atomic.Int32
	server := grpc.NewServer(grpc.UnaryInterceptor(
		func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			if calls.Add(1) <= 2 {
				return nil, status.Error(codes.Unavailable, "warming up")
			}
			return handle(ctx, req)
		}))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	retries := &retrygrpc.Interceptor{
		// Check is safe to repeat, but its .proto file doesn't say so.
		Idempotent: func(method string) bool {
			return method == grpc_health_v1.Health_Check_FullMethodName || retrygrpc.DefaultIdempotent(method)
		},
		Policy: retry.Policy{OnEvent: func(_ context.Context, e retry.Event) {
			if e.Kind == retry.Retrying || e.Kind == retry.Recovered {
				fmt.Printf("%v after attempt %d\n", e.Kind, e.Attempt)
			}
		}},
	}
	conn, err := grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(retries.Unary),
		grpc.WithChainStreamInterceptor(retries.Stream),
	)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = conn.Close() }()

	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(reply.GetStatus())
	// Output:
	// retrying after attempt 1
	// retrying after attempt 2
	// recovered after attempt 3
	// SERVING
}

// This program uses retrygrpc as an outsider would.
package main

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/retry/retry/retrygrpc"
)

func main() {
	ctx := context.Background()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterHealthServer(server, health.NewServer())
	go func() { log.Fatal(server.Serve(listener)) }()

	var retries retrygrpc.Interceptor
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithUnaryInterceptor(retries.Unary), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	if _, err := pb.NewHealthClient(conn).Check(ctx, new(pb.HealthCheckRequest)); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok")
}

package retrygrpc_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retry/retry/retrygrpc"
)

func TestUnary_SuccessAllocatesThreeTimes(t *testing.T) {
	interceptor, options := new(retrygrpc.Interceptor), []grpc.CallOption{grpc.StaticMethod()}
	succeed := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil }
	var err error
	allocCount := testing.AllocsPerRun(1000, func() { err = interceptor.Unary(t.Context(), get, nil, nil, nil, succeed, options...) })
	require.NoError(t, err)
	assert.LessOrEqual(t, allocCount, 3.0)
}

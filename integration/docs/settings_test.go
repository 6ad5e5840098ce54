package docs_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retrygrpc"
)

// Neither retryconfig nor retrygrpc requires the other, so their combination is tested here.
func TestGRPCClient_UsesRegistryPolicyForTarget(t *testing.T) {
	loadFile := func(text string) retryconfig.File {
		f, err := retryconfig.Load(strings.NewReader(text))
		require.NoError(t, err)
		return f
	}
	synctest.Test(t, func(t *testing.T) {
		registry, err := loadFile(`services: {"*": {schedule: {retries: 4}}, "passthrough:///users": {schedule: {retries: 0}}}`).Build(retryconfig.Options{})
		require.NoError(t, err)
		interceptor := &retrygrpc.Interceptor{
			PolicyFor:  registry.Policy,
			Breakers:   registry.Breakers(),
			Idempotent: func(string) bool { return true },
		}
		countAttempts := func(target string) (attemptCount int) {
			conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials())) // it never dials
			require.NoError(t, err)
			defer func() { require.NoError(t, conn.Close()) }()
			err = interceptor.Unary(t.Context(), "/users.Users/Get", nil, nil, conn,
				func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
					attemptCount++
					return status.Error(codes.Unavailable, "down")
				})
			require.Equal(t, codes.Unavailable, status.Code(err))
			return attemptCount
		}
		assert.Equal(t, 1, countAttempts("passthrough:///users"))
		assert.Equal(t, 5, countAttempts("passthrough:///orders"))

		require.NoError(t, registry.Update(loadFile(`services: {"*": {schedule: {retries: 2}}}`)))
		assert.Equal(t, 3, countAttempts("passthrough:///users"))
	})
}

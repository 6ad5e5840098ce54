package recipes

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/retry/retry"
)

// A replicaSet reads from several hosts with the same data. Share one, and call
// hosts.SetEndpoints before the first read and whenever the hosts change.
type replicaSet struct {
	hosts    retry.Balancer[string]
	getValue func(ctx context.Context, host, key string) ([]byte, error)
}

func (r *replicaSet) readValue(ctx context.Context, key string) ([]byte, error) {
	policy := retry.Policy{
		AttemptTimeout: 2 * time.Second,
		If:             func(err error) bool { return !errors.Is(err, fs.ErrNotExist) },
	}
	return retry.Do(ctx, policy, r.hosts.RouteOp(func(ctx context.Context, host string) ([]byte, error) {
		return r.getValue(ctx, host, key)
	}))
}

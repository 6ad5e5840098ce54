package recipes

import (
	"context"
	"time"

	"github.com/retry/retry"
)

// waitUntilReady polls for up to 10 minutes, and stops at the first error.
func waitUntilReady(ctx context.Context, getStatus retry.Op[string]) error {
	policy := retry.Policy{
		Schedule:   retry.Constant(2 * time.Second),
		MaxElapsed: 10 * time.Minute,
		If:         func(error) bool { return false },
	}
	_, err := retry.Poll(ctx, policy, getStatus, func(s string) bool { return s == "ready" })
	return err
}

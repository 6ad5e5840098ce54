package recipes

import (
	"context"

	"github.com/retry/retry"
)

// runNumbered passes op the number of its attempt, from 1.
func runNumbered(ctx context.Context, policy retry.Policy, op func(ctx context.Context, attempt int) error) error {
	attempt := 0
	return retry.Run(ctx, policy, func(ctx context.Context) error {
		attempt++
		return op(ctx, attempt)
	})
}

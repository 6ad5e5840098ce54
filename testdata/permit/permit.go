// Package permit is input for go vet, which should report the copy alone.
package permit

import (
	"context"

	"github.com/retry/retry"
)

// Use follows the manual, and then copies the permit.
func Use(ctx context.Context, b *retry.Breaker) error {
	permit, err := b.Allow(ctx)
	if err != nil {
		return err
	}
	defer permit.Done(nil)
	copied := permit
	copied.Done(nil)
	return nil
}

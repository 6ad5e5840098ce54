package recipes

import (
	"context"
	"fmt"
	"time"

	"github.com/retry/retry"
)

// sendAll sends items, and then only those that sendBatch reports as unprocessed. It
// returns the items that were never processed.
func sendAll[T any](ctx context.Context, items []T, sendBatch func(context.Context, []T) (unprocessed []T, err error)) ([]T, error) {
	schedule := retry.Exponential(2).Cap(5 * time.Second).FullJitter().Limit(8)
	pending := items
	err := retry.Run(ctx, schedule, func(ctx context.Context) error {
		unprocessed, err := sendBatch(ctx, pending)
		if err != nil {
			return err // the whole call failed, so send the same items again
		}
		hasProgress := len(unprocessed) < len(pending)
		pending = unprocessed
		if len(pending) == 0 {
			return nil
		}
		err = fmt.Errorf("%d of %d items are unprocessed", len(pending), len(items))
		if hasProgress {
			return retry.Progress(err)
		}
		return err
	})
	return pending, err
}

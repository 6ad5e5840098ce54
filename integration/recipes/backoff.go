package recipes

import (
	"context"
	"errors"
	"time"

	"github.com/retry/retry"
)

var errQuota = errors.New("quota exceeded")

// runWithQuota retries most errors quickly, and errQuota slowly.
func runWithQuota(ctx context.Context, op func(context.Context) error) error {
	defaultSchedule := retry.Exponential(2).Cap(time.Second).Jitter(0.2).Limit(8)
	quotaSchedule := retry.Exponential(2).From(10 * time.Second).Cap(time.Minute)
	quotaErrorCount := 0
	return retry.Run(ctx, defaultSchedule, func(ctx context.Context) error {
		err := op(ctx)
		if errors.Is(err, errQuota) {
			quotaErrorCount++
			delay, _ := quotaSchedule.Delay(quotaErrorCount)
			return retry.After(delay, err)
		}
		return err
	})
}

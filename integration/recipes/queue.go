package recipes

import (
	"context"
	"time"

	"github.com/retry/retry"
)

// A message is what your queue delivers.
type message interface {
	DeliveryCount() int // 1 for the first
	Ack() error
	Redeliver(after time.Duration) error
	DeadLetter(cause error) error
}

var redeliveryPolicy = retry.Policy{Schedule: retry.Exponential(4).From(time.Second).Cap(time.Hour).Jitter(0.2).Limit(8)}

// consumeMessage handles one delivery. The queue applies the delay, so the worker isn't blocked.
func consumeMessage(ctx context.Context, breaker *retry.Breaker, m message, handleMessage func(context.Context) error) error {
	err := breaker.Run(ctx, handleMessage)
	if err == nil {
		return m.Ack()
	}
	if ctx.Err() != nil {
		return m.Redeliver(0) // the process is shutting down, so the message didn't cause err
	}
	delay, ok := redeliveryPolicy.Next(m.DeliveryCount(), err)
	if !ok {
		return m.DeadLetter(err)
	}
	return m.Redeliver(delay)
}

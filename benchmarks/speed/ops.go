package speed

import (
	"context"
	"testing"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/fallback"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	"golang.org/x/sync/semaphore"

	"github.com/retry/retry"
)

func opsRows() []Row {
	rows := []Row{
		newFailoverRow("Failover, the first op succeeds", 0),
		newFailoverRow("Failover past one failure", 1),
		newFailoverRow("Failover past ten failures", 10),
		newAdaptiveHedgeRow(),
	}
	return append(rows, withParallel(newIdleThrottleRow(), newLimiterRow())...)
}

// newFailoverRow has failures ops that fail, one that succeeds, and one that is unused.
func newFailoverRow(name string, failures int) Row {
	fail := func(context.Context) (int, error) { return 0, errFail }
	var ops []retry.Op[int]
	for range failures {
		ops = append(ops, fail)
	}
	ops = append(ops, succeed, succeed)

	// The last of failsafe-go's policies is the innermost, and so runs first.
	var fallbacks []failsafe.Policy[int]
	for i := len(ops) - 1; i > 0; i-- {
		fallbacks = append(fallbacks, fallback.NewWithFunc(func(failsafe.Execution[int]) (int, error) { return ops[i](ctx) }))
	}
	fs, firstOp := failsafe.With(fallbacks...), func() (int, error) { return ops[0](ctx) }
	op := retry.Failover(ops...)
	return row(name,
		newOurContender(newPlainJob(func() { mustSucceed(op(ctx)) })),
		newContender(Floor, newPlainJob(func() {
			for _, op := range ops {
				must(ctx.Err())
				if _, err := op(ctx); err == nil {
					return
				}
			}
		})),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(firstOp)) })),
	)
}

func newAdaptiveHedgeRow() Row {
	return row("Hedge with an adaptive delay",
		newOurContender(func(*testing.B) func() {
			op := retry.Hedge(new(retry.Hedger), succeed, nil)
			return func() { mustSucceed(op(ctx)) }
		}),
		newContender("failsafe-go", func(*testing.B) func() {
			fs := failsafe.With(hedgepolicy.NewWithDelayQuantile[int](0.95, 500, 20))
			return func() { mustSucceed(fs.Get(succeedPlain)) }
		}),
	)
}

func newIdleThrottleRow() Row {
	p := retry.Policy{Throttle: new(retry.Throttle)}
	return row("First attempt, with a Throttle that isn't limiting",
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, p, succeed)) })),
		newContender(Floor, newPlainJob(func() { must(ctx.Err()); mustSucceed(succeed(ctx)) })),
	)
}

// newLimiterRow has a limit that is never reached, so no call waits.
func newLimiterRow() Row {
	const limit = 1000
	return row("First attempt, with a Limiter that has a free slot",
		newOurContender(func(*testing.B) func() {
			p := retry.Policy{Limiter: &retry.Limiter{Min: limit}}
			return func() { mustSucceed(retry.Do(ctx, p, succeed)) }
		}),
		newContender("x/sync/semaphore", func(*testing.B) func() {
			slots := semaphore.NewWeighted(limit)
			return func() {
				must(slots.Acquire(ctx, 1))
				defer slots.Release(1)
				mustSucceed(succeed(ctx))
			}
		}),
		newContender("failsafe-go", func(*testing.B) func() {
			limiter := adaptivelimiter.NewBuilder[int]().WithLimits(limit, 2*limit, limit).Build()
			return func() {
				permit, err := limiter.AcquirePermit(ctx)
				must(err)
				defer permit.Record()
				mustSucceed(succeed(ctx))
			}
		}),
	)
}

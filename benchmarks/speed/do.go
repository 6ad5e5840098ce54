package speed

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	avast "github.com/avast/retry-go/v5"
	"github.com/cenkalti/backoff/v7"
	"github.com/eapache/go-resiliency/retrier"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/failsafe-go/failsafe-go/timeout"
	sethvargo "github.com/sethvargo/go-retry"

	"github.com/retry/retry"
)

const initialDelay, maxDelay = 100 * time.Millisecond, 5 * time.Second

func newDefaultSchedule() retry.Schedule {
	return retry.Exponential(2).Cap(maxDelay).Jitter(0.2).Limit(10)
}

func newSethvargo(retries uint64) sethvargo.Backoff {
	return sethvargo.WithMaxRetries(retries, sethvargo.WithJitterPercent(20, sethvargo.WithCappedDuration(maxDelay, sethvargo.NewExponential(initialDelay))))
}

func newFailsafe() retrypolicy.Builder[int] {
	return retrypolicy.NewBuilder[int]().WithBackoff(initialDelay, maxDelay).WithJitterFactor(0.2).WithMaxRetries(10)
}

func newAvast() *avast.RetrierWithData[int] {
	return avast.NewWithData[int](avast.Attempts(11), avast.MaxDelay(maxDelay))
}

func newEapache() *retrier.Retrier {
	return retrier.New(retrier.LimitedExponentialBackoff(10, initialDelay, maxDelay), nil)
}

func doRows() []Row {
	s, backoffs, eapache, av, fs := newDefaultSchedule(), newSethvargo(10), newEapache(), newAvast(), failsafe.With(newFailsafe().Build())
	p := retry.Policy{Schedule: s, If: func(error) bool { return true }}
	floor := newContender(Floor, newPlainJob(func() { must(ctx.Err()); mustSucceed(succeed(ctx)) }))
	peers := []Contender{
		floor,
		newContender("sethvargo", newPlainJob(func() { mustSucceed(sethvargo.DoValue(ctx, backoffs, succeed)) })),
		newContender("cenkalti", newPlainJob(func() { mustSucceed(backoff.Retry(ctx, succeedPlain)) })),
		newContender("avast", newPlainJob(func() { mustSucceed(av.Do(succeedPlain)) })),
		newContender("eapache", newPlainJob(func() { must(eapache.Run(succeedError)) })),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(succeedPlain)) })),
	}
	wrapped := fmt.Errorf("a: %w", fmt.Errorf("b: %w", fmt.Errorf("c: %w", errFail)))
	return slices.Concat(withParallel(
		row("First attempt, Schedule", append([]Contender{newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, s, succeed)) }))}, peers...)...),
	), []Row{
		row("First attempt, Policy", append([]Contender{newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, p, succeed)) }))}, peers...)...),
		row("First attempt, Run with a Policy", append([]Contender{newOurContender(newPlainJob(func() { must(retry.Run(ctx, p, succeedRun)) }))}, peers...)...),
		row("First attempt, built at the call",
			newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, retry.Exponential(2).Cap(maxDelay).Jitter(0.2).Limit(10), succeed)) })), floor,
			newContender("sethvargo", newPlainJob(func() { mustSucceed(sethvargo.DoValue(ctx, newSethvargo(10), succeed)) })),
			newContender("cenkalti", newPlainJob(func() { mustSucceed(backoff.Retry(ctx, succeedPlain, backoff.WithMaxTries(11))) })),
			newContender("avast", newPlainJob(func() { mustSucceed(newAvast().Do(succeedPlain)) })),
			newContender("eapache", newPlainJob(func() { must(newEapache().Run(succeedError)) })),
			newContender("failsafe-go", newPlainJob(func() { mustSucceed(failsafe.With(newFailsafe().Build()).Get(succeedPlain)) })),
		),
		newFailuresRow("Three failures, no delay", 3, 0, errFail),
		newFailuresRow("Thirty failures, no delay", 30, 0, errFail),
		newFailuresRow("Three wrapped failures", 3, 0, wrapped),
		newFailuresRow("Three real waits of 1µs", 3, time.Microsecond, errFail),
		newGiveUpRow(), newHookRow(), newPollRow(), newHedgeRow(),
	}, withParallel(newBudgetRow(), newEveryFieldRow()))
}

func newFailuresRow(name string, n int, delay time.Duration, err error) Row {
	s := retry.Constant(delay).Limit(n)
	constant := sethvargo.WithMaxRetries(uint64(n), func(uint64) (time.Duration, bool) { return delay, false })
	eapache := retrier.New(retrier.ConstantBackoff(n, delay), nil)
	av := avast.NewWithData[int](avast.Attempts(uint(n+1)), avast.Delay(delay), avast.DelayType(avast.FixedDelay))
	fs := failsafe.With(retrypolicy.NewBuilder[int]().WithMaxRetries(n).WithDelay(delay).Build())
	cenkalti := []backoff.RetryOption{backoff.WithBackOff(backoff.NewConstantBackOff(delay)), backoff.WithMaxElapsedTime(0)}
	f, marked := &failingOp{n: n, err: err}, &failingOp{n: n, err: sethvargo.RetryableError(err)}
	op, get, run, markedOp := f.op, f.get, f.run, marked.op
	return row(name,
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, s, op)) })),
		newContender(Floor, newPlainJob(func() {
			for ctx.Err() == nil && run() != nil {
				if delay > 0 {
					time.Sleep(delay)
				}
			}
		})),
		newContender("sethvargo", newPlainJob(func() { mustSucceed(sethvargo.DoValue(ctx, constant, markedOp)) })),
		newContender("cenkalti", newPlainJob(func() { mustSucceed(backoff.Retry(ctx, get, cenkalti...)) })),
		newContender("avast", newPlainJob(func() { mustSucceed(av.Do(get)) })),
		newContender("eapache", newPlainJob(func() { must(eapache.Run(run)) })),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(get)) })),
	)
}

func newGiveUpRow() Row {
	s, marked := retry.Constant(0).Limit(3), sethvargo.RetryableError(errFail)
	constant := sethvargo.WithMaxRetries(3, func(uint64) (time.Duration, bool) { return 0, false })
	eapache := retrier.New(retrier.ConstantBackoff(3, 0), nil)
	return row("Giving up after four attempts",
		newOurContender(newPlainJob(func() { mustFail(retry.Do(ctx, s, func(context.Context) (int, error) { return 0, errFail })) })),
		newContender("sethvargo", newPlainJob(func() {
			mustFail(sethvargo.DoValue(ctx, constant, func(context.Context) (int, error) { return 0, marked }))
		})),
		newContender("eapache", newPlainJob(func() { mustFail(0, eapache.Run(func() error { return errFail })) })),
	)
}

func ignore(context.Context, retry.Event) {}

func newHookRow() Row {
	p := retry.Policy{Schedule: retry.Constant(0).Limit(3), OnEvent: ignore}
	options := []backoff.RetryOption{backoff.WithBackOff(&backoff.ZeroBackOff{}), backoff.WithNotify(func(error, time.Duration) {})}
	fs := failsafe.With(retrypolicy.NewBuilder[int]().WithMaxRetries(3).OnRetry(func(failsafe.ExecutionEvent[int]) {}).Build())
	av := avast.NewWithData[int](avast.Delay(0), avast.DelayType(avast.FixedDelay), avast.OnRetry(func(uint, error) {}))
	f := &failingOp{n: 3, err: errFail}
	op, get := f.op, f.get
	return row("Three failures, with a hook",
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, p, op)) })),
		newContender("cenkalti", newPlainJob(func() { mustSucceed(backoff.Retry(ctx, get, options...)) })),
		newContender("avast", newPlainJob(func() { mustSucceed(av.Do(get)) })),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(get)) })),
	)
}

func newBudgetRow() Row {
	p := retry.Policy{Schedule: newDefaultSchedule(), Budget: new(retry.Budget)}
	fs := failsafe.With(newFailsafe().WithBudget(budget.New()).Build())
	return row("First attempt, with a budget",
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, p, succeed)) })),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(succeedPlain)) })),
	)
}

func newEveryFieldRow() Row {
	p := retry.Policy{
		Name: "db", Schedule: newDefaultSchedule(), If: func(error) bool { return true }, MaxElapsed: time.Minute, AttemptTimeout: time.Second,
		MaxRetryAfter: time.Minute, Budget: new(retry.Budget), WaitWhenOpen: true, Wake: make(chan struct{}), OnEvent: ignore,
	}
	fs := failsafe.With[int](newFailsafe().WithMaxDuration(time.Minute).Build(), timeout.New[int](time.Second))
	return row("First attempt, every field set",
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, p, succeed)) })),
		newContender(Floor, newPlainJob(func() {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			mustSucceed(succeed(ctx))
		})),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(succeedPlain)) })),
	)
}

func newPollRow() Row {
	s, pollCount := retry.Constant(0).Limit(3), 0
	poll := func() (int, error) { pollCount++; return pollCount % 4, ctx.Err() }
	fs := failsafe.With(retrypolicy.NewBuilder[int]().WithMaxRetries(3).HandleIf(func(n int, _ error) bool { return n != 0 }).Build())
	return row("Poll, ready at the fourth attempt",
		newOurContender(newPlainJob(func() {
			mustSucceed(retry.Poll(ctx, s, func(context.Context) (int, error) { return poll() }, func(n int) bool { return n == 0 }))
		})),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(poll)) })),
	)
}

func newHedgeRow() Row {
	fs := failsafe.With(hedgepolicy.NewWithDelay[int](time.Second))
	return row("Hedge, the first attempt wins",
		newOurContender(func(*testing.B) func() {
			op := retry.Hedge(retry.Steps(time.Second), succeed, nil)
			return func() { mustSucceed(op(ctx)) }
		}),
		newContender(Floor, newPlainJob(func() {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			timer, done := time.NewTimer(time.Second), make(chan error)
			defer timer.Stop()
			go func() { _, err := succeed(ctx); done <- err }()
			select {
			case err := <-done:
				must(err)
			case <-timer.C:
			}
		})),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(succeedPlain)) })),
	)
}

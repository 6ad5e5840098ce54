package speed

import (
	"context"
	"slices"
	"time"

	avast "github.com/avast/retry-go/v5"
	"github.com/cenkalti/backoff/v7"
	eapache "github.com/eapache/go-resiliency/breaker"
	"github.com/eapache/go-resiliency/retrier"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	sethvargo "github.com/sethvargo/go-retry"
	"github.com/sony/gobreaker/v2"

	"github.com/retry/retry"
)

// A Resident is something of which a program may hold very many.
type Resident struct {
	Name string
	// Make returns one, or starts a goroutine that is one.
	Make func() any
}

// Residents returns sleeping retries, and breakers that are idle after some calls.
func Residents(cancellable context.Context) []Resident {
	return slices.Concat(listSleepingRetries(ctx, "Sleeping retry: "), listSleepingRetries(cancellable, "Sleeping retry, cancellable: "), listIdleBreakers())
}

const sleepDuration = time.Hour

func listSleepingRetries(ctx context.Context, label string) []Resident {
	sleeping := func(name string, run func()) Resident {
		return Resident{label + name, func() any { go run(); return nil }}
	}
	fail := func() error { return errFail }
	s, p := retry.Constant(sleepDuration), retry.Policy{Schedule: retry.Constant(sleepDuration), Budget: new(retry.Budget)}
	constant, marked := sethvargo.NewConstant(sleepDuration), sethvargo.RetryableError(errFail)
	cenkalti := []backoff.RetryOption{backoff.WithBackOff(backoff.NewConstantBackOff(sleepDuration)), backoff.WithMaxElapsedTime(0)}
	r, av := retrier.New(retrier.ConstantBackoff(1, sleepDuration), nil), avast.New(avast.Delay(sleepDuration), avast.Context(ctx))
	fs := failsafe.With(retrypolicy.NewBuilder[int]().WithDelay(sleepDuration).Build()).WithContext(ctx)
	failOp := func(context.Context) (int, error) { return 0, errFail }
	return []Resident{
		sleeping("retry, Schedule", func() { _, _ = retry.Do(ctx, s, failOp) }),
		sleeping("retry, Policy", func() { _, _ = retry.Do(ctx, p, failOp) }),
		sleeping("retry, Run", func() { _ = retry.Run(ctx, p, func(context.Context) error { return errFail }) }),
		sleeping("sethvargo", func() {
			_, _ = sethvargo.DoValue(ctx, constant, func(context.Context) (int, error) { return 0, marked })
		}),
		sleeping("cenkalti", func() { _, _ = backoff.Retry(ctx, func() (int, error) { return 0, errFail }, cenkalti...) }),
		sleeping("avast", func() { _ = av.Do(fail) }),
		sleeping("eapache", func() { _ = r.RunCtx(ctx, func(context.Context) error { return errFail }) }),
		sleeping("failsafe-go", func() { _ = fs.Run(fail) }),
	}
}

func listIdleBreakers() []Resident {
	return []Resident{
		newIdleResident("retry, consecutive", func() *retry.Breaker { return new(retry.Breaker) }, useOurs),
		newIdleResident("retry, rate", func() *retry.Breaker { return &retry.Breaker{Trip: rateTrip} }, useOurs),
		newIdleResident("eapache", func() *eapache.Breaker { return eapache.New(10, 1, sleepDuration) }, func(b *eapache.Breaker) { must(b.Run(succeedError)) }),
		newIdleResident("gobreaker, consecutive", func() *gobreaker.CircuitBreaker[int] { return gobreaker.NewCircuitBreaker[int](gobreaker.Settings{}) }, useGobreaker),
		newIdleResident("gobreaker, rate", func() *gobreaker.CircuitBreaker[int] { return gobreaker.NewCircuitBreaker[int](rateGobreaker) }, useGobreaker),
		newIdleResident("failsafe-go, consecutive", circuitbreaker.NewWithDefaults[int], circuitbreaker.CircuitBreaker[int].RecordSuccess),
		newIdleResident("failsafe-go, rate", func() circuitbreaker.CircuitBreaker[int] { return rateFailsafe().Build() }, circuitbreaker.CircuitBreaker[int].RecordSuccess),
	}
}

func useOurs(b *retry.Breaker)                      { mustSucceed(retry.Guard(b, succeed)(ctx)) }
func useGobreaker(b *gobreaker.CircuitBreaker[int]) { mustSucceed(b.Execute(succeedPlain)) }

func newIdleResident[B any](name string, build func() B, use func(B)) Resident {
	return Resident{"Idle breaker: " + name, func() any {
		b := build()
		for range 20 {
			use(b)
		}
		return b
	}}
}

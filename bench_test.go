package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry"
)

var (
	succeed = func(context.Context) (int, error) { return 1, nil }
	sink    time.Duration
)

type hotPath struct {
	name string
	work func()
}

// listHotPaths are the calls that must allocate nothing. The module benchmarks/
// times them, and more, beside the peers.
func listHotPaths() []hotPath {
	ctx := context.Background()
	s := retry.Exponential(2).Cap(5 * sec).Jitter(0.2).Limit(10)
	p := retry.Policy{Schedule: s, If: func(error) bool { return true }}
	full := retry.Policy{Name: "db", MaxElapsed: time.Minute, Budget: new(retry.Budget), OnEvent: func(context.Context, retry.Event) {}}
	noDelay, fibonacci, unlimited := retry.Constant(0).Limit(3), retry.Fibonacci().Limit(10), retry.Exponential(2).Cap(sec).Jitter(0.2)
	newOpFailingThreeTimes := func(err error) retry.Op[int] {
		calls := 0
		return func(context.Context) (int, error) {
			if calls++; calls%4 == 0 {
				return 1, nil
			}
			return 0, err
		}
	}
	plain, wrapped := newOpFailingThreeTimes(errBoom), newOpFailingThreeTimes(fmt.Errorf("a: %w", errors.Join(errBoom, retry.After(0, errBoom))))
	closed, open := new(retry.Breaker), &retry.Breaker{Trip: retry.Consecutive(1), Cooldown: retry.Constant(time.Hour)}
	rate, counter := &retry.Breaker{Trip: retry.Rate(0.5, 10, 15*sec)}, &retry.Breaker{Trip: retry.Consecutive(math.MaxInt)}
	shared := newInstance(new(memoryStore), countOnlyTrip)
	_, _ = callBreaker(open, errBoom), callBreaker(shared, nil)
	group, pacer := new(retry.Group), &retry.Pacer{Schedule: unlimited}
	return []hotPath{
		{"Do/Schedule", func() { _, _ = retry.Do(ctx, s, succeed) }},
		{"Do/Policy", func() { _, _ = retry.Do(ctx, p, succeed) }},
		{"Do/timed", func() { _, _ = retry.Do(ctx, full, succeed) }},
		{"Do/built", func() { _, _ = retry.Do(ctx, retry.Exponential(2).Cap(5*sec).Jitter(0.2).Limit(10), succeed) }},
		{"Do/failures", func() { _, _ = retry.Do(ctx, noDelay, plain) }},
		{"Do/wrapped", func() { _, _ = retry.Do(ctx, noDelay, wrapped) }},
		{"Do/Guard", func() { _, _ = retry.Do(ctx, s, retry.Guard(closed, succeed)) }},
		{"Run/Guard", func() { _ = retry.Run(ctx, s, closed.Guard(func(context.Context) error { return nil })) }},
		{"Do/Breaker", func() { _, _ = retry.Do(ctx, retry.Policy{If: p.If, Breaker: closed}, succeed) }},
		{"Breaker/Do", func() { _, _ = closed.Do(ctx, succeed) }},
		{"Breaker/Run", func() { _ = closed.Run(ctx, func(context.Context) error { return nil }) }},
		{"Do/nested", func() {
			_ = retry.Run(ctx, p, func(ctx context.Context) error {
				_, err := retry.Do(ctx, p, func(ctx context.Context) (int, error) { return retry.Do(ctx, s, succeed) })
				return err
			})
		}},
		{"Delays/jittered", func() { sink = sumDelays(&s) }},
		{"Delays/Fibonacci", func() { sink = sumDelays(&fibonacci) }},
		{"Delay/MaxInt", func() { sink, _ = unlimited.Delay(math.MaxInt) }},
		{"Pacer", func() { sink, _ = pacer.Next() }},
		{"Breaker/consecutive", func() { _, _ = retry.Guard(closed, succeed)(ctx) }},
		{"Breaker/rate", func() { _, _ = retry.Guard(rate, succeed)(ctx) }},
		{"Breaker/shared", func() { _, _ = retry.Guard(shared, succeed)(ctx) }},
		{"Breaker/rejected", func() { _, _ = retry.Guard(open, succeed)(ctx) }},
		{"Breaker/failure", func() { permit, _ := counter.Allow(ctx); permit.Done(errBoom) }},
		{"Group", func() { group.Get("https://service.example.com") }},
	}
}

func sumDelays(s *retry.Schedule) (sum time.Duration) {
	for _, d := range s.Delays() {
		sum += d
	}
	return sum
}

func Benchmark(b *testing.B) {
	for _, path := range listHotPaths() {
		b.Run(path.name, func(b *testing.B) {
			b.ReportAllocs()
			for range b.N {
				path.work()
			}
		})
	}
}

func TestHotPaths_AllocateNothing(t *testing.T) {
	for _, path := range listHotPaths() {
		assert.Zero(t, testing.AllocsPerRun(200, path.work), path.name)
	}
}

var storedOp func(context.Context) error

func TestGuard_StoredOpIsOneAllocation(t *testing.T) {
	b, op := new(retry.Breaker), func(context.Context) error { return nil }
	assert.InDelta(t, 1, testing.AllocsPerRun(20, func() { storedOp = b.Guard(op) }), 0)
	assert.NoError(t, storedOp(t.Context()))
}

func TestRun_AllocatesOneTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		countAllocations := func(waits int) float64 {
			return testing.AllocsPerRun(20, func() {
				_ = retry.Run(t.Context(), retry.Constant(sec).Limit(waits), func(context.Context) error { return errBoom })
			})
		}
		assert.InDelta(t, countAllocations(1), countAllocations(100), 0)
	})
}

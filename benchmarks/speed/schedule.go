package speed

import (
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v7"
	sethvargo "github.com/sethvargo/go-retry"

	"github.com/retry/retry"
)

// Sink takes results, so that the compiler can't drop the work.
var Sink time.Duration

//go:noinline
func newRangeContender(s retry.Schedule) Contender {
	return newOurContender(newPlainJob(func() {
		var sum time.Duration
		for _, d := range s.Delays() {
			sum += d
		}
		Sink = sum
	}))
}

//go:noinline
func newStepContender(b sethvargo.Backoff, n uint64) Contender {
	return newContender("sethvargo", newPlainJob(func() {
		var sum time.Duration
		for i := range n {
			d, _ := b(i)
			sum += d
		}
		Sink = sum
	}))
}

// newSumContender is the caller's own loop, over ten delays that are ready.
//
//go:noinline
func newSumContender() Contender {
	delays := make([]time.Duration, 10)
	return newContender(Floor, newPlainJob(func() {
		var sum time.Duration
		for _, d := range delays {
			sum += d
		}
		Sink = sum
	}))
}

func newCenkalti() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: initialDelay, RandomizationFactor: 0.2, Multiplier: 2, MaxInterval: maxDelay}
}

func newJitterRow(name string, n int) Row {
	b := newCenkalti()
	return row(name,
		newRangeContender(retry.Exponential(2).Cap(maxDelay).Jitter(0.2).Limit(n)),
		newContender("cenkalti", newPlainJob(func() {
			var sum time.Duration
			b.Reset()
			for range n {
				sum += b.NextBackOff()
			}
			Sink = sum
		})),
		newStepContender(newSethvargo(uint64(n)), uint64(n)),
	)
}

func scheduleRows() []Row {
	s, huge := newDefaultSchedule(), retry.Exponential(2).Cap(maxDelay).Jitter(0.2)
	hugeSethvargo := newSethvargo(math.MaxUint64)
	const ms = time.Millisecond
	return append([]Row{
		newJitterRow("Ten jittered delays", 10),
		newJitterRow("A hundred jittered delays", 100),
		row("Ten delays, Fibonacci", newRangeContender(retry.Fibonacci().Limit(10)), newSumContender(), newStepContender(sethvargo.WithMaxRetries(10, sethvargo.NewFibonacci(initialDelay)), 10)),
		row("Ten delays, Constant", newRangeContender(retry.Constant(initialDelay).Limit(10)), newSumContender(), newStepContender(sethvargo.WithMaxRetries(10, sethvargo.NewConstant(initialDelay)), 10)),
		row("Ten delays, Random", newRangeContender(retry.Random(0, initialDelay).Limit(10)),
			newStepContender(sethvargo.WithMaxRetries(10, sethvargo.WithFullJitter(sethvargo.NewConstant(initialDelay))), 10)),
		row("Ten delays, Linear", newRangeContender(retry.Linear(initialDelay).Limit(10))),
		row("Ten delays, DoubleExponential", newRangeContender(retry.DoubleExponential(2).Cap(time.Hour).Limit(10))),
		row("Ten delays, Steps", newRangeContender(retry.Steps(ms, ms, ms, ms, ms, ms, ms, ms, ms, ms))),
		row("Ten delays, Func", newRangeContender(retry.Func(func(int) time.Duration { return initialDelay }).Limit(10))),
		row("Ten delays, Then, Max and Min", newRangeContender(retry.Steps(0, ms).Then(retry.Max(s, retry.Min(retry.Linear(initialDelay), s))).Limit(10))),
		row("The delay of retry MaxInt",
			newOurContender(newPlainJob(func() { Sink, _ = huge.Delay(math.MaxInt) })),
			newContender(Floor, newPlainJob(func() { Sink = maxDelay - rand.N(maxDelay/5) })),
			newContender("sethvargo", newPlainJob(func() { Sink, _ = hugeSethvargo(math.MaxInt) }))),
	}, withParallel(row("Pacer, one turn",
		newOurContender(func(*testing.B) func() {
			p := &retry.Pacer{Schedule: huge}
			return func() { p.Next() }
		}),
		newContender(Floor, func(*testing.B) func() {
			var mu sync.Mutex
			return func() {
				mu.Lock()
				defer mu.Unlock()
				Sink = time.Since(epoch)
			}
		}),
	))...)
}

package speed

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	eapache "github.com/eapache/go-resiliency/breaker"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	sethvargo "github.com/sethvargo/go-retry"
	"github.com/sony/gobreaker/v2"

	"github.com/retry/retry"
)

//go:noinline
func newGuardContender(trip retry.Trip, open bool) Contender {
	return newOurContender(func(*testing.B) func() {
		b := &retry.Breaker{Trip: trip, Cooldown: retry.Constant(time.Hour)}
		for open && b.State() == retry.Closed {
			_ = b.Guard(func(context.Context) error { return errFail })(ctx)
		}
		op := retry.Guard(b, succeed)
		return func() { _, _ = op(ctx) }
	})
}

//go:noinline
func newGuardMethodContender() Contender {
	op := new(retry.Breaker).Guard(succeedRun)
	return newOurContender(newPlainJob(func() { _ = op(ctx) }))
}

//go:noinline
func newAllowContender() Contender {
	b := new(retry.Breaker)
	return newOurContender(newPlainJob(func() {
		if permit, err := b.Allow(ctx); err == nil {
			permit.Done(succeedError())
		}
	}))
}

// newPermitContender is failsafe-go's fastest way: its breaker on its own, with no executor.
//
//go:noinline
func newPermitContender(builder circuitbreaker.Builder[int], open bool) Contender {
	return newContender("failsafe-go", func(*testing.B) func() {
		b := builder.WithDelay(time.Hour).Build()
		if open {
			b.Open()
		}
		return func() {
			if b.TryAcquirePermit() {
				mustSucceed(succeedPlain())
				b.RecordSuccess()
			}
		}
	})
}

//go:noinline
func newExecuteContender(settings gobreaker.Settings, open bool) Contender {
	return newContender("gobreaker", func(*testing.B) func() {
		settings.Timeout = time.Hour
		b := gobreaker.NewCircuitBreaker[int](settings)
		for open && b.State() == gobreaker.StateClosed {
			_, _ = b.Execute(func() (int, error) { return 0, errFail })
		}
		return func() { _, _ = b.Execute(succeedPlain) }
	})
}

//go:noinline
func newRunContender(open bool) Contender {
	return newContender("eapache", func(*testing.B) func() {
		b := eapache.New(1, 1, time.Hour)
		if open {
			_ = b.Run(func() error { return errFail })
		}
		return func() { _ = b.Run(succeedError) }
	})
}

// newContextRunContender is eapache with what Guard does besides: it rejects a finished
// context, and passes a live one on.
//
//go:noinline
func newContextRunContender() Contender {
	b := eapache.New(1, 1, time.Hour)
	return newContender("eapache with a context", newPlainJob(func() {
		if ctx.Err() == nil {
			_ = b.Run(func() error { return succeedRun(ctx) })
		}
	}))
}

func rateFailsafe() circuitbreaker.Builder[int] {
	return circuitbreaker.NewBuilder[int]().WithFailureRateThreshold(0.5, 10, 15*time.Second)
}

// countFailsafe opens when half of the last calls have failed.
func countFailsafe(calls uint) circuitbreaker.Builder[int] {
	return circuitbreaker.NewBuilder[int]().WithFailureThresholdRatio(calls/2, calls)
}

var (
	rateTrip      = retry.Rate(0.5, 10, 15*time.Second)
	rateGobreaker = gobreaker.Settings{Interval: 15 * time.Second, BucketPeriod: 1500 * time.Millisecond}
)

func breakerRows() []Row {
	var state, count atomic.Int64
	plain := newContender(Floor, newPlainJob(func() { must(ctx.Err()); state.Load(); mustSucceed(succeed(ctx)) }))
	rows := withParallel(
		row("Breaker closed, consecutive", newGuardContender(retry.Trip{}, false), plain,
			newRunContender(false), newContextRunContender(), newPermitContender(circuitbreaker.NewBuilder[int](), false), newExecuteContender(gobreaker.Settings{}, false)),
		row("Breaker closed, the method Guard", newGuardMethodContender(), plain, newRunContender(false), newContextRunContender()),
		row("Breaker closed, Allow", newAllowContender(), plain, newPermitContender(circuitbreaker.NewBuilder[int](), false)),
		row("Breaker closed, rate", newGuardContender(rateTrip, false),
			newContender(Floor, newPlainJob(func() { mustSucceed(succeed(ctx)); count.Add(int64(time.Since(epoch))) })),
			newPermitContender(rateFailsafe(), false), newExecuteContender(rateGobreaker, false)),
		row("Breaker closed, RateOfLast(0.5, 100)", newGuardContender(retry.RateOfLast(0.5, 100), false), plain, newPermitContender(countFailsafe(100), false)),
		row("Breaker closed, RateOfLast(0.5, 1000)", newGuardContender(retry.RateOfLast(0.5, 1000), false), plain, newPermitContender(countFailsafe(1000), false)),
		row("Breaker closed, Consecutive or RateOfLast", newGuardContender(retry.Consecutive(5).Or(retry.RateOfLast(0.5, 100)), false), plain,
			newPermitContender(countFailsafe(100), false)),
		row("Breaker rejects", newGuardContender(retry.Trip{}, true),
			newContender(Floor, newPlainJob(func() { must(ctx.Err()); time.Since(epoch) })),
			newPermitContender(circuitbreaker.NewBuilder[int](), true), newExecuteContender(gobreaker.Settings{}, true), newRunContender(true)),
		doWithGuard(plain), runWithGuard(plain),
		newFlakyRow("consecutive", retry.Trip{}, circuitbreaker.NewBuilder[int]().WithFailureThreshold(10), gobreaker.Settings{}),
		newFlakyRow("rate", retry.Rate(0.9, 10, 15*time.Second), circuitbreaker.NewBuilder[int]().WithFailureRateThreshold(0.9, 10, 15*time.Second), rateGobreaker),
		newFlakyRow("RateOfLast", retry.RateOfLast(0.9, 100), circuitbreaker.NewBuilder[int]().WithFailureThresholdRatio(90, 100), gobreaker.Settings{}),
		newFailingCallsRow(),
	)
	for _, keys := range []int{10, 100_000} {
		rows = append(rows, withParallel(newKnownKeysRow(keys, 10))...)
	}
	return append(rows, newKnownKeysRow(100_000, 100_000), newUnknownKeysRow(10_000), newUnknownKeysRow(100_000))
}

func doWithGuard(floor Contender) Row {
	s, b := newDefaultSchedule(), new(retry.Breaker)
	r, eb := newEapache(), eapache.New(10, 1, time.Minute)
	backoffs, gb := newSethvargo(10), gobreaker.NewCircuitBreaker[int](gobreaker.Settings{})
	fs := failsafe.With[int](newFailsafe().Build(), circuitbreaker.NewWithDefaults[int]())
	return row("Do with Guard",
		newOurContender(newPlainJob(func() { mustSucceed(retry.Do(ctx, s, retry.Guard(b, succeed))) })), floor,
		newContender("eapache", newPlainJob(func() { must(r.Run(func() error { return eb.Run(succeedError) })) })),
		newContender("sethvargo with gobreaker", newPlainJob(func() {
			mustSucceed(sethvargo.DoValue(ctx, backoffs, func(context.Context) (int, error) { return gb.Execute(succeedPlain) }))
		})),
		newContender("failsafe-go", newPlainJob(func() { mustSucceed(fs.Get(succeedPlain)) })),
	)
}

func runWithGuard(floor Contender) Row {
	s, b := newDefaultSchedule(), new(retry.Breaker)
	r, eb := newEapache(), eapache.New(10, 1, time.Minute)
	return row("Run with the method Guard",
		newOurContender(newPlainJob(func() { must(retry.Run(ctx, s, b.Guard(succeedRun))) })), floor,
		newContender("eapache", newPlainJob(func() { must(r.Run(func() error { return eb.Run(succeedError) })) })),
	)
}

// newFlakyRow times a failure and then a success.
func newFlakyRow(kind string, trip retry.Trip, builder circuitbreaker.Builder[int], settings gobreaker.Settings) Row {
	b, fs, gb := &retry.Breaker{Trip: trip}, builder.Build(), gobreaker.NewCircuitBreaker[int](settings)
	var mu sync.Mutex
	fail := func() error { return errFail }
	return row("Breaker, a failure and a success, "+kind,
		newOurContender(newPlainJob(func() {
			mustFail(retry.Guard(b, func(context.Context) (int, error) { return 0, errFail })(ctx))
			mustSucceed(retry.Guard(b, succeed)(ctx))
		})),
		newContender(Floor, newPlainJob(func() {
			for _, op := range [...]func() error{fail, succeedError} {
				must(ctx.Err())
				failed := op() != nil
				mu.Lock()
				if kind == "rate" {
					Sink = time.Since(epoch)
				}
				if failed {
					Sink++
				}
				mu.Unlock()
			}
		})),
		newContender("gobreaker", newPlainJob(func() {
			mustFail(gb.Execute(func() (int, error) { return 0, errFail }))
			mustSucceed(gb.Execute(succeedPlain))
		})),
		newContender("failsafe-go", newPlainJob(func() {
			if fs.TryAcquirePermit() {
				fs.RecordError(errFail)
			}
			if fs.TryAcquirePermit() {
				mustSucceed(succeedPlain())
				fs.RecordSuccess()
			}
		})),
	)
}

func newFailingCallsRow() Row {
	const never = 1 << 30
	b, eb := &retry.Breaker{Trip: retry.Consecutive(never)}, eapache.New(never, 1, time.Hour)
	gb := gobreaker.NewCircuitBreaker[int](gobreaker.Settings{ReadyToTrip: func(gobreaker.Counts) bool { return false }})
	fs := circuitbreaker.NewBuilder[int]().WithFailureThresholdPeriod(never, time.Hour).Build()
	return row("Breaker counts a failure",
		newOurContender(newPlainJob(func() { _ = b.Guard(func(context.Context) error { return errFail })(ctx) })),
		newContender("eapache", newPlainJob(func() { _ = eb.Run(func() error { return errFail }) })),
		newContender("gobreaker", newPlainJob(func() { _, _ = gb.Execute(func() (int, error) { return 0, errFail }) })),
		newContender("failsafe-go", newPlainJob(func() {
			if fs.TryAcquirePermit() {
				fs.RecordError(errFail)
			}
		})),
	)
}

func generateHosts(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = "https://host" + strconv.Itoa(i) + ".example.com"
	}
	return keys
}

// newKnownKeysRow looks up ten keys for each unit of work, out of those in use.
func newKnownKeysRow(size, inUse int) Row {
	lookups := func(get func(string)) func() {
		for _, key := range generateHosts(size) {
			get(key)
		}
		keys := generateHosts(size) // a caller's key is seldom the very string that was stored
		var next atomic.Int64
		return func() {
			from := 0
			if inUse > 10 {
				from = int(next.Add(10)) % inUse
			}
			for i := range 10 {
				get(keys[(from+i)*(size/inUse)])
			}
		}
	}
	return row(fmt.Sprintf("Group, ten look-ups in %d keys, %d in use", size, inUse),
		newOurContender(func(*testing.B) func() {
			g := &retry.Group{MaxKeys: size}
			return lookups(func(key string) { g.Get(key) })
		}),
		newContender(Floor, func(*testing.B) func() {
			m := map[string]*retry.Breaker{} // written only while it is set up
			return lookups(func(key string) {
				if m[key] == nil {
					m[key] = new(retry.Breaker)
				}
			})
		}),
		newContender("sync.Map", func(*testing.B) func() {
			var m sync.Map
			return lookups(func(key string) {
				if _, ok := m.Load(key); !ok {
					m.Store(key, new(retry.Breaker))
				}
			})
		}),
	)
}

func newUnknownKeysRow(limit int) Row {
	return row(fmt.Sprintf("Group, a new key at its limit of %d", limit), newOurContender(func(*testing.B) func() {
		g, n := &retry.Group{MaxKeys: limit}, 0
		add := func() { n++; g.Get(strconv.Itoa(n)) }
		for range limit {
			add()
		}
		return add
	}))
}

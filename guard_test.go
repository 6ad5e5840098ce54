package retry_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/retryclient"
)

// expiredContext is a context that has timed out once its op has begun, and never had
// a deadline.
type expiredContext struct {
	context.Context
	err error
}

func (c *expiredContext) Err() error { return c.err }

func TestGuard_ExpiredContextWithoutDeadlineIsTimeout(t *testing.T) {
	var b retry.Breaker
	ctx := &expiredContext{Context: t.Context()}
	_ = b.Guard(func(context.Context) error { ctx.err = context.DeadlineExceeded; return retry.Permanent(errBoom) })(ctx)
	assert.Equal(t, 1, b.Stats().Failures)
}

func TestGuard_DeclinedPermanentErrorKeepsConsecutiveFailures(t *testing.T) {
	b := &retry.Breaker{Trip: retry.Consecutive(3), IsFailure: func(err error) bool { return !retry.IsPermanent(err) }}
	for range 3 {
		_ = callBreaker(b, retry.Permanent(errBoom))
		_ = callBreaker(b, errBoom)
	}
	assert.Equal(t, retry.Open, b.State())
}

func TestGuard_ProbeOutcomeUnderDefaultTrip(t *testing.T) {
	for name, c := range map[string]struct {
		outcome  outcome.Outcome
		expected retry.State
	}{
		"a repeated failure reopens it":        {repeatedFailure, retry.Open},
		"an excluded outcome doesn't close it": {outcome.Outcome{}, retry.HalfOpen},
	} {
		runInBubble(t, name, func(t *testing.T) {
			b := new(retry.Breaker)
			callBreakerTimes(b, 10, errBoom)
			time.Sleep(time.Minute)
			reportOutcome(b, 0, c.outcome)
			assert.Equal(t, c.expected, b.State())
		})
	}
}

type secretError struct{ Token string }

func (e secretError) Error() string { return e.Token }

func TestOpenError_DoesNotPrintCause(t *testing.T) {
	runInBubble(t, "in messages, events and logs", func(t *testing.T) {
		var logged bytes.Buffer
		b := newSensitiveBreaker("db")
		b.OnEvent = retry.Log(slog.New(slog.NewJSONHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})))
		_ = callBreaker(b, secretError{"hunter2"})
		require.Contains(t, logged.String(), "hunter2")
		logged.Reset()

		rejection := retry.Run(t.Context(), retry.Policy{OnEvent: b.OnEvent}, b.Guard(func(context.Context) error { return nil }))
		b.SetMode(retry.Disabled)
		b.SetMode(retry.Enforce)
		time.Sleep(time.Minute)
		b.OpenFor(sec)
		asJSON, err := json.Marshal(rejection)
		require.NoError(t, err)
		assert.NotContains(t, fmt.Sprintf("%+v %s %s", rejection, asJSON, &logged), "hunter2")

		open, ok := errors.AsType[*retry.OpenError](rejection)
		require.True(t, ok)
		assert.Equal(t, secretError{"hunter2"}, open.Cause)
	})
}

func TestPermit_VetReportsOnlyCopy(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), "go", "vet", "./testdata/permit").CombinedOutput()
	require.Error(t, err)
	assert.Equal(t, 1, strings.Count(string(output), "permit.go:"), string(output))
	assert.Contains(t, string(output), "assignment copies lock value to copied")
}

type errorOp = func(context.Context) error

func TestGuard_ClassifiesOutcomes(t *testing.T) {
	for _, name := range []string{"Breaker.Guard", "Guard"} {
		t.Run(name, func(t *testing.T) { testOutcomes(t, entryPoints[name]) })
	}
}

func testOutcomes(t *testing.T, guard entryPoint) {
	t.Helper()
	isNeverFailure, isAlwaysFailure := func(error) bool { return false }, func(error) bool { return true }
	returnAtOnce := func(err error) func(context.CancelCauseFunc) error {
		return func(context.CancelCauseFunc) error { return err }
	}
	returnLate := func(err error) func(context.CancelCauseFunc) error {
		return func(context.CancelCauseFunc) error { time.Sleep(time.Minute); return err }
	}
	const success, excluded, failure = 0, 1, 2 // the consecutive failures that each leaves, after one failure
	for name, c := range map[string]struct {
		b        *retry.Breaker
		op       func(cancel context.CancelCauseFunc) error
		expected int
	}{
		"an error":                        {&retry.Breaker{}, func(context.CancelCauseFunc) error { return context.Canceled }, failure},
		"a declined error":                {&retry.Breaker{IsFailure: isNeverFailure}, func(context.CancelCauseFunc) error { return errBoom }, success},
		"a Permanent error":               {&retry.Breaker{}, func(context.CancelCauseFunc) error { return retry.Permanent(errBoom) }, excluded},
		"a Permanent failure":             {&retry.Breaker{IsFailure: func(error) bool { return true }}, func(context.CancelCauseFunc) error { return retry.Permanent(errBoom) }, failure},
		"another's rejection":             {&retry.Breaker{}, func(context.CancelCauseFunc) error { return new(retry.OpenError) }, excluded},
		"cancelled with a cause":          {&retry.Breaker{}, func(cancel context.CancelCauseFunc) error { cancel(errBoom); return errBoom }, excluded},
		"past the deadline":               {&retry.Breaker{}, returnLate(retry.Permanent(errBoom)), failure},
		"a declined timeout":              {&retry.Breaker{IsFailure: isNeverFailure}, returnLate(errBoom), excluded},
		"a declined timeout of its own":   {&retry.Breaker{IsFailure: isNeverFailure}, returnAtOnce(context.DeadlineExceeded), excluded},
		"an accepted timeout":             {&retry.Breaker{IsFailure: isAlwaysFailure}, returnLate(errBoom), failure},
		"a declined Permanent error":      {&retry.Breaker{IsFailure: isNeverFailure}, returnAtOnce(retry.Permanent(errBoom)), excluded},
		"a failure joined to a rejection": {&retry.Breaker{}, returnAtOnce(errors.Join(errBoom, new(retry.OpenError))), failure},
		"a late success":                  {&retry.Breaker{}, func(context.CancelCauseFunc) error { time.Sleep(time.Hour); return nil }, success},
		"a slow success":                  {&retry.Breaker{SlowCall: sec}, func(context.CancelCauseFunc) error { time.Sleep(2 * sec); return nil }, failure},
		"a quick success":                 {&retry.Breaker{SlowCall: sec}, func(context.CancelCauseFunc) error { time.Sleep(sec); return nil }, success},
		"slow and cancelled":              {&retry.Breaker{SlowCall: sec}, func(cancel context.CancelCauseFunc) error { time.Sleep(2 * sec); cancel(nil); return errBoom }, failure},
	} {
		runInBubble(t, name, func(t *testing.T) {
			assert.PanicsWithValue(t, "oops", func() { _ = guard(c.b, func(context.Context) error { panic("oops") })(t.Context()) })
			ctx, cancel := context.WithCancelCause(newTimeoutContext(t, time.Minute))
			defer cancel(nil)
			_ = guard(c.b, func(context.Context) error { return c.op(cancel) })(ctx)
			assert.Equal(t, c.expected, c.b.Stats().Failures)
		})
	}
	runInBubble(t, "a finished context is rejected and not counted", func(t *testing.T) {
		b, calls := newSensitiveBreaker(""), 0
		for range 2 { // before its first call, and after
			require.ErrorIs(t, guard(b, func(context.Context) error { calls++; return errBoom })(newTimeoutContext(t, 0)), context.DeadlineExceeded)
			assert.Zero(t, calls)
			assert.Equal(t, retry.Closed, b.State())
			require.NoError(t, callBreaker(b, nil))
		}
	})
	runInBubble(t, "a call inside a probe is part of it", func(t *testing.T) {
		b := newSensitiveBreaker("")
		_ = callBreaker(b, errBoom)
		inner := guard(b, func(context.Context) error { return nil })
		require.ErrorIs(t, inner(t.Context()), retry.ErrOpen)
		time.Sleep(time.Hour)
		require.NoError(t, guard(b, inner)(t.Context()))
		assert.Equal(t, retry.Closed, b.State())
	})
}

func TestPermit_CountsEachCallOnce(t *testing.T) {
	runInBubble(t, "Allow times a call from its own start", func(t *testing.T) {
		b := retry.Breaker{SlowCall: sec}
		for failures, latency := range []time.Duration{sec, 2 * sec} {
			time.Sleep(time.Minute)
			p := requirePermit(t, &b)
			time.Sleep(latency)
			p.Done(nil)
			assert.Equal(t, failures, b.Stats().Failures)
		}
	})
	runInBubble(t, "no failure is lost among goroutines", func(t *testing.T) {
		b := retry.Breaker{Trip: retry.Consecutive(801)}
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				for range 100 {
					assert.Equal(t, errBoom, callBreaker(&b, errBoom))
				}
			})
		}
		wg.Wait()
		assert.Equal(t, retry.Closed, b.State())
		_ = callBreaker(&b, errBoom)
		assert.Equal(t, retry.Open, b.State())
	})
	runInBubble(t, "a second Done does nothing", func(t *testing.T) {
		var b retry.Breaker
		p := requirePermit(t, &b)
		p.Done(errBoom)
		p.Done(errBoom)
		p.Done(nil)
		new(retry.Permit).Done(errBoom)
		assert.Equal(t, 1, b.Stats().Failures)
	})
}

func TestGuard_RejectionInsideDo(t *testing.T) {
	runInBubble(t, "stops at once and keeps the last real error", func(t *testing.T) {
		fake := newFakeOp(errBoom)
		n, err := retry.Do(t.Context(), retry.Constant(sec).Limit(9), retry.Guard(newSensitiveBreaker("db"), fake.op))
		assert.Same(t, errBoom, requireGaveUp(t, err, retry.ErrOpen, 1).Last)
		assert.Equal(t, 1, n)
		assert.Equal(t, sec, fake.elapsed())
	})
	runInBubble(t, "an inner loop's real calls count", func(t *testing.T) {
		inner := retry.With(retry.Schedule{}, retry.Guard(newSensitiveBreaker("db"), newFakeOp(errBoom).op))
		n, err := retry.Do(t.Context(), retry.Policy{MaxElapsed: time.Hour}, inner)
		assert.Same(t, errBoom, requireGaveUp(t, err, retry.ErrOpen, 1).Last)
		assert.Equal(t, 1, n)
	})
	runInBubble(t, "WaitWhenOpen waits, unseen by If and Budget", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		_ = callBreaker(b, errBoom)
		fake := newFakeOp(nil)
		p := retry.Policy{Schedule: retry.Steps(ms), WaitWhenOpen: true, If: func(error) bool { return false }, Budget: newEmptyBudget()}
		_, err := retry.Do(t.Context(), p, retry.Guard(b, fake.op))
		require.NoError(t, err)
		assert.InDelta(t, 10.5, fake.elapsed().Seconds(), 0.5)
	})
	runInBubble(t, "WaitWhenOpen uses up the schedule", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		b.SetMode(retry.ForceOpen)
		_, err := retry.Do(t.Context(), retry.Policy{WaitWhenOpen: true}, retry.Guard(b, newFakeOp(nil).op))
		requireGaveUp(t, err, retry.ErrExhausted, 0)
		require.ErrorIs(t, err, retry.ErrOpen)
	})
	runInBubble(t, "a breaker around a run counts it once", func(t *testing.T) {
		var b retry.Breaker
		_, _ = retry.Guard(&b, retry.With(retry.Schedule{}, newFakeOp(errBoom).op))(t.Context())
		assert.Equal(t, 1, b.Stats().Failures)
	})
}

func TestDependsOn_RejectsWhileDependencyIsOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, orders, web := newSensitiveBreaker("db"), newSensitiveBreaker("orders"), newSensitiveBreaker("web")
		web.DependsOn, orders.DependsOn, db.DependsOn = []*retry.Breaker{orders}, []*retry.Breaker{db}, []*retry.Breaker{web, db}
		require.NoError(t, callBreaker(web, nil))
		_ = callBreaker(db, errBoom)
		open, ok := errors.AsType[*retry.OpenError](callBreaker(web, errBoom))
		require.True(t, ok)
		assert.Equal(t, "db", open.Name)
		assert.Equal(t, retry.Closed, web.State())

		for mode, rejects := range map[retry.Mode]bool{retry.ObserveOnly: false, retry.Disabled: false, retry.ForceOpen: true} {
			db.SetMode(mode)
			assert.Equal(t, rejects, callBreaker(web, nil) != nil, mode)
		}
		db.SetMode(retry.Enforce)
		time.Sleep(10 * sec)
		require.NoError(t, callBreaker(web, nil), "a half-open dependency needs calls to reach it")
	})
}

func TestDependsOn_LongChainUsesLinearMemory(t *testing.T) {
	measureHeap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := measureHeap()
	chain := make([]retry.Breaker, 5000)
	for i := range chain {
		chain[i].DependsOn = []*retry.Breaker{&chain[(i+1)%len(chain)], &chain[i/2]}
	}
	require.NoError(t, callBreaker(&chain[0], nil))
	chain[len(chain)-1].SetMode(retry.ForceOpen)
	require.ErrorIs(t, callBreaker(&chain[0], nil), retry.ErrOpen)
	assert.Less(t, measureHeap()-before, int64(len(chain))*4096)
	runtime.KeepAlive(chain)
}

func TestDependsOn_ShortChainAllocatesNothing(t *testing.T) {
	b := new(retry.Breaker)
	for range 20 {
		b = &retry.Breaker{DependsOn: []*retry.Breaker{b}}
	}
	guarded := b.Guard(func(context.Context) error { return nil })
	assert.Zero(t, testing.AllocsPerRun(10, func() { _ = guarded(t.Context()) }))
}

// A policy's breaker stops the retries once it opens. If declines "not found", so that
// error is neither retried nor counted as a failure.
func ExampleBreaker() {
	errNotFound := errors.New("not found")
	db := retry.Breaker{Name: "db", Trip: retry.Consecutive(3)}
	policy := retry.Policy{
		Schedule: retry.Constant(time.Millisecond).Limit(10),
		If:       func(err error) bool { return !errors.Is(err, errNotFound) },
		Breaker:  &db,
	}
	fetchName := func(context.Context) (string, error) {
		fmt.Println("querying")
		return "", errors.New("connection refused")
	}

	_, err := retry.Do(context.Background(), policy, fetchName)
	fmt.Println(errors.Is(err, retry.ErrOpen), db.State())
	// Output:
	// querying
	// querying
	// querying
	// true open
}

// An entryPoint wraps an op in a breaker.
type entryPoint = func(*retry.Breaker, errorOp) errorOp

var entryPoints = map[string]entryPoint{
	"Breaker.Guard": (*retry.Breaker).Guard,
	"Guard": func(b *retry.Breaker, op errorOp) errorOp {
		return func(ctx context.Context) error {
			_, err := retry.Guard(b, func(ctx context.Context) (int, error) { return 1, op(ctx) })(ctx)
			return err
		}
	},
	"Allow": func(b *retry.Breaker, op errorOp) errorOp {
		return func(ctx context.Context) error {
			permit, err := b.Allow(ctx)
			if err == nil {
				err = op(ctx)
				permit.Done(err)
			}
			return err
		}
	},
	"retryclient": func(b *retry.Breaker, op errorOp) errorOp {
		return func(ctx context.Context) error {
			config := retryclient.Config{Policy: retry.Policy{Breaker: b}, DisableBudget: true}
			call, err := new(retryclient.Services).NewCall(&config, "db", nil)
			if err != nil {
				return err
			}
			return call.Run(ctx, func(ctx context.Context) retryclient.Outcome {
				err := op(ctx)
				return retryclient.Outcome{Err: err, Failure: err != nil}
			})
		}
	},
	"Policy.Breaker": func(b *retry.Breaker, op errorOp) errorOp {
		return func(ctx context.Context) error { return retry.Run(ctx, retry.Policy{Breaker: b}, op) }
	},
}

func TestBreaker_ExcludesDeadlineBelowBaseline(t *testing.T) {
	const hang, none = time.Hour, time.Duration(0)
	// A burst is count concurrent calls that take latency, each with this timeout.
	type burst struct {
		count            int
		latency, timeout time.Duration
	}
	for name, c := range map[string]struct {
		bursts   []burst
		expected retry.State
	}{
		"a short deadline":               {[]burst{{1, 50 * ms, sec}, {30, 50 * ms, 5 * ms}}, retry.Closed},
		"successes with no deadline":     {[]burst{{500, 50 * ms, none}, {30, 50 * ms, 49 * ms}}, retry.Closed},
		"no baseline":                    {[]burst{{10, 50 * ms, 5 * ms}}, retry.Open},
		"a hang":                         {[]burst{{20, 50 * ms, sec}, {10, hang, 60 * ms}}, retry.Open},
		"a hang after a slow first call": {[]burst{{1, 5 * sec, none}, {1, 50 * ms, none}, {10, hang, sec}}, retry.Open},
		"a hang of a rare fast route":    {[]burst{{1, 10 * ms, none}, {500, 5 * sec, none}, {10, hang, 200 * ms}}, retry.Open},
		"a hang among short deadlines":   {[]burst{{1, 50 * ms, sec}, {5, hang, sec}, {30, hang, 5 * ms}, {5, hang, sec}}, retry.Open},
	} {
		for entryName, guard := range entryPoints {
			runInBubble(t, name+"/"+entryName, func(t *testing.T) {
				var b retry.Breaker
				for _, burst := range c.bursts {
					var wg sync.WaitGroup
					for range burst.count {
						ctx := t.Context()
						if burst.timeout != none {
							ctx = newTimeoutContext(t, burst.timeout)
						}
						wg.Go(func() { _ = guard(&b, newDelayedOp(burst.latency))(ctx) })
					}
					wg.Wait()
				}
				assert.Equal(t, c.expected, b.State())
			})
		}
	}
	for entryName, guard := range entryPoints {
		runInBubble(t, "a probe/"+entryName, func(t *testing.T) {
			b := newSensitiveBreaker("db")
			call := guard(b, newDelayedOp(50*ms))
			require.NoError(t, call(t.Context()))
			makeHalfOpen(b)
			require.ErrorIs(t, call(newTimeoutContext(t, 5*ms)), context.DeadlineExceeded)
			require.Equal(t, retry.HalfOpen, b.State())
			require.NoError(t, call(t.Context()))
			assert.Equal(t, retry.Closed, b.State())
		})
	}
	runInBubble(t, "the op's own timeout counts, however short", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		require.NoError(t, b.Run(t.Context(), newDelayedOp(5*sec)))
		_ = b.Run(newTimeoutContext(t, time.Minute), func(context.Context) error { return context.DeadlineExceeded })
		assert.Equal(t, retry.Open, b.State())
	})
}

// newDelayedOp returns an op that succeeds after latency, unless its context ends first.
func newDelayedOp(latency time.Duration) errorOp {
	return func(ctx context.Context) error {
		select {
		case <-time.After(latency):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// reportOutcome counts one call that a protocol client has classified as o.
func reportOutcome(b *retry.Breaker, latency time.Duration, o outcome.Outcome) {
	_, _ = retry.Do(context.Background(), retry.Policy{Breaker: b}, func(context.Context) (*outcome.Report, error) {
		time.Sleep(latency)
		return &outcome.Report{Outcome: o, IsFinal: true}, errBoom
	})
}

var repeatedFailure = outcome.Outcome{Class: outcome.Failure, Health: outcome.Unhealthy, IsRepeatedFailure: true}

func TestBreaker_CountsClientOutcomes(t *testing.T) {
	for name, c := range map[string]struct {
		breaker          *retry.Breaker
		outcome          outcome.Outcome
		expectedFailures int
	}{
		"a final failure":                     {&retry.Breaker{}, outcome.Outcome{Class: outcome.Failure, Health: outcome.Unhealthy}, 1},
		"excluded, even if slow":              {&retry.Breaker{IsFailure: func(error) bool { return true }, SlowCall: sec}, outcome.Outcome{}, 0},
		"repeated, under the default trip":    {&retry.Breaker{}, repeatedFailure, 0},
		"repeated and slow":                   {&retry.Breaker{SlowCall: sec}, repeatedFailure, 0},
		"repeated, under a user-defined trip": {&retry.Breaker{Trip: retry.Consecutive(10)}, repeatedFailure, 1},
	} {
		runInBubble(t, name, func(t *testing.T) {
			_ = callBreaker(c.breaker, errBoom)
			reportOutcome(c.breaker, time.Minute, c.outcome)
			assert.Equal(t, 1+c.expectedFailures, c.breaker.Stats().Failures)
		})
	}
}

package retry_test

import (
	"context"
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestSchedule_Sequences(t *testing.T) {
	for _, c := range []struct {
		s        retry.Schedule
		expected []time.Duration
		ends     bool
	}{
		{retry.DoubleExponential(2).From(sec), toDurations(1, 2, 4, 16, 256), false},
		{retry.Linear(sec).Cap(2 * sec), toDurations(1, 2, 2), false},
		{retry.Exponential(2).From(500 * ms), toDurations(0.5, 1, 2, 4), false},
		{retry.Exponential(1.5).From(sec).Cap(4 * sec), toDurations(1, 1.5, 2.25, 3.375, 4), false},
		{retry.Exponential(1.2), []time.Duration{100 * ms, 120 * ms, 144 * ms}, false},
		{retry.Exponential(2).From(sec).Jitter(0.5).Jitter(0), toDurations(1, 2, 4), false},
		{retry.Fibonacci().From(sec), toDurations(1, 1, 2, 3, 5, 8), false},
		{retry.Linear(sec).Floor(2 * sec).Floor(sec), toDurations(2, 2, 3), false},
		{retry.Constant(3 * sec).Floor(5 * sec).Cap(sec), toDurations(1, 1), false},
		{retry.Func(func(n int) time.Duration { return time.Duration(n-2) * sec }), toDurations(0, 0, 1), false},
		{retry.Steps(sec, 0, 3*sec), toDurations(1, 0, 3), true},
		{retry.Steps(), nil, true},
		{retry.Steps(sec).Then(retry.Linear(2 * sec)).Cap(5 * sec).Limit(4), toDurations(1, 2, 4, 5), true},
		{retry.Max(retry.Linear(sec), retry.Constant(2*sec).Limit(3)), toDurations(2, 2, 3), true},
		{retry.Min(retry.Linear(sec).Limit(4), retry.Constant(2*sec).Limit(3)), toDurations(1, 2, 2, 4), true},
		{retry.Schedule{}.Jitter(0), toDurations(0.1, 0.2, 0.4, 0.8), true},
	} {
		t.Run(c.s.String(), func(t *testing.T) {
			assert.Equal(t, c.expected, collectDelays(c.s, len(c.expected)))
			_, more := c.s.Delay(len(c.expected) + 1)
			assert.Equal(t, c.ends, !more)
		})
	}
}

func TestSchedule_Bounds(t *testing.T) {
	for _, c := range []struct {
		s      retry.Schedule
		n      int
		lo, hi time.Duration
	}{
		{retry.Schedule{}, 1, 80 * ms, 120 * ms},
		{retry.Schedule{}, 0, 0, 0},
		{retry.Steps(), math.MinInt, 0, 0},
		{retry.Exponential(2).Jitter(0.2).Cap(10 * sec), 30, 8 * sec, 10 * sec},
		{retry.Constant(sec).Cap(1200 * ms).Jitter(0.5), 1, 500 * ms, 1200 * ms},
		{retry.Exponential(2).Floor(sec).Jitter(0.2), 1, sec, 1200 * ms},
		{retry.Exponential(2).Floor(sec).FullJitter(), 1, sec, 1250 * ms},
		{retry.Constant(sec).Floor(600 * ms).FullJitter(), 1, 600 * ms, sec},
		{retry.Constant(sec).Floor(5 * sec).Cap(2 * sec).FullJitter(), 1, 2 * sec, 2 * sec},
		{retry.Random(sec, 5*sec).Jitter(1).Floor(2 * sec).Cap(4 * sec), 1, 2 * sec, 4 * sec},
		{retry.Max(retry.Random(sec, 5*sec), retry.Random(2*sec, 3*sec)), 1, 2 * sec, 5 * sec},
		{retry.Constant(math.MaxInt64).Jitter(1), 1, 0, math.MaxInt64},
	} {
		lo, hi, ok := c.s.Bounds(c.n)
		assert.True(t, ok, c.s)
		assert.Equal(t, []time.Duration{c.lo, c.hi}, []time.Duration{lo, hi}, c.s)
	}
}

func TestSchedule_GrowthSaturates(t *testing.T) {
	for _, source := range []retry.Schedule{
		retry.Exponential(2), retry.Exponential(2).From(sec), retry.Exponential(1.0001), retry.Exponential(1),
		retry.DoubleExponential(2), retry.DoubleExponential(1), retry.Fibonacci(), retry.Linear(time.Hour),
	} {
		for _, s := range []retry.Schedule{source, source.Cap(time.Hour), source.Jitter(0.2), source.Cap(time.Hour).Jitter(0.2)} {
			var lastLo, lastHi time.Duration
			for _, n := range []int{31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 1024, math.MaxInt - 1, math.MaxInt} {
				lo, hi, _ := s.Bounds(n)
				d, ok := s.Delay(n)
				require.True(t, ok && 0 < lo && lo <= d && d <= hi, "%v at %d: %v in %v..%v", s, n, d, lo, hi)
				require.True(t, lo >= lastLo && hi >= lastHi, "%v shrinks at %d", s, n)
				lastLo, lastHi = lo, hi
			}
		}
	}
}

func TestCap_DoesNotEndTheSchedule(t *testing.T) {
	assert.Len(t, collectDelays(retry.Exponential(2).From(sec).Cap(time.Minute).Limit(20), 100), 20)
}

func TestSchedule_IsSafeForConcurrentUse(t *testing.T) {
	steps := toDurations(1, 2, 3)
	s := retry.Steps(steps...).Then(retry.Exponential(2).Limit(40))
	expected := collectDelays(s, 100)
	steps[0] = 0
	var wg sync.WaitGroup
	for range 2 {
		wg.Go(func() {
			assert.Len(t, collectDelays(s.Cap(ms).Limit(5), 100), 5)
			assert.Equal(t, expected, collectDelays(s, 100))
		})
	}
	wg.Wait()
}

func TestSchedule_UnseededRunsDiffer(t *testing.T) {
	delays := retry.Exponential(2).Jitter(0.5).Limit(5).Delays()
	var runs [2][]time.Duration
	for i := range runs {
		for _, d := range delays {
			runs[i] = append(runs[i], d)
		}
	}
	assert.False(t, slices.Equal(runs[0], runs[1]))
}

func TestInvalidArgument_PanicNamesTheCall(t *testing.T) {
	s := retry.Exponential(2)
	for expected, f := range map[string]func(){
		"Exponential(NaN)":            func() { retry.Exponential(math.NaN()) },
		"Exponential(+Inf)":           func() { retry.Exponential(math.Inf(1)) },
		"Exponential(0.5)":            func() { retry.Exponential(0.5) },
		"DoubleExponential(0)":        func() { retry.DoubleExponential(0) },
		"Linear(-1s)":                 func() { retry.Linear(-sec) },
		"Constant(-1ns)":              func() { retry.Constant(-1) },
		"Random(2s, 1s)":              func() { retry.Random(2*sec, sec) },
		"Random(-1s, 1s)":             func() { retry.Random(-sec, sec) },
		"Steps(-1s)":                  func() { retry.Steps(sec, -sec) },
		"Func(nil)":                   func() { retry.Func(nil) },
		"From(0s)":                    func() { s.From(0) },
		"From(1s)":                    func() { retry.Constant(sec).From(sec) },
		"From(2s)":                    func() { retry.Max(s, s).From(2 * sec) },
		"Cap(0s)":                     func() { s.Cap(0) },
		"Floor(-1s)":                  func() { s.Floor(-sec) },
		"Jitter(NaN)":                 func() { s.Jitter(math.NaN()) },
		"Jitter(20)":                  func() { s.Jitter(20) },
		"Jitter(-1)":                  func() { s.Jitter(-1) },
		"Limit(-1)":                   func() { s.Limit(-1) },
		"Then(Constant(1s))":          func() { s.Then(retry.Constant(sec)) },
		"Hedge(Exponential(2))":       func() { retry.Hedge[int](s, nil, nil) },
		"Poll(nil)":                   func() { _, _ = retry.Poll[int](t.Context(), s, nil, nil) },
		"Consecutive(0)":              func() { retry.Consecutive(0) },
		"Failures(3, 0s)":             func() { retry.Failures(3, 0) },
		"Rate(50, 10, 1s)":            func() { retry.Rate(50, 10, sec) },
		"Rate(0.5, 0, 1s)":            func() { retry.Rate(0.5, 0, sec) },
		"Fixed()":                     func() { retry.Consecutive(1).Fixed() },
		"SetMode(Mode(9))":            func() { new(retry.Breaker).SetMode(9) },
		"Breaker.Probes is -1":        func() { (&retry.Breaker{Probes: -1}).State() },
		"Breaker.Name is empty":       func() { (&retry.Breaker{Store: new(memoryStore)}).State() },
		"Breaker.DependsOn has a nil": func() { (&retry.Breaker{DependsOn: []*retry.Breaker{nil}}).State() },
		"Group.MaxKeys is -1":         func() { (&retry.Group{MaxKeys: -1}).Get("a") },
		`Group.New("a")`:              func() { (&retry.Group{New: func(string) *retry.Breaker { return nil }}).Get("a") },
		"Budget.Ratio is NaN": func() {
			_, _ = retry.Do(t.Context(), retry.Policy{Schedule: retry.Steps(0), Budget: &retry.Budget{Ratio: math.NaN()}}, newFakeOp(nil).op)
		},
	} {
		assert.Contains(t, capturePanic(f), "retry: "+expected+": ")
	}
}

func TestAttempts_SleepsAndStops(t *testing.T) {
	runInBubble(t, "sleeps between attempts", func(t *testing.T) {
		start := time.Now()
		var actual [][3]time.Duration
		for n, waited := range retry.Steps(sec, 2*sec).Attempts(t.Context()) {
			actual = append(actual, [3]time.Duration{time.Duration(n), waited, time.Since(start)})
		}
		assert.Equal(t, [][3]time.Duration{{1, 0, 0}, {2, sec, sec}, {3, 2 * sec, 3 * sec}}, actual)
		assert.Equal(t, 3*sec, time.Since(start))
	})
	runInBubble(t, "runs once on a finished context", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		runs := 0
		for range retry.Constant(0).Attempts(ctx) {
			runs++
		}
		assert.Equal(t, 1, runs)
	})
	runInBubble(t, "ends only once the context has", func(t *testing.T) {
		ctx := newTimeoutContext(t, sec)
		for n := range retry.Constant(time.Hour).Attempts(ctx) {
			assert.Equal(t, 1, n)
		}
		assert.Error(t, ctx.Err())
	})
}

func TestSchedule_ExplicitValuesReplaceDefaults(t *testing.T) {
	var zero retry.Schedule
	growing, err := retry.Backoff{Initial: 10 * sec, Factor: 3}.Schedule()
	require.NoError(t, err)
	for expected, s := range map[string]retry.Schedule{
		"Exponential(2).DefaultCap(10s).Jitter(0.2).Limit(10)":                   zero.Limit(10).Limit(20),
		"Exponential(2).Cap(1m0s).Jitter(0.2).DefaultLimit(4)":                   zero.Cap(time.Minute).Cap(time.Hour),
		"Exponential(2).From(30s).DefaultCap(4m0s).Jitter(0.2).DefaultLimit(4)":  zero.From(30 * sec),
		"Exponential(2).Floor(30s).DefaultCap(4m0s).Jitter(0.2).DefaultLimit(4)": zero.Floor(30 * sec),
		"Exponential(2).From(30s).Cap(1s).Jitter(0.2).DefaultLimit(4)":           zero.Cap(sec).From(30 * sec),
		"Exponential(3).From(10s).DefaultCap(4m30s).Jitter(0.2).DefaultLimit(4)": growing,
		"Exponential(3).From(10s).Cap(1h0m0s).Jitter(0.2).Limit(9)":              growing.Limit(9).Cap(time.Hour),
	} {
		assert.Equal(t, expected, s.String())
	}
}

func TestSchedule_BackoffReturnsItsFields(t *testing.T) {
	for _, expected := range []retry.Backoff{
		{Initial: sec, Factor: 3, Jitter: 0.5},
		{Initial: sec, Max: time.Minute, Factor: 2, Jitter: 1, Retries: new(0)},
		{Initial: sec, Factor: 2, Jitter: 1, Retries: new(-1)},
	} {
		s, err := expected.Schedule()
		require.NoError(t, err)
		actual, ok := s.Backoff()
		assert.True(t, ok)
		assert.Equal(t, expected, actual)
	}
	doubling := retry.Exponential(2)
	for _, s := range []retry.Schedule{retry.Fibonacci(), doubling.Floor(sec), doubling.FullJitter(), doubling.Seed(1), retry.Max(doubling, doubling)} {
		_, ok := s.Backoff()
		assert.False(t, ok, s)
	}
}

func TestBackoff_BuildsASchedule(t *testing.T) {
	for expected, b := range map[string]retry.Backoff{
		"Exponential(2).DefaultCap(10s).Jitter(0.2).DefaultLimit(4)":             {},
		"Exponential(2).DefaultCap(10s).Jitter(0.2).Limit(0)":                    {Retries: new(0)},
		"Exponential(2).From(1m0s).DefaultCap(8m0s).Jitter(0.2).DefaultLimit(4)": {Initial: time.Minute},
		"Exponential(1.5).From(50ms).Cap(2s).Jitter(1)":                          {Initial: 50 * ms, Max: 2 * sec, Factor: 1.5, Jitter: 1, Retries: new(-1)},
	} {
		s, err := b.Schedule()
		require.NoError(t, err)
		assert.Equal(t, expected, s.String())
	}
	for expected, b := range map[string]retry.Backoff{
		"Backoff.Initial: From(-1s)": {Initial: -sec}, "Backoff.Max: Cap(-1s)": {Max: -sec}, "Backoff.Jitter: Jitter(20)": {Jitter: 20},
		"Backoff.Factor: Exponential(0.5)": {Factor: 0.5}, "Backoff.Retries: Limit(-2)": {Retries: new(-2)},
	} {
		_, err := b.Schedule()
		assert.ErrorContains(t, err, expected)
	}
}

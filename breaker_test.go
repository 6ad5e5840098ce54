package retry_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
)

// newSensitiveBreaker returns a breaker that one failure opens for 10s.
func newSensitiveBreaker(name string) *retry.Breaker {
	return &retry.Breaker{Name: name, Trip: retry.Consecutive(1), Cooldown: retry.Constant(10 * sec)}
}

func makeHalfOpen(b *retry.Breaker) {
	_ = callBreaker(b, errBoom)
	time.Sleep(10 * sec)
}

func TestBreaker_CanceledProbeRestartsForgetAfter(t *testing.T) {
	for name, store := range map[string]retry.Store{"local": nil, "shared": new(memoryStore)} {
		runInBubble(t, name, func(t *testing.T) {
			b := &retry.Breaker{Name: name, Trip: retry.Consecutive(1), Cooldown: retry.Constant(sec), ForgetAfter: 4 * sec, Store: store}
			_ = callBreaker(b, errBoom)
			time.Sleep(sec)
			ctx, cancel := context.WithCancel(t.Context())
			_ = b.Guard(func(context.Context) error { time.Sleep(5 * sec); cancel(); return errBoom })(ctx)
			time.Sleep(3 * sec)
			assert.Equal(t, retry.HalfOpen, b.State())
			time.Sleep(sec)
			assert.Equal(t, retry.Closed, b.State())
		})
	}
}

func TestBreaker_ReleasesProbeLease(t *testing.T) {
	for name, probe := range map[string]func(*testing.T, *retry.Breaker){
		"after a panic": func(t *testing.T, b *retry.Breaker) {
			assert.Panics(t, func() { _ = b.Guard(func(context.Context) error { panic("oops") })(t.Context()) })
			time.Sleep(10 * sec)
		},
		"after a cancel": func(t *testing.T, b *retry.Breaker) {
			ctx, cancel := context.WithCancel(t.Context())
			_ = b.Guard(func(context.Context) error { cancel(); return errBoom })(ctx)
		},
		"after ProbeTimeout": func(t *testing.T, b *retry.Breaker) {
			requirePermit(t, b)
			time.Sleep(30*sec - 1)
			require.ErrorContains(t, callBreaker(b, nil), "waiting on a probe")
			time.Sleep(time.Nanosecond)
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			b := newSensitiveBreaker("")
			makeHalfOpen(b)
			probe(t, b)
			require.NoError(t, callBreaker(b, nil))
			assert.Equal(t, retry.Closed, b.State())
		})
	}
}

func TestBreaker_StateTransitions(t *testing.T) {
	runInBubble(t, "only Probes of 100 callers pass", func(t *testing.T) {
		b := newSensitiveBreaker("")
		b.Probes = 3
		makeHalfOpen(b)
		var passed atomic.Int32
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() {
				_ = b.Guard(func(context.Context) error { passed.Add(1); time.Sleep(5 * sec); return nil })(t.Context())
			})
		}
		wg.Wait()
		assert.EqualValues(t, 3, passed.Load())
		assert.Equal(t, retry.Closed, b.State())
	})
	runInBubble(t, "a probe that outlasts ProbeTimeout still closes it", func(t *testing.T) {
		b := newSensitiveBreaker("")
		makeHalfOpen(b)
		slow := requirePermit(t, b)
		time.Sleep(time.Minute)
		requirePermit(t, b)
		slow.Done(nil)
		assert.Equal(t, retry.Closed, b.State())
	})
	runInBubble(t, "a guarded call inside a probe is part of it", func(t *testing.T) {
		b := newSensitiveBreaker("")
		makeHalfOpen(b)
		var leaked context.Context
		require.Same(t, errBoom, b.Guard(b.Guard(func(ctx context.Context) error { leaked = ctx; return errBoom }))(t.Context()))
		time.Sleep(10 * sec)
		require.NoError(t, b.Guard(b.Guard(func(context.Context) error {
			_, err := b.Allow(leaked)
			require.ErrorIs(t, err, retry.ErrOpen, "an earlier probe's context is not admitted")
			return nil
		}))(t.Context()))
		assert.Equal(t, retry.Closed, b.State())
	})
	runInBubble(t, "a result from before the opening is ignored", func(t *testing.T) {
		var recorder eventRecorder
		b := newSensitiveBreaker("")
		b.OnEvent = recorder.hook
		succeeding, failing := requirePermit(t, b), requirePermit(t, b)
		_ = callBreaker(b, errBoom)
		succeeding.Done(nil)
		failing.Done(errBoom)
		assert.Equal(t, []retry.State{retry.Open}, recorder.listStates())
		assert.Equal(t, retry.Stats{State: retry.Open, Openings: 1, OpenUntil: time.Now().Add(10 * sec)}, b.Stats())
	})
	runInBubble(t, "a hook may call the breaker", func(t *testing.T) {
		var recorder eventRecorder
		b := newSensitiveBreaker("")
		b.OnEvent = func(ctx context.Context, e retry.Event) {
			if b.State() == retry.Open {
				b.Reset()
			}
			recorder.hook(ctx, e)
		}
		_ = callBreaker(b, errBoom)
		assert.Equal(t, []retry.State{retry.Open, retry.Closed}, recorder.listStates())
	})
	runInBubble(t, "a hook that panics doesn't block later events", func(t *testing.T) {
		var recorder eventRecorder
		b := newSensitiveBreaker("")
		b.OnEvent = func(ctx context.Context, e retry.Event) {
			if recorder.hook(ctx, e); e.To == retry.Open {
				panic("oops")
			}
		}
		assert.Panics(t, func() { _ = callBreaker(b, errBoom) })
		b.Reset()
		assert.Equal(t, []retry.State{retry.Open, retry.Closed}, recorder.listStates())
	})
	runInBubble(t, "the cooldown follows its schedule and rejections are not counted", func(t *testing.T) {
		b := &retry.Breaker{Trip: retry.Consecutive(1), Cooldown: retry.Steps(sec, sec, 5*sec)}
		fake := newFakeOp(errBoom)
		for len(fake.calls) < 5 {
			_, _ = retry.Guard(b, fake.op)(t.Context())
			time.Sleep(100 * ms)
		}
		assert.Equal(t, toDurations(0, 1, 2, 7, 12), fake.calls)
	})
	runInBubble(t, "a rejection names the breaker, the cause and the cooldown", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		_ = callBreaker(b, errBoom)
		time.Sleep(4 * sec)
		err := callBreaker(b, nil)
		require.EqualError(t, err, `breaker "db" is open, try again in 6s: Consecutive(1) tripped`)
		require.ErrorIs(t, err, retry.ErrOpen)
		require.NotErrorIs(t, err, errBoom)
		var open *retry.OpenError
		require.ErrorAs(t, err, &open)
		assert.Same(t, errBoom, open.Cause)
		time.Sleep(time.Hour)
		assert.Positive(t, open.RetryAfter())
	})
}

func TestBreaker_IsCollectedWhenIdle(t *testing.T) {
	b := newSensitiveBreaker("")
	_ = callBreaker(b, errBoom)
	ref := weak.Make(b)
	runtime.GC()
	assert.Nil(t, ref.Value())
}

func TestBreaker_ConcurrentCalls(t *testing.T) {
	runConcurrently := func(each func(goroutine int)) {
		var wg sync.WaitGroup
		for g := range 16 {
			wg.Go(func() {
				for range 500 {
					each(g)
				}
			})
		}
		wg.Wait()
	}
	t.Run("no count is lost", func(t *testing.T) {
		b := &retry.Breaker{Trip: retry.Failures(1e6, time.Hour)}
		runConcurrently(func(g int) { _ = callBreaker(b, []error{nil, errBoom}[g%2]) })
		assert.Equal(t, retry.Stats{Calls: 8000, Failures: 4000}, b.Stats())
	})
	t.Run("state events come once each and in order", func(t *testing.T) {
		var recorder eventRecorder
		b := &retry.Breaker{Trip: retry.Consecutive(2), Cooldown: retry.Steps(0), Probes: 2, OnEvent: recorder.hook}
		runConcurrently(func(g int) { _ = callBreaker(b, []error{nil, errBoom, errBoom}[g%3]) })
		final, at := b.State(), retry.Closed
		legal := map[retry.State][]retry.State{retry.Closed: {retry.Open}, retry.Open: {retry.HalfOpen}, retry.HalfOpen: {retry.Open, retry.Closed}}
		require.NotEmpty(t, recorder.listStates())
		for _, e := range recorder.filterByKind(retry.StateChanged) {
			require.Equal(t, at, e.From)
			require.Contains(t, legal[at], e.To)
			at = e.To
		}
		assert.Equal(t, final, at)
	})
}

func TestReconfigure_KeepsState(t *testing.T) {
	for name, store := range map[string]func() retry.Store{
		"local": func() retry.Store { return nil }, "shared": func() retry.Store { return new(memoryStore) },
	} {
		runInBubble(t, name+": keeps the counts of windows that remain", func(t *testing.T) {
			b := &retry.Breaker{Name: "db", Trip: retry.Consecutive(9).Or(retry.Failures(9, time.Hour)), Store: store()}
			callBreakerTimes(b, 3, errBoom)
			b.Reconfigure(&retry.Breaker{Trip: retry.Failures(9, time.Minute).Or(retry.Failures(5, time.Hour)), Store: b.Store})
			assert.Zero(t, b.Stats().Failures)
			_ = callBreaker(b, errBoom)
			requireSync(t, b)
			assert.Equal(t, retry.Closed, b.State())
			_ = callBreaker(b, errBoom)
			assert.Equal(t, retry.Open, b.State())
		})
		runInBubble(t, name+": keeps the state, the mode and the name", func(t *testing.T) {
			b := newSensitiveBreaker("db")
			b.Store = store()
			_ = callBreaker(b, errBoom)
			b.SetMode(retry.ForceOpen)
			before := b.Stats()
			b.Reconfigure(&retry.Breaker{Name: "other", Cooldown: retry.Steps(sec, time.Hour), Store: b.Store})
			assert.Equal(t, before, b.Stats())
			b.SetMode(retry.Enforce)
			time.Sleep(10 * sec)
			require.Same(t, errBoom, callBreaker(b, errBoom))
			require.ErrorContains(t, callBreaker(b, nil), `"db" is open, try again in 1h`)
		})
	}
	runInBubble(t, "a call in flight is counted, and not timed from zero", func(t *testing.T) {
		b := &retry.Breaker{Trip: countOnlyTrip}
		permit := requirePermit(t, b)
		time.Sleep(time.Minute)
		b.Reconfigure(&retry.Breaker{Trip: countOnlyTrip, SlowCall: time.Hour})
		permit.Done(nil)
		assert.Equal(t, retry.Stats{Calls: 1}, b.Stats())
	})
	runInBubble(t, "a store is joined, changed and left", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		_ = callBreaker(b, errBoom)
		for range 2 {
			var store memoryStore
			b.Reconfigure(&retry.Breaker{Store: &store})
			requireSync(t, b)
			assert.Equal(t, retry.Open, newInstance(&store, fiveFailures).State())
			defer func() { assert.Equal(t, 1, newInstance(&store, fiveFailures).Stats().Openings) }()
		}
		time.Sleep(2 * sec)
		b.Reconfigure(new(retry.Breaker))
		b.Reset()
		requireSync(t, b)
	})
	runInBubble(t, "dependencies follow a change, however far down", func(t *testing.T) {
		db, orders := newSensitiveBreaker("db"), newSensitiveBreaker("orders")
		web := &retry.Breaker{DependsOn: []*retry.Breaker{orders}}
		_ = callBreaker(db, errBoom)
		require.NoError(t, callBreaker(web, nil))
		orders.Reconfigure(&retry.Breaker{DependsOn: []*retry.Breaker{db, web}})
		require.ErrorContains(t, callBreaker(web, nil), `"db" is open`)
		orders.Reconfigure(new(retry.Breaker))
		require.NoError(t, callBreaker(web, nil))
	})
	t.Run("an invalid field panics and changes nothing", func(t *testing.T) {
		b := newSensitiveBreaker("")
		assert.Contains(t, capturePanic(func() { b.Reconfigure(&retry.Breaker{Probes: -1}) }), "Breaker.Probes is -1")
		assert.Contains(t, capturePanic(func() { b.Reconfigure(&retry.Breaker{Name: "db", Store: new(memoryStore)}) }), "needs a name")
		_ = callBreaker(b, errBoom)
		assert.Equal(t, retry.Open, b.State())
	})
	runInBubble(t, "no count is lost under load", func(t *testing.T) {
		var store memoryStore
		b := newInstance(&store, countOnlyTrip)
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				for range 200 {
					_ = callBreaker(b, errBoom)
					time.Sleep(10 * ms)
				}
			})
		}
		for i := range 200 {
			b.Reconfigure(&retry.Breaker{Trip: countOnlyTrip.Or(retry.RateOfLast(1, 900+i)), SlowCall: time.Duration(i%2) * sec, Store: &store})
			time.Sleep(10 * ms)
		}
		wg.Wait()
		requireSync(t, b)
		assert.Equal(t, 800, newInstance(&store, countOnlyTrip).Stats().Failures)
	})
}

func TestBreaker_EmitsStartedAtFirstUseAndReconfigure(t *testing.T) {
	var first, second eventRecorder
	b := newSensitiveBreaker("db")
	b.OnEvent = first.hook
	b.SetMode(retry.ObserveOnly)
	require.Empty(t, first.events)
	callBreakerTimes(b, 2, errBoom)
	b.Reconfigure(&retry.Breaker{OnEvent: second.hook})
	started := retry.Event{Kind: retry.BreakerStarted, Name: "db", Breaker: b}
	require.Len(t, first.events, 2)
	assert.Equal(t, started, first.events[0])
	assert.Same(t, b, first.events[1].Breaker)
	started.To = retry.Open
	assert.Equal(t, []retry.Event{started}, second.events)
}

func TestOpenFor_ReplacesCooldown(t *testing.T) {
	runInBubble(t, "rejects for that long, and then probes", func(t *testing.T) {
		var recorder eventRecorder
		b := &retry.Breaker{Name: "db", OnEvent: recorder.hook}
		inFlight := requirePermit(t, b)
		b.OpenFor(time.Hour)
		inFlight.Done(nil)
		require.EqualError(t, callBreaker(b, nil), `breaker "db" is open, try again in 1h0m0s: it was opened by OpenFor`)
		time.Sleep(time.Hour)
		require.NoError(t, callBreaker(b, nil))
		assert.Equal(t, []retry.State{retry.Open, retry.HalfOpen, retry.Closed}, recorder.listStates())
	})
	runInBubble(t, "replaces a cooldown, and is ended by Reset", func(t *testing.T) {
		b := newSensitiveBreaker("db")
		_ = callBreaker(b, errBoom)
		for _, d := range []time.Duration{time.Hour, sec} {
			b.OpenFor(d)
			assert.Equal(t, time.Now().Add(d), b.Stats().OpenUntil)
		}
		b.Reset()
		require.NoError(t, callBreaker(b, nil))
	})
	assert.Contains(t, capturePanic(func() { new(retry.Breaker).OpenFor(-sec) }), "OpenFor(-1s)")
}

func TestStats_MarshalsStateAndModeAsNames(t *testing.T) {
	stats := retry.Stats{State: retry.HalfOpen, Mode: retry.ObserveOnly}
	text, err := json.Marshal(stats)
	require.NoError(t, err)
	assert.Contains(t, string(text), `"State":"half-open","Mode":"observe only"`)
	var read retry.Stats
	require.NoError(t, json.Unmarshal(text, &read))
	assert.Equal(t, stats, read)
	require.ErrorContains(t, json.Unmarshal([]byte(`{"Mode":"off"}`), &read), `unknown Mode "off"`)
}

const (
	modelWindow       = 10 * sec
	modelProbeTimeout = 7 * sec
)

var modelCooldown = toDurations(0, 2, 5)

// A model is a reference implementation: it keeps every call.
type model struct {
	trip        string
	probes      int
	forgetAfter time.Duration

	now, last, until time.Duration
	mode             retry.Mode
	openings, passed int
	generation       int
	history          []modelCall
	leases           []*modelCall
}

type modelCall struct {
	at         time.Duration
	generation int
	counted    bool
	probe      bool
	failed     bool
}

func (m *model) advanceClock(d time.Duration) {
	m.now += d
	for len(m.leases) > 0 && m.now-m.leases[0].at >= modelProbeTimeout {
		m.last, m.leases = max(m.last, m.leases[0].at+modelProbeTimeout), m.leases[1:]
	}
	if m.forgetAfter > 0 && len(m.leases) == 0 && m.now-max(m.last, m.until) >= m.forgetAfter {
		if m.history = nil; m.openings > 0 {
			m.setOpenings(0)
		}
	}
	if m.trip == "fixed" && len(m.history) > 0 && m.now-m.history[0].at >= modelWindow {
		m.history = nil
	}
	if m.trip == "rate" { // the window slides by whole tenths
		m.history = slices.DeleteFunc(m.history, func(c modelCall) bool { return m.now/sec-c.at/sec > 10 })
	}
}

func (m *model) setOpenings(openings int) {
	m.openings, m.passed, m.history, m.leases, m.until = openings, 0, nil, nil, 0
	m.generation++
	if openings > 0 {
		m.until = m.now + modelCooldown[min(openings, len(modelCooldown))-1]
	}
}

func (m *model) admitCall() (c *modelCall, isAdmitted bool) {
	c = &modelCall{at: m.now, generation: m.generation}
	switch {
	case m.mode == retry.ForceOpen || m.mode == retry.Disabled:
	case m.openings == 0:
		c.counted = true
	case m.now >= m.until && len(m.leases)+m.passed < m.probes:
		c.counted, c.probe, m.leases, m.last = true, true, append(m.leases, c), m.now
	}
	return c, c.counted || m.mode == retry.Disabled || m.mode == retry.ObserveOnly
}

func (m *model) recordOutcome(c *modelCall, outcome string) {
	if i := slices.Index(m.leases, c); i >= 0 {
		m.leases, m.last = slices.Delete(m.leases, i, i+1), m.now
	}
	if !c.counted || c.generation != m.generation || outcome == "excluded" {
		return
	}
	m.last = m.now
	switch failed := outcome != "success"; {
	case c.probe && failed:
		m.setOpenings(m.openings + 1)
	case c.probe:
		if m.passed++; m.passed == m.probes {
			m.setOpenings(0)
		}
	case m.trip == "consecutive" && !failed:
		m.history = nil
	default:
		m.history = append(m.history, modelCall{at: m.now, failed: failed})
		s := m.getStats()
		if m.trip != "rate" && s.Failures >= 3 || m.trip == "rate" && s.Calls >= 4 && 2*s.Failures >= s.Calls {
			m.setOpenings(1)
		}
	}
}

func (m *model) getStats() retry.Stats {
	s := retry.Stats{Mode: m.mode, Calls: len(m.history), Openings: m.openings}
	for _, c := range m.history {
		if c.failed {
			s.Failures++
		}
	}
	switch {
	case m.mode == retry.Disabled:
	case m.mode == retry.ForceOpen || m.now < m.until:
		s.State = retry.Open
	case m.openings > 0:
		s.State = retry.HalfOpen
	}
	return s
}

// A modelHarness drives a breaker and its model side by side.
type modelHarness struct {
	model
	b             *retry.Breaker
	eventRecorder eventRecorder
	inFlight      []func(outcome string)
}

func (r *modelHarness) startCall(t *rapid.T) {
	permit, err := r.b.Allow(context.Background())
	c, isAdmitted := r.admitCall()
	require.Equal(t, isAdmitted, err == nil, err)
	if isAdmitted {
		r.inFlight = append(r.inFlight, func(outcome string) {
			permit.Done(map[string]error{"failure": errBoom, "excluded": retry.Permanent(errBoom)}[outcome])
			r.recordOutcome(c, outcome)
		})
	}
}

func (r *modelHarness) endCall(t *rapid.T) {
	if len(r.inFlight) == 0 {
		r.startCall(t)
	}
	if len(r.inFlight) > 0 {
		i := rapid.IntRange(0, len(r.inFlight)-1).Draw(t, "call")
		r.inFlight[i](rapid.SampledFrom([]string{"failure", "success", "failure", "excluded"}).Draw(t, "outcome"))
		r.inFlight = slices.Delete(r.inFlight, i, i+1)
	}
}

func (r *modelHarness) panicInCall(t *rapid.T) {
	text := capturePanic(func() { _ = r.b.Guard(func(context.Context) error { panic("oops") })(context.Background()) })
	c, isAdmitted := r.admitCall()
	require.Equal(t, isAdmitted, text == "oops")
	r.recordOutcome(c, "failure")
}

func (r *modelHarness) advanceClocks(d time.Duration) {
	time.Sleep(d)
	r.advanceClock(d)
}

func (r *modelHarness) setMode(mode retry.Mode) {
	if r.b.SetMode(mode); r.mode != mode {
		r.mode = mode
		r.generation++
	}
}

func (r *modelHarness) applyCommand(t *rapid.T) {
	if n := rapid.IntRange(0, 9).Draw(t, "order"); n == 9 {
		r.b.Reset()
		r.setOpenings(0)
		r.last = r.now
	} else {
		r.setMode(retry.Mode(max(n-5, 0)))
	}
}

func (r *modelHarness) compareWithModel(t *rapid.T) {
	actual := r.b.Stats()
	actual.OpenUntil = time.Time{}
	require.Equal(t, r.getStats(), actual)
	require.Equal(t, actual.State, r.b.State())
	at := retry.Closed
	for _, e := range r.eventRecorder.filterByKind(retry.StateChanged) {
		require.Equal(t, at, e.From)
		at = e.To
	}
	require.Equal(t, actual.State, at)
}

// A shared breaker with no other instance must behave as a local one.
func TestBreaker_MatchesModelAndRecovers(t *testing.T) {
	trips := map[string]retry.Trip{
		"consecutive": retry.Consecutive(3), "rate": retry.Rate(0.5, 4, modelWindow), "fixed": retry.Failures(3, modelWindow).Fixed(),
	}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			r := &modelHarness{
				trip:        rapid.SampledFrom([]string{"consecutive", "rate", "fixed"}).Draw(t, "trip"),
				probes:      rapid.IntRange(1, 3).Draw(t, "probes"),
				forgetAfter: rapid.SampledFrom(toDurations(0, 4, 25)).Draw(t, "forget after")}
			r.b = &retry.Breaker{
				Name: "model", Trip: trips[r.trip], Cooldown: retry.Steps(modelCooldown...), Probes: r.probes,
				ProbeTimeout: modelProbeTimeout, ForgetAfter: r.forgetAfter, OnEvent: r.eventRecorder.hook,
			}
			if rapid.Bool().Draw(t, "shared") {
				r.b.Store = new(memoryStore)
			}
			actions := []func(*rapid.T){
				r.endCall, r.endCall, r.endCall, r.startCall, r.panicInCall, r.compareWithModel, r.applyCommand,
				func(t *rapid.T) {
					r.advanceClocks(rapid.SampledFrom(toDurations(0.3, 1, 2, 5, 11, 26)).Draw(t, "wait"))
				},
			}
			for _, i := range rapid.SliceOfN(rapid.IntRange(0, len(actions)-1), 20, 120).Draw(t, "actions") {
				actions[i](t)
			}
			r.compareWithModel(t)

			// Calls still in flight never end. From here on the service is healthy.
			r.setMode(retry.Enforce)
			for range 30 {
				_ = callBreaker(r.b, nil)
				time.Sleep(sec)
			}
			require.Equal(t, retry.Closed, r.b.State())
		})
	})
}

// Fail fast, with a fallback, once the database has failed twice in a row.
func ExampleGuard() {
	db := retry.Breaker{Name: "db", Trip: retry.Consecutive(2)}
	query := func(context.Context) (string, error) { return "", errors.New("timeout") }

	price := retry.Fallback(retry.Guard(&db, query), func(_ context.Context, err error) (string, error) {
		if errors.Is(err, retry.ErrOpen) {
			return "cached", nil
		}
		return "none", err
	})
	for range 3 {
		fmt.Println(price(context.Background()))
	}
	// Output:
	// none timeout
	// none timeout
	// cached <nil>
}

func TestState_IsDeclaredInRootPackage(t *testing.T) {
	assert.Equal(t, "retry.State retry.Mode State(9) Mode(9)", fmt.Sprintf("%T %T %v %v", retry.Open, retry.Disabled, retry.State(9), retry.Mode(9)))
}

// One breaker guards calls of any result type.
func ExampleBreaker_Do() {
	ctx := context.Background()
	db := retry.Breaker{Name: "db", Trip: retry.Consecutive(1)}

	fmt.Println(db.Do(ctx, func(context.Context) (int, error) { return 42, nil }))
	ping := func(context.Context) error { return errors.New("connection refused") }
	fmt.Println(db.Run(ctx, ping))
	fmt.Println(errors.Is(db.Run(ctx, ping), retry.ErrOpen))
	// Output:
	// 42 <nil>
	// connection refused
	// true
}

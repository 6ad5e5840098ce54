package retryconfig_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/store/filestore"
)

func updateRegistry(t *testing.T, r *retryconfig.Registry, text string) {
	t.Helper()
	require.NoError(t, r.Update(parseFile(t, text)))
}

// callBreaker makes one call through b, which returns result if it is admitted.
func callBreaker(t *testing.T, b *retry.Breaker, result error) error {
	return b.Guard(func(context.Context) error { return result })(t.Context())
}

// countFailuresToOpen fails calls through b until it opens, and stops at 100.
func countFailuresToOpen(t *testing.T, b *retry.Breaker) (failures int) {
	for ; failures < 100 && b.State() == retry.Closed; failures++ {
		_ = callBreaker(t, b, errDown)
	}
	return failures
}

func listBreakerNames(r *retryconfig.Registry) []string {
	return slices.Sorted(maps.Keys(maps.Collect(r.Breakers().All())))
}

func TestUpdate_ReconfiguresBreakerAndKeepsCounts(t *testing.T) {
	const (
		listed   = `services: {a: {breaker: {trip: Consecutive(%d)}}}`
		unlisted = `services: {"*": {breaker: {trip: Consecutive(%d)}}}`
	)
	for name, files := range map[string][2]string{
		"listed in both": {listed, listed}, "listed in neither": {unlisted, unlisted},
		"added": {unlisted, listed}, "removed": {listed, unlisted},
	} {
		t.Run(name, func(t *testing.T) {
			r := loadRegistry(t, fmt.Sprintf(files[0], 3))
			b := r.Breaker("a")
			_ = callBreaker(t, b, errDown)
			_ = callBreaker(t, b, errDown)
			updateRegistry(t, r, fmt.Sprintf(files[1], 7))
			assert.Same(t, b, r.Breaker("a"))
			assert.Equal(t, 5, countFailuresToOpen(t, b))
		})
	}
}

func TestUpdate_OpenBreakerStaysOpenThenUsesNewCooldown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := loadRegistry(t, `services: {a: {breaker: {cooldown: 10s}}}`)
		b := r.Breaker("a")
		countFailuresToOpen(t, b)
		updateRegistry(t, r, `services: {a: {breaker: {cooldown: 1h}}}`)
		require.ErrorIs(t, callBreaker(t, b, nil), retry.ErrOpen)
		time.Sleep(10 * time.Second)
		require.ErrorIs(t, callBreaker(t, b, errDown), errDown)
		assert.Equal(t, time.Hour, time.Until(b.Stats().OpenUntil))
	})
}

func TestUpdate_KeepsOperatorMode(t *testing.T) {
	files := []string{
		`services: {a: {breaker: {probes: 2}}}`, `services: {a: {breaker: {enabled: false}}}`,
		`{}`, `enabled: false`, `services: {a: {}}`,
	}
	for _, mode := range []retry.Mode{retry.ForceOpen, retry.ObserveOnly} {
		r := loadRegistry(t, `services: {a: {}}`)
		r.Breaker("a").SetMode(mode)
		for _, file := range files {
			updateRegistry(t, r, file)
			assert.Equal(t, mode, r.Breaker("a").Stats().Mode, file)
		}
	}
}

func TestUpdate_ChangesModeOnlyWhenEnabledChanges(t *testing.T) {
	for _, name := range []string{"listed", "unlisted"} {
		r := loadRegistry(t, `services: {listed: {}}`)
		b := r.Breaker(name)
		updateAndGetMode := func(enabled bool) retry.Mode {
			updateRegistry(t, r, fmt.Sprintf("enabled: %v\nservices: {listed: {}}", enabled))
			return b.Stats().Mode
		}
		assert.Equal(t, retry.Disabled, updateAndGetMode(false))
		assert.Equal(t, retry.Enforce, updateAndGetMode(true))
		b.SetMode(retry.Disabled)
		assert.Equal(t, retry.Disabled, updateAndGetMode(true))
		updateAndGetMode(false)
		b.SetMode(retry.Enforce)
		assert.Equal(t, retry.Enforce, updateAndGetMode(false))
	}
}

func TestUpdate_ErrorChangesNothing(t *testing.T) {
	r := loadRegistry(t, `services: {a: {max_elapsed: 1s, breaker: {trip: Consecutive(2)}}}`)
	err := r.Update(parseFile(t, `services: {a: {max_elapsed: 2s, breaker: {trip: Consecutive(9)}}, b: {}, c: {breaker: {store: nowhere}}}`))
	require.ErrorContains(t, err, `service "c": breaker.store: unknown store "nowhere"`)
	assert.Equal(t, time.Second, r.Policy("a").MaxElapsed)
	assert.Equal(t, 2, countFailuresToOpen(t, r.Breaker("a")))
	assert.Equal(t, []string{"a"}, listBreakerNames(r))
}

func TestUpdate_RunInProgressKeepsOldPolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := loadRegistry(t, `services: {a: {schedule: {initial: 1s, retries: 5}}}`)
		time.AfterFunc(time.Millisecond, func() { updateRegistry(t, r, `services: {a: {schedule: {retries: 1}}}`) })
		assert.Equal(t, 6, countAttempts(t, r.Policy("a")))
		assert.Equal(t, 2, countAttempts(t, r.Policy("a")))
	})
}

func TestUpdate_KeepsBudgetAndThrottle(t *testing.T) {
	for _, name := range []string{"listed", "unlisted"} {
		r := loadRegistry(t, `services: {"*": {throttle: true, budget: {burst: 5}}, listed: {}}`)
		before := r.Policy(name)
		require.NotNil(t, before.Throttle)
		assert.NotSame(t, before.Throttle, r.Policy("another").Throttle)

		updateRegistry(t, r, `services: {listed: {}}`)
		assert.Nil(t, r.Policy(name).Throttle)
		assert.Nil(t, r.Policy(name).Budget)

		updateRegistry(t, r, `services: {"*": {throttle: true, budget: {burst: 9}}, unlisted: {}}`)
		assert.Same(t, before.Throttle, r.Policy(name).Throttle)
		assert.Same(t, before.Budget, r.Policy(name).Budget)
		assert.Equal(t, 9, before.Budget.Burst)
	}
}

func TestUpdate_RelinksDependencies(t *testing.T) {
	r := loadRegistry(t, `services: {a: {breaker: {depends_on: [b]}}, b: {}, c: {breaker: {depends_on: [a]}}}`)
	listRejected := func() (names string) {
		for _, name := range []string{"a", "b", "c"} {
			if errors.Is(callBreaker(t, r.Breaker(name), nil), retry.ErrOpen) {
				names += name
			}
		}
		return names
	}
	r.Breaker("b").SetMode(retry.ForceOpen)
	assert.Equal(t, "abc", listRejected())
	updateRegistry(t, r, `services: {a: {}, b: {breaker: {depends_on: [a]}}, c: {breaker: {depends_on: [a]}}}`)
	assert.Equal(t, "b", listRejected())
	updateRegistry(t, r, `services: {a: {breaker: {depends_on: [new]}}, new: {breaker: {depends_on: [b]}}, b: {}, c: {breaker: {depends_on: [a]}}}`)
	assert.Equal(t, "abc", listRejected())
}

func TestUpdate_AddsStoreToBreaker(t *testing.T) {
	const shared = `services: {a: {breaker: {store: local, cooldown: 1h}}}`
	options := retryconfig.Options{Stores: map[string]retry.Store{"local": filestore.New(t.TempDir())}}
	first, err := parseFile(t, `{}`).Build(options)
	require.NoError(t, err)
	b := first.Breaker("a")
	require.NoError(t, callBreaker(t, b, nil))
	updateRegistry(t, first, shared)
	countFailuresToOpen(t, b)
	require.NoError(t, b.Sync(t.Context()))

	second, err := parseFile(t, shared).Build(options)
	require.NoError(t, err)
	require.NoError(t, second.Breaker("a").Sync(t.Context()))
	assert.Equal(t, retry.Open, second.Breaker("a").State())
}

func TestIsFailure_ReceivesServiceName(t *testing.T) {
	r, err := parseFile(t, `services: {a: {}}`).Build(retryconfig.Options{
		IsFailure: func(service string, err error) bool { return service == "strict" || !errors.Is(err, fs.ErrNotExist) },
	})
	require.NoError(t, err)
	r.Breaker("unlisted")
	updateRegistry(t, r, `services: {a: {}, added: {}}`)
	for name, expected := range map[string]retry.State{"a": retry.Closed, "added": retry.Closed, "unlisted": retry.Closed, "strict": retry.Open} {
		for range 30 {
			_ = callBreaker(t, r.Breaker(name), fs.ErrNotExist)
		}
		assert.Equal(t, expected, r.Breaker(name).State(), name)
	}
	assert.Less(t, countFailuresToOpen(t, r.Breaker("a")), 100)
}

func TestBreakers_NeverEvictListedService(t *testing.T) {
	r := loadRegistry(t, `services: {"*": {budget: {}}, a: {breaker: {depends_on: [db]}}, b: {}}`)
	assert.Equal(t, []string{"a", "b", "db"}, listBreakerNames(r))
	updateRegistry(t, r, `services: {"*": {budget: {}}, b: {}, c: {}}`)
	assert.Subset(t, listBreakerNames(r), []string{"b", "c"})

	idle := weak.Make(r.Policy("idle").Budget)
	for i := range 25_000 {
		r.Policy(strconv.Itoa(i))
	}
	assert.Subset(t, listBreakerNames(r), []string{"b", "c"})
	assert.NotContains(t, listBreakerNames(r), "a")
	runtime.GC()
	assert.Nil(t, idle.Value(), "a dropped name still takes memory")
	runtime.KeepAlive(r)
}

func TestOnEvent_MayCallRegistry(t *testing.T) {
	var r *retryconfig.Registry
	var eventCount atomic.Int32
	r, err := parseFile(t, "enabled: false\nservices: {a: {budget: {}}}").Build(retryconfig.Options{
		OnEvent: func(_ context.Context, e retry.Event) {
			r.Policy(e.Name)
			r.Breaker(e.Name).Stats()
			r.Breaker("made by the hook")
			eventCount.Add(1)
		},
	})
	require.NoError(t, err)
	require.NoError(t, callBreaker(t, r.Breaker("unlisted"), nil))
	updateRegistry(t, r, `services: {b: {}}`)
	assert.Positive(t, eventCount.Load())
}

func TestOnEvent_ReceivesBreakerStartedAtFirstUse(t *testing.T) {
	const file = `services: {a: {breaker: {depends_on: [b]}}, b: {breaker: {enabled: false}}}`
	for method, use := range map[string]func(*retryconfig.Registry){
		"Policy":   func(r *retryconfig.Registry) { r.Policy("other") },
		"Breaker":  func(r *retryconfig.Registry) { r.Breaker("other") },
		"Breakers": func(r *retryconfig.Registry) { r.Breakers() },
		"Update":   func(r *retryconfig.Registry) { updateRegistry(t, r, file) },
	} {
		var events []retry.Event
		r, err := parseFile(t, file).Build(retryconfig.Options{OnEvent: func(_ context.Context, e retry.Event) { events = append(events, e) }})
		require.NoError(t, err)
		use(r)
		require.Len(t, events, 2, method)
		assert.ElementsMatch(t, []string{"a", "b"}, []string{events[0].Name, events[1].Name}, method)
		for _, e := range events {
			assert.Equal(t, retry.BreakerStarted, e.Kind, method)
			assert.Same(t, r.Breaker(e.Name), e.Breaker, method)
		}
		assert.Len(t, events, 2, "%s: a later use sends the events again", method)
	}
}

func TestUpdate_IsAtomicUnderConcurrency(t *testing.T) {
	buildFile := func(n int) retryconfig.File {
		return parseFile(t, fmt.Sprintf(`
enabled: %v
services:
  "*": {max_elapsed: %[2]ds, attempt_timeout: %[2]ds, throttle: true, budget: {burst: %[2]d}, breaker: {trip: Consecutive(%[2]d)}}
  s%d: {breaker: {depends_on: [s%d]}}`, n%2 == 0, n, n%3, (n+1)%3))
	}
	const last = 40
	r := buildRegistry(t, buildFile(1))
	var updaters, callers sync.WaitGroup
	var done atomic.Bool
	for caller := range 4 {
		callers.Go(func() {
			for i := 0; i < 500 && !done.Load(); i++ {
				for _, name := range []string{fmt.Sprint("s", i%3), fmt.Sprint(caller, "-", i)} {
					p := r.Policy(name)
					assert.Equal(t, p.MaxElapsed, p.AttemptTimeout)
					err := retry.Run(t.Context(), p, r.Breaker(name).Guard(func(context.Context) error { return nil }))
					if err != nil {
						t.Error(err)
					}
				}
				runtime.Gosched()
			}
		})
	}
	for range 2 {
		updaters.Go(func() {
			for n := 2; n <= last; n++ {
				assert.NoError(t, r.Update(buildFile(n)))
			}
		})
	}
	updaters.Wait()
	done.Store(true)
	callers.Wait()
	for name, b := range r.Breakers().All() {
		require.Equal(t, last, countFailuresToOpen(t, b), name)
		b.Reset()
	}
}

// An unresponsiveStore never responds.
type unresponsiveStore struct{}

func (unresponsiveStore) Get(ctx context.Context, _ string) ([]byte, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (s unresponsiveStore) CompareAndSwap(ctx context.Context, key string, _, _ []byte, _ time.Duration) (bool, error) {
	_, err := s.Get(ctx, key)
	return false, err
}

func TestUpdate_DisablesBreakersDespiteUnresponsiveStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		text := formatServices(100, func(int) string { return "{breaker: {store: frozen}}" })
		r, err := parseFile(t, text).Build(retryconfig.Options{Stores: map[string]retry.Store{"frozen": unresponsiveStore{}}})
		require.NoError(t, err)
		start := time.Now()
		updateRegistry(t, r, "enabled: false\n"+text)
		assert.Less(t, time.Since(start), time.Second)
		assert.Equal(t, retry.Disabled, r.Breaker("s99").Stats().Mode)
		time.Sleep(time.Hour) // for the exchanges with the store to time out
	})
}

func TestUpdate_EmitsStateOfEveryBreaker(t *testing.T) {
	states := map[string]retry.State{}
	r, err := parseFile(t, `services: {old: {}}`).Build(retryconfig.Options{OnEvent: func(_ context.Context, e retry.Event) {
		if e.Kind == retry.BreakerStarted {
			states[e.Name] = e.To
		}
	}})
	require.NoError(t, err)
	r.Breaker("old").SetMode(retry.ForceOpen)
	updateRegistry(t, r, `services: {old: {}, new: {}}`)
	assert.Equal(t, map[string]retry.State{"old": retry.Open, "new": retry.Closed}, states)
}

func TestBreaker_KeepsFieldSetBeforeFirstUse(t *testing.T) {
	b := loadRegistry(t, `services: {a: {}}`).Breaker("a")
	b.IsFailure = func(error) bool { return false }
	assert.Equal(t, 100, countFailuresToOpen(t, b))
}

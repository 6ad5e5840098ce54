package retry_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

var errBoom = errors.New("boom")

// TestMain seeds the property tests. To explore, pass -rapid.seed=0, which
// picks a seed at random, and a larger -rapid.checks.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "300")); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

// runInBubble runs a subtest on a fake clock.
func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// A fakeOp is an op that returns its errors in order and repeats the last. Its
// value is the number of the call.
type fakeOp struct {
	errs  []error
	takes time.Duration
	start time.Time
	calls []time.Duration // when each began
}

func newFakeOp(errs ...error) *fakeOp { return &fakeOp{errs: errs, start: time.Now()} }

func (s *fakeOp) op(context.Context) (int, error) {
	s.calls = append(s.calls, time.Since(s.start))
	time.Sleep(s.takes)
	return len(s.calls), s.errs[min(len(s.calls), len(s.errs))-1]
}

func (s *fakeOp) elapsed() time.Duration { return time.Since(s.start) }

// An eventRecorder collects events.
type eventRecorder struct {
	mu     sync.Mutex
	events []retry.Event
}

func (r *eventRecorder) hook(_ context.Context, e retry.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

func (r *eventRecorder) filterByKind(kind retry.EventKind) []retry.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(e retry.Event) bool { return e.Kind != kind })
}

func (r *eventRecorder) listStates() (states []retry.State) {
	for _, e := range r.filterByKind(retry.StateChanged) {
		states = append(states, e.To)
	}
	return states
}

func toDurations(values ...float64) (ds []time.Duration) {
	for _, v := range values {
		ds = append(ds, time.Duration(v*float64(sec)))
	}
	return ds
}

func collectDelays(s retry.Schedule, maxCount int) (ds []time.Duration) {
	for _, d := range s.Delays() {
		if ds = append(ds, d); len(ds) == maxCount {
			break
		}
	}
	return ds
}

// requireGaveUp checks why a run ended, and returns its parts.
func requireGaveUp(t *testing.T, err, reason error, attempts int) retry.Error {
	t.Helper()
	var e *retry.Error
	require.ErrorAs(t, err, &e)
	require.ErrorIs(t, e.Reason, reason)
	assert.Equal(t, attempts, e.Attempts, "attempts")
	return *e
}

func capturePanic(f func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	f()
	return ""
}

func newTimeoutContext(t *testing.T, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// callBreaker makes one call through b that ends with result, and returns its error.
func callBreaker(b *retry.Breaker, result error) error {
	return b.Guard(func(context.Context) error { return result })(context.Background())
}

func callBreakerTimes(b *retry.Breaker, n int, result error) {
	for range n {
		_ = callBreaker(b, result)
	}
}

func requirePermit(t *testing.T, b *retry.Breaker) *retry.Permit {
	t.Helper()
	p, err := b.Allow(t.Context())
	require.NoError(t, err)
	return &p
}

// newRejection returns the rejection of a breaker which stays open for this long.
func newRejection(cooldown time.Duration) error {
	b := &retry.Breaker{Trip: retry.Consecutive(1), Cooldown: retry.Constant(cooldown)}
	_ = callBreaker(b, errBoom)
	return callBreaker(b, nil)
}

// raceEnabled is true under the race detector.
var raceEnabled = func() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}()

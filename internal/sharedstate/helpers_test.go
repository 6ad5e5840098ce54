package sharedstate_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"log"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

// These tests run several instances through retry.Breaker, on a fake clock. Those in
// integration/stores run real processes against real servers.

const (
	ms  = time.Millisecond
	sec = time.Second
)

var (
	errBoom  = errors.New("boom")
	errStore = errors.New("store is down")
)

// TestMain seeds the property tests. To explore, pass -rapid.seed=0.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

type memoryStore struct {
	mu       sync.Mutex
	records  map[string][]byte
	ttl      time.Duration // of the latest write
	requests int
}

func (s *memoryStore) Get(_ context.Context, key string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests++
	return s.records[key], nil
}

func (s *memoryStore) CompareAndSwap(_ context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.requests++; !bytes.Equal(s.records[key], old) {
		return false, nil
	}
	if s.records == nil {
		s.records = map[string][]byte{}
	}
	s.records[key], s.ttl = record, ttl
	return true, nil
}

// editRecord replaces the record of the breaker "db", and returns the result.
func (s *memoryStore) editRecord(change func([]byte) []byte) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.records[sharedstate.Key("db")] = change(s.records[sharedstate.Key("db")])
	return s.records[sharedstate.Key("db")]
}

func (s *memoryStore) readRecord() []byte { return s.editRecord(bytes.Clone) }

// A faultyStore is one instance's faulty connection to a store.
type faultyStore struct {
	retry.Store
	isDown, isUnresponsive atomic.Bool
	swap                   func(send func() (bool, error)) (bool, error)
}

func (s *faultyStore) Get(ctx context.Context, key string) ([]byte, error) {
	if s.isUnresponsive.Load() {
		time.Sleep(5 * sec) // it ignores ctx
		return nil, errStore
	}
	if s.isDown.Load() {
		return nil, errStore
	}
	return s.Store.Get(ctx, key)
}

func (s *faultyStore) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	send := func() (bool, error) { return s.Store.CompareAndSwap(ctx, key, old, record, ttl) }
	if s.swap != nil {
		return s.swap(send)
	}
	return send()
}

func newInstance(store retry.Store, trip retry.Trip) *retry.Breaker {
	return &retry.Breaker{Name: "db", Trip: trip, Cooldown: retry.Steps(30*sec, time.Minute), Store: store}
}

func syncAll(t *testing.T, instances ...*retry.Breaker) {
	t.Helper()
	for _, b := range instances {
		require.NoError(t, b.Sync(t.Context()))
	}
}

var (
	fiveFailures  = retry.Consecutive(5)
	countOnlyTrip = retry.Failures(1e9, time.Hour)
)

func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func newTimeoutContext(t *testing.T, timeout time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

// callBreaker makes one call through b that returns result.
func callBreaker(b *retry.Breaker, result error) error {
	return b.Run(context.Background(), func(context.Context) error { return result })
}

func callBreakerTimes(b *retry.Breaker, count int, result error) {
	for range count {
		_ = callBreaker(b, result)
	}
}

func requirePermit(t *testing.T, b *retry.Breaker) *retry.Permit {
	t.Helper()
	permit, err := b.Allow(t.Context())
	require.NoError(t, err)
	return &permit
}

// recordStoreErrors sets the hook of each breaker, and returns a channel of the errors
// of their StoreFailed events.
func recordStoreErrors(breakers ...*retry.Breaker) <-chan error {
	storeErrors := make(chan error, 1000)
	for _, b := range breakers {
		b.OnEvent = func(_ context.Context, e retry.Event) {
			if e.Kind == retry.StoreFailed {
				storeErrors <- e.Err
			}
		}
	}
	return storeErrors
}

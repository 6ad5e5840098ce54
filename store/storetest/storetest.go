// Package storetest checks that a [retry.Store] meets its contract.
package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/retry/retry"
)

// Run tests a store. Each call of open must return another client of the same
// store, as another process would have. It uses keys of its own, and takes a
// few seconds of real time to see a record expire.
func Run(t *testing.T, open func() retry.Store) {
	t.Helper()
	for name, test := range map[string]func(*storeTest){
		"a swap needs the current record":    (*storeTest).testSwap,
		"records and keys are kept exactly":  (*storeTest).testExactBytes,
		"a record lasts for its ttl":         (*storeTest).testExpiry,
		"concurrent swaps lose nothing":      (*storeTest).testContention,
		"a finished context is an error":     (*storeTest).testCancellation,
		"breakers share their state with it": (*storeTest).testSharedBreakers,
	} {
		t.Run(name, func(t *testing.T) { test(&storeTest{t, open, strings.ToLower(rand.Text())}) })
	}
}

type storeTest struct {
	*testing.T
	open func() retry.Store
	key  string
}

func (s *storeTest) getRecord(key string) []byte {
	s.Helper()
	record, err := s.open().Get(s.Context(), key)
	if err != nil {
		s.Fatalf("Get(%q): %v", key, err)
	}
	return record
}

func (s *storeTest) expectRecord(key string, expected []byte) {
	s.Helper()
	if actual := s.getRecord(key); !bytes.Equal(actual, expected) || (actual == nil) != (expected == nil) {
		s.Errorf("Get(%q) = %.40q, expected %.40q", key, actual, expected)
	}
}

func (s *storeTest) expectSwap(key string, old, record []byte, ttl time.Duration, expected bool) {
	s.Helper()
	if actual, err := s.open().CompareAndSwap(s.Context(), key, old, record, ttl); actual != expected || err != nil {
		s.Errorf("CompareAndSwap(%q, %.40q, %.40q, %v) = %v, %v; expected %v, nil", key, old, record, ttl, actual, err, expected)
	}
}

var one, two, three = []byte("one"), []byte("two"), []byte("three")

func (s *storeTest) testSwap() {
	s.expectSwap(s.key, one, two, time.Hour, false)
	s.expectRecord(s.key, nil)
	s.expectSwap(s.key, nil, one, time.Hour, true)
	s.expectSwap(s.key, nil, two, time.Hour, false)
	s.expectSwap(s.key, three, two, time.Hour, false)
	s.expectRecord(s.key, one)
	s.expectSwap(s.key, one, two, time.Hour, true)
	s.expectRecord(s.key, two)
}

func (s *storeTest) testExactBytes() {
	longKey := s.key + strings.Repeat("_", 72-len(s.key))
	record := make([]byte, 8<<10)
	for i := range record {
		record[i] = byte(i)
	}
	s.expectSwap(longKey+"a", nil, record, time.Hour, true)
	s.expectSwap(longKey+"-", nil, record[:1], time.Hour, true)
	s.expectRecord(longKey+"a", record)
	s.expectRecord(longKey+"-", record[:1])
}

func (s *storeTest) testExpiry() {
	longTTLs := []time.Duration{time.Hour, 40 * 24 * time.Hour, 1<<63 - 1}
	for i, ttl := range longTTLs {
		key := s.key + strconv.Itoa(i)
		s.expectSwap(key, nil, one, 2*time.Second, true)
		s.expectSwap(key, one, two, ttl, true)
	}
	s.expectSwap(s.key+"brief", nil, one, time.Nanosecond, true)
	s.expectSwap(s.key, nil, one, time.Hour, true)
	s.expectSwap(s.key, one, two, 2*time.Second, true)
	for deadline := time.Now().Add(10 * time.Second); s.getRecord(s.key) != nil && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
	s.expectRecord(s.key, nil)
	s.expectRecord(s.key+"brief", nil)
	s.expectSwap(s.key, two, three, time.Hour, false)
	s.expectSwap(s.key, nil, three, time.Hour, true)
	for i := range longTTLs {
		s.expectRecord(s.key+strconv.Itoa(i), two)
	}
}

func (s *storeTest) testContention() {
	const clients, goroutines, swapsPerGoroutine = 3, 3, 20
	ctx, cancel := context.WithTimeout(s.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for range clients {
		store := s.open()
		for range goroutines {
			wg.Go(func() {
				if err := appendBytes(ctx, store, s.key, swapsPerGoroutine); err != nil {
					s.Error(err)
				}
			})
		}
	}
	wg.Wait()
	if actual, expected := len(s.getRecord(s.key)), clients*goroutines*swapsPerGoroutine; actual != expected {
		s.Errorf("%d swaps were reported, but %d took effect", expected, actual)
	}
}

// appendBytes adds n bytes to a record, one swap at a time.
func appendBytes(ctx context.Context, store retry.Store, key string, n int) error {
	for n > 0 {
		old, err := store.Get(ctx, key)
		if err != nil {
			return err
		}
		swapped, err := store.CompareAndSwap(ctx, key, old, append(bytes.Clone(old), 'x'), time.Hour)
		if err != nil {
			return err
		}
		if swapped {
			n--
		}
	}
	return nil
}

func (s *storeTest) testCancellation() {
	ctx, cancel := context.WithCancel(s.Context())
	cancel()
	if _, err := s.open().Get(ctx, s.key); !errors.Is(err, context.Canceled) {
		s.Errorf("Get returned %v, expected the context's error", err)
	}
	if _, err := s.open().CompareAndSwap(ctx, s.key, nil, one, time.Hour); !errors.Is(err, context.Canceled) {
		s.Errorf("CompareAndSwap returned %v, expected the context's error", err)
	}
	s.expectRecord(s.key, nil)
}

func (s *storeTest) testSharedBreakers() {
	syncBreaker := func(b *retry.Breaker) *retry.Breaker {
		if err := b.Sync(s.Context()); err != nil {
			s.Fatal(err)
		}
		return b
	}
	for _, name := range []string{"../x", "a b", "A", "a", strings.Repeat("é", 150), "https://example.com/a?b=c"} {
		newInstance := func() *retry.Breaker {
			return syncBreaker(&retry.Breaker{Name: name + s.key, Trip: retry.Consecutive(2), Store: s.open()})
		}
		for _, expected := range []retry.State{retry.Closed, retry.Open} {
			b := newInstance()
			_ = b.Run(s.Context(), func(context.Context) error { return errors.ErrUnsupported })
			syncBreaker(b)
			if actual := newInstance().State(); actual != expected {
				s.Errorf("breaker %q is %v, expected %v", name, actual, expected)
			}
		}
	}
}

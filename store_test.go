package retry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// A memoryStore is the smallest Store. A real program would use filestore,
// memcachestore or redisstore, which other processes can reach.
type memoryStore struct {
	mu      sync.Mutex
	records map[string]memoryRecord
}

type memoryRecord struct {
	data    []byte
	expires time.Time
}

func (s *memoryStore) Get(ctx context.Context, key string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.readRecord(key), ctx.Err()
}

func (s *memoryStore) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil || !bytes.Equal(s.readRecord(key), old) {
		return false, ctx.Err()
	}
	if s.records == nil {
		s.records = map[string]memoryRecord{}
	}
	s.records[key] = memoryRecord{bytes.Clone(record), time.Now().Add(ttl)}
	return true, nil
}

func (s *memoryStore) readRecord(key string) []byte {
	if r := s.records[key]; time.Now().Before(r.expires) {
		return bytes.Clone(r.data)
	}
	return nil
}

// Each run of a cron job has a new breaker, and the store remembers their failures.
func ExampleStore() {
	ctx := context.Background()
	store := new(memoryStore)
	upload := func(context.Context) error { return errors.New("connection refused") }

	for run := 1; run <= 3; run++ {
		backups := retry.Breaker{Name: "backups", Trip: retry.Consecutive(2), Cooldown: retry.Constant(time.Hour), Store: store}
		syncNow := func() {
			if err := backups.Sync(ctx); err != nil {
				log.Print(err)
			}
		}
		syncNow() // without this, the call would wait at most 100ms for the store
		err := backups.Run(ctx, upload)
		fmt.Println("run", run, "rejected:", errors.Is(err, retry.ErrOpen))
		syncNow()
	}
	// Output:
	// run 1 rejected: false
	// run 2 rejected: false
	// run 3 rejected: true
}

// The tests of several instances are in internal/sharedstate.

var (
	fiveFailures  = retry.Consecutive(5)
	countOnlyTrip = retry.Failures(1e9, time.Hour)
)

func newInstance(store retry.Store, trip retry.Trip) *retry.Breaker {
	return &retry.Breaker{Name: "db", Trip: trip, Cooldown: retry.Steps(30*sec, time.Minute), Store: store}
}

func requireSync(t *testing.T, b *retry.Breaker) {
	t.Helper()
	require.NoError(t, b.Sync(t.Context()))
}

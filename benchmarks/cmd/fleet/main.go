// Fleet measures shared breakers on the real stores: traffic, conflicts, and the
// time for an opening to reach every instance. The instances are breakers in this one
// process, each making 20 calls a second. It prints a Markdown table.
package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/benchmarks/speed"
)

const warmUp, steady = 3 * time.Second, 5 * time.Second

// The instances' trip is one that they never meet, so that only the store can open their breakers.
const failuresToOpen, neverOpens = 5, 1_000_000_000

var trips = []func(failures int) retry.Trip{
	retry.Consecutive,
	func(failures int) retry.Trip { return retry.Failures(failures, time.Minute) },
}

type meteredStore struct {
	retry.Store
	requests, swaps, conflicts, failures atomic.Int64
}

func (s *meteredStore) Get(ctx context.Context, key string) ([]byte, error) {
	s.requests.Add(1)
	return s.Store.Get(ctx, key)
}

func (s *meteredStore) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	s.requests.Add(1)
	s.swaps.Add(1)
	swapped, err := s.Store.CompareAndSwap(ctx, key, old, record, ttl)
	if !swapped {
		s.conflicts.Add(1)
	}
	return swapped, err
}

func (s *meteredStore) hook(_ context.Context, e retry.Event) {
	if e.Kind == retry.StoreFailed {
		s.failures.Add(1)
	}
}

func main() {
	scenario.Main(func(t *testing.T) {
		fmt.Println("| Store | Trip | Instances | Requests a second, each | Swaps that conflict | Failed syncs | Time to spread |\n|---|---|---|---|---|---|---|")
		for _, s := range speed.Stores {
			for _, trip := range trips {
				for _, size := range []int{10, 100, 1000} {
					t.Run("", func(t *testing.T) {
						fmt.Printf("| %s | %v | %d | %s |\n", s.Name, trip(failuresToOpen), size, measure(t.Context(), s.Start(t), trip, size))
					})
				}
			}
		}
	})
}

func measure(ctx context.Context, store retry.Store, trip func(failures int) retry.Trip, size int) string {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	m := &meteredStore{Store: store}
	join := func(failures int) *retry.Breaker {
		return &retry.Breaker{Name: "db", Trip: trip(failures), Cooldown: retry.Constant(time.Hour), Store: m, OnEvent: m.hook}
	}
	// An instance whose calls succeed doesn't adopt another's open state, so the service must really fail.
	var down atomic.Bool
	service := func(context.Context) error {
		if down.Load() {
			return errors.ErrUnsupported
		}
		return nil
	}
	var instances sync.WaitGroup
	for range size {
		instances.Go(func() {
			time.Sleep(rand.N(2 * time.Second))
			call := join(neverOpens).Guard(service)
			for ctx.Err() == nil {
				if err := call(ctx); errors.Is(err, retry.ErrOpen) {
					return
				}
				time.Sleep(50 * time.Millisecond)
			}
		})
	}
	time.Sleep(warmUp)
	for _, counter := range []*atomic.Int64{&m.requests, &m.swaps, &m.conflicts, &m.failures} {
		counter.Store(0)
	}
	time.Sleep(steady)
	traffic := fmt.Sprintf("%.1f | %d%% | %d", float64(m.requests.Load())/steady.Seconds()/float64(size),
		100*m.conflicts.Load()/max(m.swaps.Load(), 1), m.failures.Load())

	down.Store(true)
	opener, began := join(failuresToOpen), time.Now()
	for opener.State() == retry.Closed {
		_ = opener.Guard(service)(ctx)
	}
	instances.Wait()
	spread := time.Since(began)
	time.Sleep(1500 * time.Millisecond) // for the last batches, before the store goes
	return fmt.Sprintf("%s | %.1fs", traffic, spread.Seconds())
}

package speed

import (
	"context"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	distributed "gobreaker.invalid/distributed/v2"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/filestore"
	"github.com/retry/retry/store/memcachestore"
	"github.com/retry/retry/store/redisstore"
)

// Stores start a real store that lasts as long as the test.
var Stores = []struct {
	Name  string
	Start func(testing.TB) retry.Store
}{
	{"Redis", func(tb testing.TB) retry.Store {
		client := redis.NewClient(&redis.Options{Addr: testserver.Redis(tb).Addr})
		tb.Cleanup(func() { _ = client.Close() })
		return redisstore.New(client)
	}},
	{"memcached", func(tb testing.TB) retry.Store {
		client := memcache.New(testserver.Memcached(tb).Addr)
		client.MaxIdleConns = 20
		tb.Cleanup(func() { _ = client.Close() })
		return memcachestore.New(client)
	}},
	{"files", func(tb testing.TB) retry.Store { return filestore.New(tb.TempDir()) }},
}

//go:noinline
func newSharedContender(start func(testing.TB) retry.Store, trip retry.Trip, op retry.Op[int]) Contender {
	return newOurContender(func(b *testing.B) func() {
		breaker := &retry.Breaker{Name: "db", Trip: trip, Store: start(b)}
		b.Cleanup(func() { must(breaker.Sync(ctx)) }) // so that no batch is left to send
		newGuardContender := retry.Guard(breaker, op)
		mustSucceed(newGuardContender(ctx))
		return func() { mustSucceed(newGuardContender(ctx)) }
	})
}

//go:noinline
func newLocalContender(trip retry.Trip, op retry.Op[int]) Contender {
	newGuardContender := retry.Guard(&retry.Breaker{Trip: trip}, op)
	return newContender(Floor, newPlainJob(func() { mustSucceed(newGuardContender(ctx)) }))
}

//go:noinline
func gobreakerOnRedis(op retry.Op[int]) Contender {
	return newContender("gobreaker v2.1.0", func(b *testing.B) func() {
		store := distributed.NewRedisStore(testserver.Redis(b).Addr)
		b.Cleanup(store.Close)
		breaker, err := distributed.NewDistributedCircuitBreaker[int](store, distributed.Settings{Name: "db"})
		must(err)
		// Under contention some of its calls fail on the lock, which only flatters it.
		return func() { _, _ = breaker.Execute(func() (int, error) { return op(ctx) }) }
	})
}

func storeRows() []Row {
	onRedis := Stores[0].Start
	slow := func(context.Context) (int, error) { time.Sleep(5 * time.Millisecond); return 1, nil }
	rows := []Row{
		row("Shared on Redis, consecutive", newSharedContender(onRedis, retry.Trip{}, succeed), newLocalContender(retry.Trip{}, succeed), gobreakerOnRedis(succeed)),
		{"Shared on Redis, 5ms calls, four goroutines a core", []Contender{newSharedContender(onRedis, rateTrip, slow), newLocalContender(rateTrip, slow), gobreakerOnRedis(slow)}, 4},
	}
	for _, s := range Stores {
		rows = append(rows,
			row("Shared on "+s.Name+", rate", newSharedContender(s.Start, rateTrip, succeed), newLocalContender(rateTrip, succeed)),
			row("One-shot program on "+s.Name, newOurContender(func(b *testing.B) func() {
				store := s.Start(b)
				return func() {
					mustSucceed(retry.Guard(&retry.Breaker{Name: "db", Trip: rateTrip, Store: store}, succeed)(ctx))
				}
			})),
		)
	}
	return rows
}

package retry_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestGroup_KeepsOpenForcedAndRecentBreakers(t *testing.T) {
	const keys = 100_000
	g := retry.Group{New: func(key string) *retry.Breaker {
		return &retry.Breaker{Name: key, Trip: retry.Consecutive(1), Cooldown: retry.Constant(time.Hour)}
	}}
	open, forced, busy := g.Get("open"), g.Get("forced"), g.Get("busy")
	_ = callBreaker(open, errBoom)
	forced.SetMode(retry.Disabled)
	for i := range keys {
		g.Get(strconv.Itoa(i))
		if i%1000 == 0 {
			g.Get("busy")
		}
	}
	retained := maps.Collect(g.All())
	assert.LessOrEqual(t, len(retained), 10_000)
	assert.Same(t, open, retained["open"])
	assert.Same(t, forced, retained["forced"])
	assert.Same(t, busy, retained["busy"])
}

func TestGroup_IsBoundedInEveryState(t *testing.T) {
	disabled := func(key string) *retry.Breaker {
		b := newSensitiveBreaker(key)
		b.SetMode(retry.Disabled)
		return b
	}
	for name, build := range map[string]func(string) *retry.Breaker{"all open": newSensitiveBreaker, "all buildCount disabled": disabled} {
		g := retry.Group{New: build, MaxKeys: 3}
		for i := range 100 {
			_ = callBreaker(g.Get(strconv.Itoa(i)), errBoom)
		}
		assert.Len(t, maps.Collect(g.All()), 3, name)
	}
}

func TestGroup_EvictsStaleOpenBreakers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := retry.Group{MaxKeys: 100}
		for i := range 100 {
			callBreakerTimes(g.Get("failing"+strconv.Itoa(i)), 10, errBoom)
		}
		time.Sleep(time.Hour)
		for i := range 50 * 10 {
			_ = callBreaker(g.Get(strconv.Itoa(i%50)), errBoom)
		}
		assert.Equal(t, retry.Open, g.Get("0").State())
	})
}

func TestGroup_KeepsDependencies(t *testing.T) {
	g := retry.Group{MaxKeys: 10}
	g.New = func(key string) *retry.Breaker {
		if key == "orders" {
			return &retry.Breaker{DependsOn: []*retry.Breaker{g.Get("db")}}
		}
		return newSensitiveBreaker(key)
	}
	for i := range 100 {
		g.Get("orders")
		g.Get(strconv.Itoa(i))
	}
	g.Get("db").SetMode(retry.ForceOpen)
	assert.ErrorIs(t, callBreaker(g.Get("orders"), nil), retry.ErrOpen)
}

func TestGroup_NeverEvictsForcedBreaker(t *testing.T) {
	g := retry.Group{MaxKeys: 3}
	for i := range 50 {
		g.Get(strconv.Itoa(i)).SetMode(retry.ForceOpen)
	}
	for i := range 50 {
		assert.ErrorContains(t, callBreaker(g.Get(strconv.Itoa(i)), nil), `breaker "`+strconv.Itoa(i)+`" is open`)
	}
}

func TestGroup_BuildsEachBreakerOnce(t *testing.T) {
	var buildCount atomic.Int32
	var g retry.Group
	g.New = func(key string) *retry.Breaker {
		if buildCount.Add(1); key == "db" {
			return newSensitiveBreaker(key)
		}
		return &retry.Breaker{DependsOn: []*retry.Breaker{g.Get("db")}}
	}
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for i := range 500 {
				g.Get(strconv.Itoa(i))
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 501, buildCount.Load())
}

func TestBudgets_AreKeyedAndBounded(t *testing.T) {
	var budgets retry.Budgets
	first := budgets.Get("a")
	assert.Same(t, first, budgets.Get("a"))
	for i := range 11_000 {
		budgets.Get(strconv.Itoa(i))
	}
	assert.NotSame(t, first, budgets.Get("a"))
}

func TestGroup_NeverEvictsKeptKey(t *testing.T) {
	g := retry.Group{MaxKeys: 3, Keep: func(key string) bool { return key == "db" }}
	db := g.Get("db")
	for i := range 50 {
		g.Get(strconv.Itoa(i))
	}
	assert.Same(t, db, g.Get("db"))
}

func TestGroup_EmitsBreakerDropped(t *testing.T) {
	var recorder eventRecorder
	g := retry.Group{MaxKeys: 1}
	db := &retry.Breaker{Name: "db", OnEvent: func(ctx context.Context, e retry.Event) {
		assert.Same(t, e.Breaker, g.Get(e.Name), "a hook may look its breaker up")
		recorder.hook(ctx, e)
	}}
	g.New = func(key string) *retry.Breaker {
		return cmp.Or(map[string]*retry.Breaker{"db": db}[key], newSensitiveBreaker(key))
	}
	for range 2 {
		g.Get("db").Stats()
		g.Get("other")
	}
	started, dropped := retry.Event{Kind: retry.BreakerStarted, Name: "db", Breaker: db}, retry.Event{Kind: retry.BreakerDropped, Name: "db", Breaker: db}
	assert.Equal(t, []retry.Event{started, dropped, started, dropped}, recorder.events)
}

func TestGroup_EvictedUnusedBreakerEmitsNoStartedEvent(t *testing.T) {
	var recorder eventRecorder
	g := retry.Group{MaxKeys: 1, New: func(key string) *retry.Breaker { return &retry.Breaker{Name: key, OnEvent: recorder.hook} }}
	unused := g.Get("a")
	g.Get("b")
	_ = callBreaker(unused, nil)
	assert.Equal(t, []retry.Event{{Kind: retry.BreakerDropped, Name: "a", Breaker: unused}}, recorder.events)
}

// One shard's breaker opens, and the others stay closed.
func ExampleGroup() {
	shards := retry.Group{New: func(key string) *retry.Breaker {
		return &retry.Breaker{Name: key, Trip: retry.Consecutive(2)}
	}}
	for _, shard := range []string{"east", "east", "east", "west"} {
		err := shards.Get(shard).Run(context.Background(), func(context.Context) error {
			if shard == "east" {
				return errors.New("connection refused")
			}
			return nil
		})

		if open, ok := errors.AsType[*retry.OpenError](err); ok {
			fmt.Println(open.Name, "is open")
		} else {
			fmt.Println(shard, err)
		}
	}
	// Output:
	// east connection refused
	// east connection refused
	// east is open
	// west <nil>
}

func TestGroup_EvictsDependencyOnceUnused(t *testing.T) {
	g := retry.Group{MaxKeys: 3, Keep: func(key string) bool { return key == "orders" }}
	db := g.Get("db")
	for _, dependsOn := range [][]*retry.Breaker{{db}, nil} {
		g.Get("orders").Reconfigure(&retry.Breaker{DependsOn: dependsOn})
		for i := range 10 {
			g.Get(strconv.Itoa(i))
		}
		assert.Equal(t, dependsOn != nil, maps.Collect(g.All())["db"] == db)
	}
}

func TestGroup_NewKeyInspectsBoundedNumberOfBreakers(t *testing.T) {
	inspected := 0
	g := retry.Group{Keep: func(string) bool { inspected++; return false }}
	for i := range 11_000 {
		inspected = 0
		if g.Get(strconv.Itoa(i)); inspected > 200 {
			require.Failf(t, "too many breakers inspected", "%d for key %d", inspected, i)
		}
	}
	assert.Len(t, maps.Collect(g.All()), 10_000)
}

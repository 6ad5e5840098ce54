package lru_test

import (
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/lru"
)

// buildWithRank builds values that are their own rank.
func buildWithRank(rank int) func(string) *int { return func(string) *int { return &rank } }

func readRank(v *int) int { return *v }

func listKeys(table *lru.Table[int]) []string {
	return slices.Sorted(maps.Keys(maps.Collect(table.All())))
}

func TestTable_KeepsFirstValue(t *testing.T) {
	var table lru.Table[int]
	assert.Nil(t, table.Find("a"))
	first, _ := table.Add("a", 10, buildWithRank(1), nil)
	assert.Same(t, first, table.Find("a"))
	again, _ := table.Add("a", 10, buildWithRank(2), nil)
	assert.Same(t, first, again)
	assert.Zero(t, testing.AllocsPerRun(10, func() { table.Find("a") }))
}

func TestTable_EvictsLeastRecentlyUsed(t *testing.T) {
	var table lru.Table[int]
	for _, key := range []string{"a", "b", "c"} {
		table.Add(key, 3, buildWithRank(0), nil)
	}
	table.Find("a")
	table.Add("d", 3, buildWithRank(0), nil)
	assert.Equal(t, []string{"a", "c", "d"}, listKeys(&table))
}

func TestTable_EvictsLowestRankFirst(t *testing.T) {
	var table lru.Table[int]
	table.Add("old", 2, buildWithRank(1), readRank)
	table.Add("low", 2, buildWithRank(0), readRank)
	table.Add("new", 2, buildWithRank(0), readRank)
	assert.Equal(t, []string{"new", "old"}, listKeys(&table))
}

func TestTable_OnlyPinnedValuesExceedLimit(t *testing.T) {
	var table lru.Table[int]
	for _, key := range []string{"a", "b", "c"} {
		table.Add(key, 2, buildWithRank(lru.Pinned), readRank)
	}
	for i := range 10 {
		table.Add(strconv.Itoa(i), 2, buildWithRank(0), readRank)
	}
	assert.Equal(t, []string{"9", "a", "b", "c"}, listKeys(&table))
}

func TestTable_BuildsOnceAndAllowsReentry(t *testing.T) {
	var table lru.Table[int]
	var built atomic.Int32
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for i := range 100 {
				table.Add(strconv.Itoa(i), 1000, func(string) *int {
					built.Add(1)
					shared, _ := table.Add("shared", 1000, buildWithRank(0), nil)
					return shared
				}, nil)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 100, built.Load())
}

func TestTable_RetriesBuildAfterPanic(t *testing.T) {
	var table lru.Table[int]
	assert.Panics(t, func() { table.Add("a", 10, func(string) *int { panic("oops") }, nil) })
	assert.Empty(t, listKeys(&table))
	value, _ := table.Add("a", 10, buildWithRank(7), nil)
	assert.Equal(t, 7, *value)
}

func TestTable_InsertionRanksBoundedNumberOfValues(t *testing.T) {
	const limit = 20_000
	var table lru.Table[int]
	rankCalls := 0
	countRank := func(v *int) int { rankCalls++; return *v }
	for i := range limit {
		table.Add(strconv.Itoa(i), limit, buildWithRank(1), countRank)
	}
	for i := range 1000 {
		rankCalls = 0
		_, evicted := table.Add("new"+strconv.Itoa(i), limit, buildWithRank(0), countRank)
		require.Less(t, rankCalls, 200)
		require.Len(t, evicted, 1)
		require.True(t, i == 0 || *evicted[0] == 0, "insertion %d evicted rank 1 before rank 0", i)
	}
}

func TestTable_KeepsRecentlyUsedKeysWhenHeapIsStale(t *testing.T) {
	const limit, hotCount = 10_000, 5000
	var table lru.Table[int]
	for i := range limit + 300 {
		if i >= limit {
			for hot := range hotCount {
				if table.Find(strconv.Itoa(hot)) == nil {
					require.Failf(t, "a recently used key was evicted", "key %d at insertion %d", hot, i)
				}
			}
		}
		table.Add(strconv.Itoa(i), limit, buildWithRank(0), nil)
	}
	assert.Len(t, listKeys(&table), limit)
}

func TestTable_ShrinksAfterValuesAreUnpinned(t *testing.T) {
	var table lru.Table[int]
	for i := range 200 {
		table.Add("pinned"+strconv.Itoa(i), 10, buildWithRank(lru.Pinned), readRank)
	}
	for _, rank := range table.All() {
		*rank = 0
	}
	for i := range 500 {
		table.Add(strconv.Itoa(i), 10, buildWithRank(0), readRank)
	}
	assert.Equal(t, []string{"490", "491", "492", "493", "494", "495", "496", "497", "498", "499"}, listKeys(&table))
}

func BenchmarkTable_AddWithEviction(b *testing.B) {
	const limit = 100_000
	var table lru.Table[int]
	build, next := buildWithRank(0), 0
	for ; next < limit; next++ {
		table.Add(strconv.Itoa(next), limit, build, readRank)
	}
	for ; b.Loop(); next++ {
		table.Add(strconv.Itoa(next), limit, build, readRank)
	}
}

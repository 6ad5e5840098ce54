package retry_test

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sharedstate"
)

var singleTrips = rapid.SampledFrom([]retry.Trip{
	retry.Consecutive(3), retry.Failures(4, 10*sec), retry.Rate(0.5, 6, 10*sec), retry.Rate(0.7, 4, 10*sec).Fixed(),
	retry.RateOfLast(0.5, 8), retry.RateOfLast(0.25, 20),
})

func combineTrips(trips []retry.Trip) retry.Trip {
	combined := trips[0]
	for _, trip := range trips[1:] {
		combined = combined.Or(trip)
	}
	return combined
}

func TestOr_OpensWithFirstOfItsTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trips := rapid.SliceOfN(singleTrips, 2, 5).Draw(t, "trips")
		steps := rapid.SliceOfN(rapid.SampledFrom([]rune("sssf.")), 20, 60).Draw(t, "steps")
		shared := rapid.Bool().Draw(t, "shared")
		rapid.SyncTest(t, func(t *rapid.T) {
			combined := &retry.Breaker{Name: "db", Trip: combineTrips(trips)}
			if shared {
				combined.Store = new(memoryStore)
			}
			var parts []*retry.Breaker
			for _, trip := range trips {
				parts = append(parts, &retry.Breaker{Trip: trip})
			}
			for _, step := range steps {
				if step == '.' {
					time.Sleep(3 * sec)
					continue
				}
				for _, b := range append(parts, combined) {
					_ = callBreaker(b, map[rune]error{'f': errBoom}[step])
				}
				opened := slices.ContainsFunc(parts, func(b *retry.Breaker) bool { return b.State() == retry.Open })
				require.Equal(t, opened, combined.State() == retry.Open)
				if opened {
					return
				}
			}
		})
	})
}

func TestRateOfLast_CountsLastCalls(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{2, 7, 8, 100, 1024, 1025, 3000}).Draw(t, "size")
		b := &retry.Breaker{Trip: retry.RateOfLast(1, size)}
		var history []int // 1 for a failure
		for range 6 {
			successes := rapid.IntRange(1, size+1).Draw(t, "successes")
			failures := rapid.IntRange(0, min(size-1, 40)).Draw(t, "failures")
			callBreakerTimes(b, successes, nil)
			callBreakerTimes(b, failures, errBoom)
			history = slices.Concat(history, make([]int, successes), slices.Repeat([]int{1}, failures))

			actual := b.Stats()
			if size <= 1024 || len(history) <= size {
				require.Equal(t, min(size, len(history)), actual.Calls)
			} else {
				require.True(t, size <= actual.Calls && actual.Calls <= size+size/10+11, actual.Calls)
			}
			expected := 0
			for _, failed := range history[len(history)-actual.Calls:] {
				expected += failed
			}
			require.Equal(t, expected, actual.Failures)
		}
	})
}

func TestRateOfLast_LargeWindowHasSmallRecord(t *testing.T) {
	runInBubble(t, "shared", func(t *testing.T) {
		var store memoryStore
		b := newInstance(&store, retry.RateOfLast(0.5, math.MaxInt))
		callBreakerTimes(b, 1000, errBoom)
		requireSync(t, b)
		assert.Equal(t, 1000, b.Stats().Failures)
		assert.Less(t, len(store.readRecord(sharedstate.Key("db"))), 1024)
	})
}

func TestTrip_IsComparableAndRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trips := rapid.SliceOfN(singleTrips, 2, 6).Draw(t, "trips")
		trip := combineTrips(trips)
		require.Len(t, map[retry.Trip]bool{trip: true, trips[0].Or(combineTrips(trips[1:])): true, trip.Or(trip): true}, 1)
		var read retry.Trip
		require.NoError(t, read.UnmarshalText([]byte(trip.String())))
		require.Len(t, map[retry.Trip]bool{trip: true, read: true}, 1)
	})
	fixed := retry.Consecutive(5).Or(retry.Failures(3, sec)).Or(retry.RateOfLast(0.5, 100)).Fixed()
	assert.Equal(t, "Consecutive(5).Or(Failures(3, 1s).Fixed()).Or(RateOfLast(0.5, 100))", fixed.String())
}

func TestTrip_UnmarshalTextNamesError(t *testing.T) {
	nine := "Consecutive(1)"
	for _, n := range "23456789" {
		nine += ".Or(Consecutive(" + string(n) + "))"
	}
	for text, expected := range map[string]string{
		"RateOfLast(50, 100)":               "such as 0.5 for 50%",
		"RateOfLast(NaN, 100)":              "such as 0.5 for 50%",
		"RateOfLast(0.5, 0)":                "at least 1 call",
		"RateOfLast(0.5, 10).Fixed()":       "has no window of time",
		"Consecutive(5).Or(5)":              "Or needs a trip",
		"Consecutive(5).Or()":               "Or takes 1 argument",
		"Consecutive(5).Or(Consecutive(0))": "must be at least 1",
		nine:                                "at most 8 trips",
	} {
		assert.ErrorContains(t, new(retry.Trip).UnmarshalText([]byte(text)), expected, text)
	}
}

func TestTrip_OpensAtThreshold(t *testing.T) {
	for _, c := range []struct {
		trip     retry.Trip
		calls    string // f fails, s succeeds, and a dot lets 6s pass
		expected retry.State
	}{
		{retry.Trip{}, "fffffffff", retry.Closed},
		{retry.Trip{}, "ffffffffff", retry.Open},
		{retry.Consecutive(3), "ffsff", retry.Closed},
		{retry.Failures(3, 10*sec), "fsfs.f", retry.Open},
		{retry.Failures(3, 10*sec), "f.f.f", retry.Closed},
		{retry.Failures(3, 10*sec), "s.ff.f", retry.Open},
		{retry.Failures(3, 10*sec).Fixed(), "s.ff.f", retry.Closed},
		{retry.Rate(0.5, 3, 10*sec), "ffs", retry.Open},
		{retry.Rate(0.5, 10, 10*sec), "f", retry.Closed},
		{retry.Rate(0.3, 10, 10*sec), "fffsssssss", retry.Open},
		{retry.Rate(0.5, 3, 10*sec), "ssssss.ff.s", retry.Open},
		{retry.RateOfLast(0.5, 4), "fff", retry.Closed},
		{retry.RateOfLast(0.5, 4), "ffss", retry.Open},
		{retry.RateOfLast(0.5, 4), "fsssfsssf", retry.Closed},
		{retry.RateOfLast(0.5, 4), "ssssssf......ssf", retry.Open},
		{retry.Consecutive(3).Or(retry.Failures(4, 10*sec)), "fff", retry.Open},
		{retry.Consecutive(3).Or(retry.Failures(4, 10*sec)), "ffsff", retry.Open},
		{retry.Consecutive(3).Or(retry.Failures(4, 10*sec)), "ffs..ff", retry.Closed},
		{retry.Trip{}.Or(retry.RateOfLast(1, 20)), "ffffffffff", retry.Open},
	} {
		runInBubble(t, c.trip.String()+" "+c.calls, func(t *testing.T) {
			b := &retry.Breaker{Trip: c.trip}
			for _, step := range c.calls {
				if step == '.' {
					time.Sleep(6 * sec)
					continue
				}
				require.NotErrorIs(t, callBreaker(b, map[rune]error{'f': errBoom}[step]), retry.ErrOpen)
			}
			assert.Equal(t, c.expected, b.State())
		})
	}
}

func TestTrip_WindowSlidesOrResets(t *testing.T) {
	sliding := retry.Rate(1, 100, 15*sec)
	for trip, expected := range map[retry.Trip][]int{sliding.Fixed(): {1, 2, 3, 1, 2, 3}, sliding: {1, 2, 3, 4, 5, 4}} {
		runInBubble(t, trip.String(), func(t *testing.T) {
			b, start := &retry.Breaker{Trip: trip}, time.Now()
			var actual []int
			for _, at := range toDurations(0, 1, 5, 15, 16, 19.9) {
				time.Sleep(at - time.Since(start))
				require.NoError(t, callBreaker(b, nil))
				actual = append(actual, b.Stats().Calls)
			}
			assert.Equal(t, expected, actual)
		})
	}
}

// Open on a short outage, or when half of the last 100 calls have failed.
func ExampleTrip_Or() {
	fmt.Println(retry.Consecutive(5).Or(retry.RateOfLast(0.5, 100)))
	// Output: Consecutive(5).Or(RateOfLast(0.5, 100))
}

package balancing

import (
	"context"
	"database/sql"
	"flag"
	"math"
	"net/netip"
	"net/url"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry/internal/outcome"
)

var (
	success = outcome.Outcome{Class: outcome.Success, Health: outcome.Healthy}
	failure = outcome.Outcome{Class: outcome.Failure, Health: outcome.Unhealthy}
)

func newPool[E comparable](endpoints ...E) *Pool[E] {
	var p Pool[E]
	p.SetEndpoints(endpoints)
	return &p
}

func startAttempt[E comparable](t require.TestingT, p *Pool[E], history *History) *Attempt[E] {
	attempt, ok := p.Select(history)
	require.True(t, ok)
	return &attempt
}

func endAttempt[E comparable](p *Pool[E], attempt *Attempt[E], result outcome.Outcome) Transition {
	p.Release(attempt)
	transition, _ := p.Record(attempt, result)
	return transition
}

func TestPool_ProbeCooldownDoublesToMaximum(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := newPool("up", "down"), time.Now()
		var failureSeconds []int
		for time.Since(start) < 40*time.Second {
			attempt, result := startAttempt(t, p, nil), success
			if attempt.Endpoint() == "down" {
				failureSeconds, result = append(failureSeconds, int(time.Since(start).Seconds())), failure
			}
			endAttempt(p, attempt, result)
			time.Sleep(10 * time.Millisecond)
		}
		assert.Equal(t, []int{0, 0, 0, 1, 3, 7, 15, 27, 39}, failureSeconds)
	})
}

func TestPool_EarlierSuccessesNeitherInterruptNorReverseEjection(t *testing.T) {
	p := newPool("only")
	var slow []*Attempt[string]
	for range 100 {
		endAttempt(p, startAttempt(t, p, nil), success)
		slow = append(slow, startAttempt(t, p, nil))
	}
	for i := 0; !p.GetStats()[0].Ejected; i++ {
		require.Less(t, i, 6, "failures before ejection")
		endAttempt(p, startAttempt(t, p, nil), failure)
		assert.Equal(t, Unchanged, endAttempt(p, slow[i], success))
	}
	assert.Equal(t, Recovered, endAttempt(p, startAttempt(t, p, nil), success))
}

func TestPool_HungProbeBlocksOthersUntilProbeTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool("down")
		for range minFailuresToEject {
			endAttempt(p, startAttempt(t, p, nil), failure)
		}
		p.SetEndpoints([]string{"down", "up"})
		countProbes := func(duration time.Duration) int {
			for start := time.Now(); time.Since(start) < duration; time.Sleep(100 * time.Millisecond) {
				if attempt := startAttempt(t, p, nil); attempt.Endpoint() == "up" {
					endAttempt(p, attempt, success)
				}
			}
			return p.GetStats()[0].InFlight
		}
		assert.Equal(t, 1, countProbes(probeTimeout))
		assert.Equal(t, 2, countProbes(2*time.Second))
	})
}

func TestPool_HistoryOfAnotherPoolDoesNotMakeARetry(t *testing.T) {
	first, second := newPool(1, 2), newPool(1, 2)
	var history History
	startAttempt(t, first, &history)
	startAttempt(t, second, &history)
	assert.EqualValues(t, 1, second.selectionCount)

	second.ClearHistory(&history)
	require.Len(t, history.used, 1)
	assert.Same(t, &first.baseline, history.used[0].pool)
}

func TestPool_InvariantsHoldAfterAnyOperations(t *testing.T) {
	require.NoError(t, flag.Set("rapid.seed", "1"))
	rapid.Check(t, func(t *rapid.T) {
		var (
			p       Pool[int]
			history History
			running []*Attempt[int]
		)
		t.Repeat(map[string]func(*rapid.T){
			"set": func(t *rapid.T) { p.SetEndpoints(rapid.SliceOfN(rapid.IntRange(0, 4), 0, 6).Draw(t, "endpoints")) },
			"select": func(t *rapid.T) {
				hasUnused := slices.ContainsFunc(p.active, func(e *endpoint[int]) bool { return !slices.Contains(history.used, &e.state) })
				used := slices.Clone(history.used)
				attempt, ok := p.Select(&history)
				require.Equal(t, len(p.all) > 0, ok)
				if ok {
					require.Contains(t, p.all, attempt.endpoint)
					require.False(t, hasUnused && slices.Contains(used, &attempt.endpoint.state))
					running = append(running, &attempt)
				}
			},
			"end": func(t *rapid.T) {
				result := rapid.SampledFrom([]outcome.Outcome{failure, success, {}}).Draw(t, "result")
				for _, attempt := range running {
					endAttempt(&p, attempt, result)
				}
				running = nil
			},
			"": func(t *rapid.T) {
				activeCount := 0
				for _, e := range p.all {
					if !e.isEjected {
						require.Same(t, e, p.active[e.activeIndex])
						activeCount++
					}
					require.Equal(t, e.inFlight, e.load.current.count+e.load.previous.count)
				}
				require.Len(t, p.active, activeCount)
			},
		})
	})
}

func TestCompareCost_LoadOffsetsErrorRate(t *testing.T) {
	flaky := estimate{errorCount: 10, resultCount: 100, latencyWeight: 90}
	healthy := estimate{resultCount: 100, latencyWeight: 100}
	assert.Positive(t, compareCost(&flaky, &healthy, 0))

	healthy.loadCost = math.Log(4)
	assert.Negative(t, compareCost(&flaky, &healthy, 0))
}

func TestLoad_OldAttemptsStopCounting(t *testing.T) {
	// The clock of a synctest bubble is far below zero, where sums of start times overflow.
	for _, origin := range []time.Duration{0, math.MinInt64 / 4} {
		var l load
		for range 10 {
			l.add(origin)
		}
		l.add(origin + 12*time.Second)
		count, totalAge := l.measure(origin + 15*time.Second)
		assert.Equal(t, 11, count)
		assert.Equal(t, 153*time.Second, totalAge)

		count, _ = l.measure(origin + 21*time.Second)
		assert.Equal(t, 1, count)
		l.remove(origin)
		count, totalAge = l.measure(origin + 22*time.Second)
		assert.Equal(t, 1, count)
		assert.Equal(t, 10*time.Second, totalAge)
	}
}

func TestAverage_SampleAfterHorizonReplacesMean(t *testing.T) {
	var a average
	a.add(1, 0)
	a.add(3, 0)
	assert.InDelta(t, 2, a.mean, 1e-9)
	a.add(10, horizon)
	assert.InDelta(t, 10, a.mean, 1e-9)
}

func TestWithHistory_ReusesExistingHistory(t *testing.T) {
	assert.Nil(t, GetHistory(t.Context()))
	parent := WithHistory(t.Context())
	child, cancel := context.WithCancel(parent)
	defer cancel()
	assert.Same(t, GetHistory(parent), GetHistory(WithHistory(child)))
}

func TestAttempt_FormatEndpoint(t *testing.T) {
	type credentials struct{ user, password string }
	secretURL := url.URL{Scheme: "https", User: url.UserPassword("ann", "secret"), Host: "a.test", Path: "/v1", RawQuery: "key=secret"}
	for value, expected := range map[any]string{
		"10.0.0.1:443": "10.0.0.1:443",
		7:              "7",
		secretURL:      "https://a.test/v1",
		&secretURL:     "https://a.test/v1",

		netip.MustParseAddrPort("[::1]:80"):  "[::1]:80",
		"https://a.test#secret":              "https://a.test",
		"postgres://ann:se/c ret@db/app?x=1": "postgres://db/app",
		"ann:sec@ret@tcp(db:3306)/app":       "tcp(db:3306)/app",
		"postgres://ann:sec?ret@db/app":      "string#0",
		"host=db password=secret":            "string#0",
		"":                                   "string#0",
		credentials{"ann", "secret"}:         "balancing.credentials#0",
		new(sql.DB):                          "*sql.DB#0",
		(*url.URL)(nil):                      "<nil>",
		nil:                                  "<nil>#0",
	} {
		assert.Equal(t, expected, startAttempt(t, newPool(value), nil).FormatEndpoint())
	}
}

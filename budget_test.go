package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// recordAttempts makes count calls that end with err, with no retries.
func recordAttempts(b *retry.Budget, count int, err error) {
	for range count {
		_, _ = retry.Do(context.Background(), retry.Policy{Schedule: retry.Steps(), Budget: b}, newFakeOp(err).op)
	}
}

// The manual promises ten attempts within 20s, and users' tests assert that count.
func TestBudget_SingleCallMakesEveryDefaultAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 200 {
			work := newFakeOp(errBoom)
			_, _ = retry.Do(t.Context(), retry.Policy{}.ForService("db", new(retry.Budget)), work.op)
			require.Len(t, work.calls, 10, "the budget must not reduce the attempts of a call that is alone")
			require.LessOrEqual(t, work.elapsed(), 20*sec)
		}
	})
}

// newEmptyBudget returns a budget with no tokens.
func newEmptyBudget() *retry.Budget {
	b := new(retry.Budget)
	recordAttempts(b, 20, errBoom)
	return b
}

// newBudgetInOutage returns a budget that allows no retry, because first attempts
// keep failing until endOutage is called or the test ends.
func newBudgetInOutage(t *testing.T) (b *retry.Budget, endOutage func()) {
	t.Helper()
	b = newEmptyBudget()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for range retry.Constant(40 * ms).Attempts(ctx) {
			recordAttempts(b, 1, errBoom)
		}
	}()
	return b, cancel
}

// consumeTokens empties b, and returns how many retries it allowed with no wait.
func consumeTokens(t *testing.T, b *retry.Budget) int {
	t.Helper()
	work := newFakeOp(errBoom)
	_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(0), MaxElapsed: time.Microsecond, Budget: b}, work.op)
	require.ErrorIs(t, err, retry.ErrBudget)
	return len(work.calls) - 1
}

// A callSeries is calls that share a budget, under the clients' default policy.
type callSeries struct {
	callCount int
	interval  time.Duration // between their starts
}

// run passes op the number of each attempt, from 1.
func (w callSeries) run(t *testing.T, budget *retry.Budget, op func(attempt int) error) (successCount, attemptCount int) {
	t.Helper()
	policy := retry.Policy{}.ForService("service", budget)
	var successes, attempts atomic.Int32
	var callers sync.WaitGroup
	for range w.callCount {
		callers.Go(func() {
			attempt := 0
			err := retry.Run(t.Context(), policy, func(context.Context) error {
				attempts.Add(1)
				attempt++
				return op(attempt)
			})
			if err == nil {
				successes.Add(1)
			}
		})
		time.Sleep(w.interval)
	}
	callers.Wait()
	return int(successes.Load()), int(attempts.Load())
}

// newOutageOp returns an op that fails until outage has passed, and then succeeds after latency.
func newOutageOp(outage, latency time.Duration) func(int) error {
	recovery := time.Now().Add(outage)
	return func(int) error {
		if time.Now().Before(recovery) {
			time.Sleep(ms)
			return errBoom
		}
		time.Sleep(latency)
		return nil
	}
}

func TestBudget_EffectOfEachOutcome(t *testing.T) {
	for name, c := range map[string]struct {
		err            error
		expectedTokens int
	}{
		"a success earns":                {nil, 10},
		"progress earns":                 {retry.Progress(errBoom), 10},
		"a Permanent error earns":        {retry.Permanent(errBoom), 10},
		"a declined error earns":         {fs.ErrNotExist, 10},
		"a rejection is free":            {retry.ErrOpen, 5},
		"a failure costs":                {errBoom, 1},
		"a final throttling error costs": {retry.Permanent(retry.After(0, errBoom)), 1},
		"a timeout empties the bucket":   {context.DeadlineExceeded, 0},
	} {
		runInBubble(t, name, func(t *testing.T) {
			b := &retry.Budget{Burst: 10}
			recordAttempts(b, 5, errBoom)
			p := retry.Policy{Schedule: retry.Steps(), Budget: b, If: func(err error) bool { return !errors.Is(err, fs.ErrNotExist) }}
			for range 4 {
				_, _ = retry.Do(t.Context(), p, newFakeOp(c.err).op)
			}
			assert.Equal(t, c.expectedTokens, consumeTokens(t, b))
		})
	}
}

func TestBudget_RetryThatEndsInErrorResponseEarnsTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Steps(0), Budget: new(retry.Budget), If: func(err error) bool { return errors.Is(err, errBoom) }}
		for range 1000 {
			work := newFakeOp(errBoom, fs.ErrNotExist)
			_, err := retry.Do(t.Context(), p, work.op)
			require.Same(t, fs.ErrNotExist, err)
			require.Zero(t, work.elapsed())
		}
	})
}

func TestBudget_Fields(t *testing.T) {
	runInBubble(t, "Burst is the retries of a full bucket", func(t *testing.T) {
		assert.Equal(t, 3, consumeTokens(t, new(retry.Budget)))
		assert.Equal(t, 10, consumeTokens(t, &retry.Budget{Burst: 10}))
	})
	runInBubble(t, "Ratio is the retries for each success", func(t *testing.T) {
		b := &retry.Budget{Ratio: 0.25}
		recordAttempts(b, 3, errBoom)
		recordAttempts(b, 8, nil)
		assert.Equal(t, 2, consumeTokens(t, b))
	})
	runInBubble(t, "Reconfigure keeps what was spent", func(t *testing.T) {
		var b retry.Budget
		recordAttempts(&b, 4, errBoom)
		b.Reconfigure(&retry.Budget{Burst: 20})
		assert.Equal(t, 16, consumeTokens(t, &b))
	})
	runInBubble(t, "a new PerSecond reaches a retry that is waiting", func(t *testing.T) {
		b, _ := newBudgetInOutage(t)
		time.AfterFunc(time.Minute, func() { b.Reconfigure(&retry.Budget{PerSecond: 1}) })
		work := newFakeOp(errBoom, errBoom, nil)
		_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(0), Budget: b}, work.op)
		require.NoError(t, err)
		assert.Equal(t, toDurations(0, 60, 61), work.calls)
	})
}

func TestBudget_RunWaitsAsLongAsItCouldHaveRetried(t *testing.T) {
	for name, c := range map[string]struct {
		policy             retry.Policy
		deadline, expected time.Duration
	}{
		"until MaxElapsed":              {retry.Policy{MaxElapsed: time.Minute}, 0, time.Minute},
		"until just before a deadline":  {retry.Policy{}, time.Minute, 59 * sec},
		"for the rest of the schedule":  {retry.Policy{Schedule: retry.Steps(sec, 2*sec, 4*sec)}, 0, 7 * sec},
		"for the rest of a long one":    {retry.Policy{Schedule: retry.Constant(100 * ms).Limit(500)}, 0, 50 * sec},
		"for a second at least":         {retry.Policy{Schedule: retry.Constant(10 * ms).Limit(1)}, 0, sec + 10*ms},
		"for a client's 20s":            {retry.Policy{}.ForService("", nil), 0, 20 * sec},
		"never past a short MaxElapsed": {retry.Policy{MaxElapsed: 500 * ms}, 0, 500 * ms},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			c.policy.Budget, _ = newBudgetInOutage(t)
			c.policy.OnEvent = events.hook
			ctx := t.Context()
			if c.deadline > 0 {
				ctx = newTimeoutContext(t, c.deadline)
			}
			work := newFakeOp(retry.After(0, errBoom))
			_, err := retry.Do(ctx, c.policy, work.op)
			requireGaveUp(t, err, retry.ErrBudget, 1)
			assert.InDelta(t, c.expected, work.elapsed(), float64(ms))
			assert.Equal(t, work.elapsed(), events.filterByKind(retry.Retrying)[0].Delay+events.filterByKind(retry.BudgetWaited)[0].Delay)
		})
	}
	runInBubble(t, "cancellation ends the wait", func(t *testing.T) {
		b, _ := newBudgetInOutage(t)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Minute, cancel)
		_, err := retry.Do(ctx, retry.Policy{Schedule: retry.Constant(sec), Budget: b}, newFakeOp(errBoom).op)
		requireGaveUp(t, err, context.Canceled, 1)
	})
}

func TestBudget_SingleCallRetriesWithNoTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		work := newFakeOp(errBoom)
		_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Exponential(2).From(sec).Cap(5 * sec).Limit(6), Budget: newEmptyBudget()}, work.op)
		requireGaveUp(t, err, retry.ErrExhausted, 7)
		assert.Equal(t, toDurations(0, 1, 3, 7, 12, 17, 22), work.calls)
	})
}

func TestBudget_SingleCallRetriesUntilItsTimeLimit(t *testing.T) {
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			work := newFakeOp(errBoom)
			_, err := retry.Do(t.Context(), retry.Policy{}.ForService("service", new(retry.Budget)), work.op)
			require.ErrorIs(t, err, retry.ErrExhausted)
			assert.InDelta(t, 19, work.elapsed().Seconds(), 1)
		})
	}
}

func TestBudget_CallThatAlwaysFailsDoesNotStarveOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Constant(0), Budget: new(retry.Budget)}
		go func() { _, _ = retry.Do(t.Context(), p, newFakeOp(errBoom).op) }()
		time.Sleep(time.Hour)
		limited := p
		limited.MaxElapsed = 20 * sec
		_, err := retry.Do(t.Context(), limited, newFakeOp(errBoom, nil).op)
		require.NoError(t, err)
	})
}

func TestBudget_FailingEndpointDoesNotDelayOtherRetries(t *testing.T) {
	for _, c := range []struct {
		interval       time.Duration
		failingPercent int
	}{{10 * ms, 15}, {50 * ms, 15}, {200 * ms, 15}, {20 * ms, 5}, {20 * ms, 20}, {20 * ms, 25}, {10 * ms, 25}} {
		runInBubble(t, fmt.Sprint(c), func(t *testing.T) {
			policy := retry.Policy{}.ForService("service", new(retry.Budget))
			var callers sync.WaitGroup
			for i := range int(30 * sec / c.interval) {
				callers.Go(func() {
					work := newFakeOp(nil)
					needsOneRetry := i%20 == 11
					if needsOneRetry {
						work = newFakeOp(errBoom, nil)
					} else if i*c.failingPercent%100 < c.failingPercent {
						work = newFakeOp(errBoom)
					}
					_, err := retry.Do(t.Context(), policy, func(ctx context.Context) (int, error) {
						time.Sleep(20 * ms)
						return work.op(ctx)
					})
					if needsOneRetry {
						assert.Less(t, work.elapsed(), sec)
						assert.NoError(t, err)
					}
				})
				time.Sleep(c.interval)
			}
			callers.Wait()
		})
	}
}

func TestBudget_HighRateWithFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callCount = 6000
		var attemptIndex atomic.Int32
		successCount, _ := callSeries{callCount, sec / 20_000}.run(t, new(retry.Budget), func(int) error {
			time.Sleep(20 * ms)
			if attemptIndex.Add(1)%10 < 3 {
				return errBoom
			}
			return nil
		})
		assert.InDelta(t, callCount, successCount, 3)
	})
}

func TestBudget_BatchSucceedsBesideHealthChecks(t *testing.T) {
	for _, outage := range []time.Duration{1500 * ms, 8 * sec} {
		for _, latency := range []time.Duration{5 * ms, 50 * ms, 150 * ms, 300 * ms, 450 * ms, 700 * ms, 1200 * ms, 3 * sec} {
			runInBubble(t, fmt.Sprint("outage ", outage, ", latency ", latency), func(t *testing.T) {
				const warmUp = 100*sec + 300*ms
				budget, start := new(retry.Budget), time.Now()
				var healthChecks sync.WaitGroup
				defer healthChecks.Wait()
				healthChecks.Go(func() {
					callSeries{130, sec}.run(t, budget, func(int) error {
						time.Sleep(5 * ms)
						if elapsed := time.Since(start); elapsed >= warmUp && elapsed < warmUp+outage {
							return errBoom
						}
						return nil
					})
				})
				time.Sleep(warmUp)
				successCount, _ := callSeries{callCount: 500}.run(t, budget, newOutageOp(outage, latency))
				assert.Equal(t, 500, successCount)
			})
		}
	}
}

func TestBudget_TimeoutShorterThanBaseline(t *testing.T) {
	// newWarmBudget returns a budget whose baseline latency is 200ms.
	newWarmBudget := func(t *testing.T) *retry.Budget {
		t.Helper()
		b := new(retry.Budget)
		callSeries{10, 200 * ms}.run(t, b, newOutageOp(0, 200*ms))
		return b
	}
	timeOut := func(int) error {
		time.Sleep(50 * ms)
		return context.DeadlineExceeded
	}
	runInBubble(t, "a first attempt costs nothing", func(t *testing.T) {
		b := newWarmBudget(t)
		for range 100 {
			_ = retry.Run(t.Context(), retry.Policy{Schedule: retry.Steps(), Budget: b}, func(context.Context) error { return timeOut(1) })
		}
		assert.Equal(t, 3, consumeTokens(t, b))
	})
	runInBubble(t, "retries are still limited", func(t *testing.T) {
		_, attemptCount := callSeries{1000, 20 * ms}.run(t, newWarmBudget(t), timeOut)
		assert.Less(t, attemptCount, 1200)
	})
}

func TestBudget_AtMostTenThousandCallsWait(t *testing.T) {
	if raceEnabled {
		t.Skip("the race detector allows too few goroutines")
	}
	for name, failure := range map[string]error{"for a token": errBoom, "in a delay": retry.After(time.Minute, errBoom)} {
		runInBubble(t, name, func(t *testing.T) {
			b, endOutage := newBudgetInOutage(t)
			var successCount atomic.Int32
			var callers sync.WaitGroup
			for range 10_005 {
				callers.Go(func() {
					if _, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(ms), Budget: b}, newFakeOp(failure, nil).op); err == nil {
						successCount.Add(1)
					}
				})
			}
			time.Sleep(10 * sec)

			limited := retry.Policy{MaxElapsed: time.Hour, Budget: b}
			work := newFakeOp(failure)
			_, err := retry.Do(t.Context(), limited, work.op)
			requireGaveUp(t, err, retry.ErrBudget, 1)
			assert.Zero(t, work.elapsed())

			endOutage()
			callers.Wait()
			assert.EqualValues(t, 10_005, successCount.Load(), "a run with no limits never gives up")
			_, err = retry.Do(t.Context(), limited, newFakeOp(failure, nil).op)
			require.NoError(t, err, "the calls no longer count")
		})
	}
}

func TestBudget_LongCallsThatFailTogetherAreAllRetried(t *testing.T) {
	for _, c := range []callSeries{{12, 0}, {300, 0}, {12, 3 * sec}, {16, 2 * sec}, {100, 300 * ms}} {
		for _, lastCallDuration := range []time.Duration{100 * ms, 5 * sec, 40 * sec} {
			for _, failureInterval := range []time.Duration{0, 3 * ms} {
				t.Run(fmt.Sprint(c, lastCallDuration, failureInterval), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						failureTime := time.Now().Add(time.Duration(c.callCount-1)*c.interval + lastCallDuration)
						var failureCount atomic.Int64
						successCount, attemptCount := c.run(t, new(retry.Budget), func(attempt int) error {
							if attempt > 1 {
								time.Sleep(time.Minute)
								return nil
							}
							time.Sleep(time.Until(failureTime) + time.Duration(failureCount.Add(1))*failureInterval)
							return errBoom
						})
						assert.Equal(t, c.callCount, successCount)
						assert.Equal(t, 2*c.callCount, attemptCount)
					})
				})
			}
		}
	}
}

func TestBudget_LongCallsSurviveTheRestartThatInterruptsThem(t *testing.T) {
	for _, duration := range toDurations(15, 30, 300) {
		for _, outage := range toDurations(1, 3, 8) {
			runInBubble(t, fmt.Sprint(duration, outage), func(t *testing.T) {
				outageEnd := time.Now().Add(duration + outage)
				successCount, _ := callSeries{callCount: 100}.run(t, new(retry.Budget), func(attempt int) error {
					if attempt > 1 && time.Now().Before(outageEnd) {
						return errBoom
					}
					time.Sleep(duration)
					if attempt == 1 {
						return errBoom
					}
					return nil
				})
				assert.GreaterOrEqual(t, successCount, 90, "only a call whose one retry was a probe may fail")
			})
		}
	}
}

func TestBudget_SlowCallsWithRetryAfterAreAllRetried(t *testing.T) {
	for _, c := range []callSeries{{20, 0}, {300, 0}, {50, 100 * ms}, {20, sec}} {
		for _, retryAfter := range []time.Duration{5 * sec, 30 * sec, 60 * sec} {
			for _, latency := range []time.Duration{100 * ms, sec, 10 * sec} {
				t.Run(fmt.Sprint(c, retryAfter, latency), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						recovery := time.Now().Add(retryAfter)
						successCount, _ := c.run(t, new(retry.Budget), func(int) error {
							if remaining := time.Until(recovery); remaining > 0 {
								return retry.After(remaining, errBoom)
							}
							time.Sleep(latency)
							return nil
						})
						assert.Equal(t, c.callCount, successCount)
					})
				})
			}
		}
	}
}

func TestBudget_SlowFailureDisablesTokenBypass(t *testing.T) {
	for name, c := range map[string]struct {
		err                error
		maxAttemptsPerCall float64
	}{
		"failures": {errBoom, 2.1},
		"timeouts": {context.DeadlineExceeded, 1.1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				_, attemptCount := callSeries{callCount: 200}.run(t, new(retry.Budget), func(int) error {
					time.Sleep(3 * sec)
					return c.err
				})
				assert.Less(t, float64(attemptCount)/200, c.maxAttemptsPerCall)
			})
		})
	}
}

// On a real clock, the last calls of a batch start after the first have failed.
func TestBudget_StaggeredBatchProbesAsOftenAsASimultaneousOne(t *testing.T) {
	for outage := sec; outage <= 14*sec; outage += sec / 2 {
		runInBubble(t, outage.String(), func(t *testing.T) {
			p, start := retry.Policy{}.ForService("db", new(retry.Budget)), time.Now()
			op := func(context.Context) error {
				time.Sleep(5 * ms)
				if time.Since(start) < outage {
					return errBoom
				}
				return nil
			}
			var calls sync.WaitGroup
			for range 100 {
				calls.Go(func() { assert.NoError(t, retry.Run(t.Context(), p, op)) })
				time.Sleep(ms)
			}
			calls.Wait()
		})
	}
}

package retry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func ExampleBalancer() {
	var replicas retry.Balancer[string]
	replicas.SetEndpoints("replica-a", "replica-b")
	fetchUser := func(_ context.Context, replica string) (string, error) {
		if replica == "replica-a" {
			return "", errors.New("connection refused")
		}
		return "Ann, from " + replica, nil
	}

	// A retry never goes to the replica that has just failed.
	policy := retry.Policy{Schedule: retry.Constant(time.Millisecond).Limit(1)}
	fmt.Println(retry.Do(context.Background(), policy, replicas.RouteOp(fetchUser)))
	// Output: Ann, from replica-b <nil>
}

var errReplicaNotFound = errors.New("not found")

// A replicaSet is a Balancer over the endpoints 0 to n-1, with the events that it sent.
type replicaSet struct {
	retry.Balancer[int]
	ejectedCount, recoveredCount atomic.Int64
}

func newReplicaSet(endpointCount int) *replicaSet {
	r := new(replicaSet)
	r.OnEvent = func(_ context.Context, e retry.Event) {
		if e.Kind == retry.EndpointEjected {
			r.ejectedCount.Add(1)
		} else {
			r.recoveredCount.Add(1)
		}
	}
	r.setCount(endpointCount)
	return r
}

func (r *replicaSet) setCount(endpointCount int) {
	endpoints := make([]int, endpointCount)
	for i := range endpoints {
		endpoints[i] = i
	}
	r.SetEndpoints(endpoints...)
}

// routeTo returns an Op whose endpoints respond as respond says, and which returns the endpoint.
func (r *replicaSet) routeTo(respond func(endpoint int) (time.Duration, error)) retry.Op[int] {
	return r.RouteOp(func(ctx context.Context, endpoint int) (int, error) {
		latency, err := respond(endpoint)
		select {
		case <-time.After(latency):
			return endpoint, err
		case <-ctx.Done():
			return endpoint, ctx.Err()
		}
	})
}

// measureShares returns each endpoint's share of the attempts that start during run,
// as a multiple of an equal share.
func (r *replicaSet) measureShares(run func()) (shares []float64) {
	before, total := r.Stats(), 0.0
	run()
	for i, after := range r.Stats() {
		shares = append(shares, float64(after.Attempts-before[i].Attempts))
		total += shares[i]
	}
	for i := range shares {
		shares[i] *= float64(len(shares)) / total
	}
	return shares
}

// startTraffic calls op at a constant rate until the test ends.
func startTraffic(t *testing.T, callsPerSecond int, op retry.Op[int]) {
	var calls sync.WaitGroup
	t.Cleanup(calls.Wait)
	calls.Go(func() {
		for ctx := t.Context(); ctx.Err() == nil; time.Sleep(time.Second / time.Duration(callsPerSecond)) {
			calls.Go(func() { _, _ = op(ctx) })
		}
	})
}

func sleepFor(d time.Duration) func() { return func() { time.Sleep(d) } }

func sampleLogNormal(median time.Duration, sigma float64) time.Duration {
	return time.Duration(float64(median) * math.Exp(sigma*rand.NormFloat64()))
}

func TestBalancer_EqualEndpointsGetEqualShares(t *testing.T) {
	for _, sigma := range []float64{0, 0.3, 1} {
		respond := func(int) (time.Duration, error) { return sampleLogNormal(20*time.Millisecond, sigma), nil }
		runInBubble(t, fmt.Sprint("sequential, sigma ", sigma), func(t *testing.T) {
			replicas := newReplicaSet(3)
			op := replicas.routeTo(respond)
			shares := replicas.measureShares(func() {
				for range 3000 {
					_, _ = op(t.Context())
				}
			})
			assert.InEpsilon(t, slices.Min(shares), slices.Max(shares), 0.1)
		})
		runInBubble(t, fmt.Sprint("concurrent, sigma ", sigma), func(t *testing.T) {
			replicas := newReplicaSet(3)
			startTraffic(t, 200, replicas.routeTo(respond))
			assert.InDeltaSlice(t, []float64{1, 1, 1}, replicas.measureShares(sleepFor(time.Minute)), 0.1)
		})
	}
}

func TestBalancer_PeriodicWorkloadGetsEqualShares(t *testing.T) {
	for _, endpointCount := range []int{2, 4} {
		runInBubble(t, fmt.Sprint(endpointCount), func(t *testing.T) {
			replicas, callCount := newReplicaSet(endpointCount), 0
			op := replicas.routeTo(func(int) (time.Duration, error) {
				if callCount++; callCount%endpointCount == 0 {
					return 500 * time.Millisecond, nil
				}
				return 5 * time.Millisecond, nil
			})
			shares := replicas.measureShares(func() {
				for range 4000 {
					_, _ = op(t.Context())
				}
			})
			assert.InEpsilon(t, slices.Min(shares), slices.Max(shares), 0.1)
		})
	}
}

func TestBalancer_UnhealthyEndpointLosesAndRegainsShare(t *testing.T) {
	const latency = 100 * time.Millisecond
	for name, fault := range map[string]struct {
		latency   time.Duration
		err       error
		isEjected bool
	}{
		"fast failure":   {0, errBoom, true},
		"slow failure":   {time.Second, errBoom, true},
		"error response": {0, retry.Permanent(errBoom), false},
		"open breaker":   {0, retry.ErrOpen, false},
		"slow":           {5 * latency, nil, false},
		"very slow":      {100 * latency, nil, false},
		"unresponsive":   {time.Hour, nil, false},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var isFaulty atomic.Bool
			replicas := newReplicaSet(3)
			startTraffic(t, 100, replicas.routeTo(func(endpoint int) (time.Duration, error) {
				if endpoint == 0 && isFaulty.Load() {
					return fault.latency, fault.err
				}
				return sampleLogNormal(latency, 0.1), nil
			}))
			time.Sleep(5 * time.Second)
			isFaulty.Store(true)
			assert.Less(t, replicas.measureShares(sleepFor(40 * time.Second))[0], 0.15)
			assert.Equal(t, fault.isEjected, replicas.Stats()[0].Ejected)

			isFaulty.Store(false)
			for range 30 {
				assert.Less(t, replicas.measureShares(sleepFor(time.Second))[0], 1.35)
			}
			assert.InDelta(t, 1, replicas.measureShares(sleepFor(5 * time.Second))[0], 0.1)
			assert.Equal(t, replicas.ejectedCount.Load(), replicas.recoveredCount.Load())
		})
	}
}

func TestBalancer_SlowEndpointRegainsShareOfSequentialCaller(t *testing.T) {
	for _, latency := range []time.Duration{5 * time.Millisecond, 50 * time.Millisecond} {
		for _, factor := range []time.Duration{2, 10, 100} {
			runInBubble(t, fmt.Sprintf("%v times %d", latency, factor), func(t *testing.T) {
				replicas := newReplicaSet(2)
				measureShare := func(duration, factor time.Duration) float64 {
					op := replicas.routeTo(func(endpoint int) (time.Duration, error) {
						return sampleLogNormal(latency*[]time.Duration{factor, 1}[endpoint], 0.1), nil
					})
					return replicas.measureShares(func() {
						for start := time.Now(); time.Since(start) < duration; {
							_, _ = op(t.Context())
						}
					})[0]
				}
				measureShare(2*time.Second, 1)
				assert.Less(t, measureShare(30*time.Second, factor), 0.5)
				measureShare(25*time.Second, 1)
				assert.InDelta(t, 1, measureShare(5*time.Second, 1), 0.1)
			})
		}
	}
}

func TestBalancer_OldTimeoutsDoNotEjectRecoveredEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas, start := newReplicaSet(2), time.Now()
		startTraffic(t, 100, replicas.routeTo(func(endpoint int) (time.Duration, error) {
			if endpoint == 0 && time.Since(start) < time.Second {
				return 40 * time.Second, context.DeadlineExceeded
			}
			return 500 * time.Millisecond, nil
		}))
		time.Sleep(45 * time.Second)
		assert.Greater(t, replicas.Stats()[0].Failures, uint64(10))
		assert.Zero(t, replicas.ejectedCount.Load())
	})
}

func TestBalancer_LateSuccessesDoNotDelayRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas, start := newReplicaSet(2), time.Now()
		startTraffic(t, 10, replicas.routeTo(func(endpoint int) (time.Duration, error) {
			if endpoint == 0 && time.Since(start) < time.Second {
				return time.Minute, nil
			}
			return 50 * time.Millisecond, nil
		}))
		time.Sleep(time.Minute + time.Second)
		assert.InDelta(t, 50*time.Millisecond, replicas.Stats()[0].Latency, float64(time.Millisecond))
		assert.InDelta(t, 1, replicas.measureShares(sleepFor(5 * time.Second))[0], 0.1)
	})
}

func TestBalancer_NewEndpointStartsSlowly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(4)
		startTraffic(t, 500, replicas.routeTo(func(int) (time.Duration, error) { return 2 * time.Second, nil }))
		time.Sleep(3 * time.Second)
		replicas.setCount(5)
		assert.Less(t, replicas.measureShares(sleepFor(time.Second))[4], 0.5)
		for range 14 {
			assert.Less(t, replicas.measureShares(sleepFor(time.Second))[4], 1.35)
		}
		assert.InDelta(t, 1, replicas.measureShares(sleepFor(4 * time.Second))[4], 0.1)
	})
}

func TestBalancer_PartlyFailingEndpointAttractsNoTraffic(t *testing.T) {
	for _, errorRate := range []float64{0.05, 0.2, 0.5} {
		runInBubble(t, fmt.Sprint(errorRate), func(t *testing.T) {
			replicas := newReplicaSet(2)
			startTraffic(t, 100, replicas.routeTo(func(endpoint int) (time.Duration, error) {
				if endpoint == 0 && rand.Float64() < errorRate {
					return 0, errBoom
				}
				return 500 * time.Millisecond, nil
			}))
			assert.Less(t, replicas.measureShares(sleepFor(time.Minute))[0], 1.0)
		})
	}
}

func TestBalancer_RareCallsAvoidEndpointThatReturnsErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(2)
		op := replicas.routeTo(func(endpoint int) (time.Duration, error) {
			return time.Minute, []error{retry.Permanent(errBoom), nil}[endpoint]
		})
		shares := replicas.measureShares(func() {
			for range 500 {
				_, _ = op(t.Context())
				time.Sleep(time.Minute)
			}
		})
		assert.Less(t, shares[0], 0.5)
	})
}

func TestBalancer_FailuresOnEveryEndpointRarelyEject(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(3)
		startTraffic(t, 200, replicas.routeTo(func(int) (time.Duration, error) {
			if rand.Float64() < 0.3 {
				return time.Millisecond, errBoom
			}
			return 20 * time.Millisecond, nil
		}))
		time.Sleep(15 * time.Second)
		ejectedCount := replicas.ejectedCount.Load()
		assert.InDeltaSlice(t, []float64{1, 1, 1}, replicas.measureShares(sleepFor(time.Minute)), 0.25)
		assert.LessOrEqual(t, replicas.ejectedCount.Load()-ejectedCount, int64(3))
	})
}

func TestBalancer_SendsWhenEveryEndpointIsEjected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas, err := newReplicaSet(2), errBoom
		op := replicas.routeTo(func(int) (time.Duration, error) { return 0, err })
		for range 50 {
			_, opErr := op(t.Context())
			require.ErrorIs(t, opErr, errBoom)
		}
		assert.EqualValues(t, 2, replicas.ejectedCount.Load())

		err = nil
		_, opErr := op(t.Context())
		require.NoError(t, opErr)
		assert.EqualValues(t, 1, replicas.recoveredCount.Load())
	})
}

func TestBalancer_AttemptsOfOneCallUseDifferentEndpoints(t *testing.T) {
	retries := retry.Constant(time.Millisecond)
	for name, wrap := range map[string]func(retry.Op[int]) retry.Op[int]{
		"Do":    func(op retry.Op[int]) retry.Op[int] { return retry.With(retries.Limit(5), op) },
		"Hedge": func(op retry.Op[int]) retry.Op[int] { return retry.Hedge(retries.Limit(5), op, nil) },
		"Do around Hedge": func(op retry.Op[int]) retry.Op[int] {
			return retry.With(retries.Limit(2), retry.Hedge(retries.Limit(1), op, nil))
		},
		"Hedge around Do": func(op retry.Op[int]) retry.Op[int] {
			return retry.Hedge(retries.Limit(1), retry.With(retries.Limit(2), op), nil)
		},
		"wrapped error and AttemptTimeout": func(op retry.Op[int]) retry.Op[int] {
			policy := retry.Policy{Schedule: retries.Limit(5), AttemptTimeout: 5 * time.Millisecond}
			return retry.With(policy, func(ctx context.Context) (int, error) {
				_, err := op(ctx)
				return 0, fmt.Errorf("fetching: %w", err)
			})
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			replicas := newReplicaSet(6)
			op := wrap(replicas.routeTo(func(int) (time.Duration, error) { return 10 * time.Millisecond, errBoom }))
			for range 2 {
				shares := replicas.measureShares(func() { _, _ = op(t.Context()) })
				assert.InDeltaSlice(t, []float64{1, 1, 1, 1, 1, 1}, shares, 1e-9)
			}
		})
	}
}

func TestBalancer_SuccessEndsAvoidanceWithinAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas, err := newReplicaSet(2), errBoom
		op := replicas.routeTo(func(endpoint int) (time.Duration, error) {
			return time.Duration(1+9*endpoint) * 10 * time.Millisecond, err
		})
		// The second attempt of this loop makes many calls with one context.
		worker := func(ctx context.Context) error {
			for range 300 {
				if _, opErr := op(ctx); opErr != nil {
					err = nil
					return opErr
				}
			}
			return nil
		}
		shares := replicas.measureShares(func() { require.NoError(t, retry.Run(t.Context(), retry.Policy{}, worker)) })
		assert.Greater(t, shares[0], 1.8)
	})
}

func TestBalancer_DeclinedErrorsAreNotFailures(t *testing.T) {
	replicas := newReplicaSet(2)
	policy := retry.Policy{If: func(err error) bool { return !errors.Is(err, errReplicaNotFound) }}
	op := replicas.RouteOp(func(context.Context, int) (int, error) { return 0, errReplicaNotFound })
	var callers sync.WaitGroup
	for range 8 {
		_, err := retry.Do(t.Context(), policy, op)
		require.ErrorIs(t, err, errReplicaNotFound)
	}
	for range 8 {
		callers.Go(func() {
			for range 200 {
				_, _ = retry.Do(t.Context(), policy, op)
			}
		})
	}
	callers.Wait()
	assert.Zero(t, replicas.ejectedCount.Load())
}

func TestBalancer_UnclassifiedErrorsCountAfterUseUnderLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(1)
		op := replicas.routeTo(func(int) (time.Duration, error) { return 0, errBoom })
		_, _ = retry.Do(t.Context(), retry.Policy{If: func(error) bool { return false }}, op)
		for range 10 {
			_, _ = op(t.Context())
		}
		time.Sleep(time.Second)
		assert.EqualValues(t, 10, replicas.Stats()[0].Failures)
	})
}

func TestBalancer_OnlyTimeoutsLongerThanBaselineEject(t *testing.T) {
	runUntilCanceled := func(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
		ctx, cancel := context.WithCancel(ctx)
		time.AfterFunc(d, cancel)
		return ctx, cancel
	}
	for name, test := range map[string]struct {
		limitContext func(context.Context, time.Duration) (context.Context, context.CancelFunc)
		limit        time.Duration
		isEjected    bool
	}{
		"short timeout":      {context.WithTimeout, 10 * time.Millisecond, false},
		"long timeout":       {context.WithTimeout, time.Second, true},
		"early cancellation": {runUntilCanceled, 10 * time.Millisecond, false},
		"late cancellation":  {runUntilCanceled, time.Second, false},
	} {
		runInBubble(t, name, func(t *testing.T) {
			replicas, latency := newReplicaSet(1), 100*time.Millisecond
			op := replicas.routeTo(func(int) (time.Duration, error) { return latency, nil })
			_, _ = op(t.Context())
			latency = time.Hour
			for range 10 {
				ctx, cancel := test.limitContext(t.Context(), test.limit)
				_, _ = retry.Do(ctx, retry.Policy{}, op)
				cancel()
			}
			assert.Equal(t, test.isEjected, replicas.Stats()[0].Ejected)
		})
	}
}

func TestBalancer_EndpointThatLosesHedgesLosesTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(2)
		op := retry.Hedge(retry.Constant(30*time.Millisecond).Limit(1), replicas.routeTo(func(endpoint int) (time.Duration, error) {
			return []time.Duration{time.Hour, 20 * time.Millisecond}[endpoint], nil
		}), nil)
		shares := replicas.measureShares(func() {
			for range 1000 {
				endpoint, err := op(t.Context())
				require.NoError(t, err)
				require.Equal(t, 1, endpoint)
				synctest.Wait()
			}
		})
		assert.Less(t, shares[0], 0.1)
		assert.Zero(t, replicas.ejectedCount.Load())
	})
}

func TestBalancer_PanicReleasesAttempt(t *testing.T) {
	replicas := newReplicaSet(1)
	op := replicas.RouteOp(func(context.Context, int) (int, error) {
		assert.Equal(t, 1, replicas.Stats()[0].InFlight)
		panic("boom")
	})
	assert.PanicsWithValue(t, "boom", func() { _, _ = op(t.Context()) })
	assert.Zero(t, replicas.Stats()[0].InFlight)
}

func TestBalancer_SetEndpointsKeepsStateAndIgnoresDuplicates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := newReplicaSet(1)
		_, _ = replicas.routeTo(func(int) (time.Duration, error) { return time.Second, nil })(t.Context())
		replicas.SetEndpoints(7, 0, 7, 0)
		expected := []retry.EndpointStats[int]{{Endpoint: 7}, {Endpoint: 0, Latency: time.Second, Attempts: 1}}
		assert.Equal(t, expected, replicas.Stats())
	})
}

func TestBalancer_InvalidUse(t *testing.T) {
	replicas := retry.Balancer[int]{Name: "users"}
	_, err := replicas.RouteOp(func(context.Context, int) (int, error) { return 0, nil })(t.Context())
	require.EqualError(t, err, `retry: Balancer "users" has no endpoints: add them with SetEndpoints`)
	assert.Panics(t, func() { replicas.RouteOp[int](nil) })
}

func TestBalancer_LogOmitsSecrets(t *testing.T) {
	var output bytes.Buffer
	replicas := retry.Balancer[string]{Name: "users", OnEvent: retry.Log(slog.New(slog.NewTextHandler(&output, nil)))}
	replicas.SetEndpoints("https://ann:secret@a.test/v1?key=secret")
	for _, err := range []error{errBoom, errBoom, errBoom, nil} {
		_, _ = replicas.RouteOp(func(context.Context, string) (int, error) { return 0, err })(t.Context())
	}
	assert.Contains(t, output.String(), `level=WARN msg="retry: endpoint ejected" name=users endpoint=https://a.test/v1 delay=1s error=boom`)
	assert.Contains(t, output.String(), `level=INFO msg="retry: endpoint recovered" name=users endpoint=https://a.test/v1`)
	assert.NotContains(t, output.String(), "secret")
}

func TestBalancer_SuccessAllocatesNothing(t *testing.T) {
	replicas, ctx := newReplicaSet(1000), t.Context()
	op := replicas.RouteOp(func(_ context.Context, endpoint int) (int, error) { return endpoint, nil })
	assert.Zero(t, testing.AllocsPerRun(2000, func() { _, _ = op(ctx) }))
	assert.Zero(t, testing.AllocsPerRun(2000, func() { _, _ = retry.Do(ctx, retry.Policy{}, op) }))
}

func BenchmarkBalancer(b *testing.B) {
	for _, endpointCount := range []int{2, 10, 100, 1000} {
		b.Run(fmt.Sprint(endpointCount, " endpoints"), func(b *testing.B) {
			op := newReplicaSet(endpointCount).RouteOp(func(_ context.Context, endpoint int) (int, error) { return endpoint, nil })
			b.ReportAllocs()
			for ctx := b.Context(); b.Loop(); {
				_, _ = op(ctx)
			}
		})
	}
}

func TestBalancer_FailoverErrorsAreClassifiedSeparately(t *testing.T) {
	policy := retry.Policy{Schedule: retry.Steps(), If: func(err error) bool { return !errors.Is(err, errReplicaNotFound) }}
	for name, c := range map[string]struct {
		errs             [2]error
		expectedEjection [2]bool
	}{
		"a failure, then a declined error":  {[2]error{errBoom, errReplicaNotFound}, [2]bool{true, false}},
		"a declined error, then a failure":  {[2]error{errReplicaNotFound, errBoom}, [2]bool{false, true}},
		"a failure, then a Permanent error": {[2]error{errBoom, retry.Permanent(errBoom)}, [2]bool{true, false}},
		"two declined errors":               {[2]error{errReplicaNotFound, errReplicaNotFound}, [2]bool{false, false}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var ops []retry.Op[int]
			pools := [2]*replicaSet{newReplicaSet(1), newReplicaSet(1)}
			for i, pool := range pools {
				ops = append(ops, pool.routeTo(func(int) (time.Duration, error) { return 0, c.errs[i] }))
			}
			for range 5 {
				_, _ = retry.Do(t.Context(), policy, retry.Failover(ops...))
			}
			assert.Equal(t, c.expectedEjection, [2]bool{pools[0].Stats()[0].Ejected, pools[1].Stats()[0].Ejected})
		})
	}
}

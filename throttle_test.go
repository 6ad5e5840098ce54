package retry_test

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/retryhttp"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// newThrottledPolicy returns a policy of one attempt, with a new Throttle.
func newThrottledPolicy() retry.Policy {
	return retry.Policy{Schedule: retry.Constant(0).Limit(0), Throttle: new(retry.Throttle)}
}

// runAttemptWith makes one attempt under p, which ends with err.
func runAttemptWith(t *testing.T, p retry.Policy, err error) {
	t.Helper()
	_, actual := retry.Do(t.Context(), p, newConstantOp(0, err))
	assert.ErrorIs(t, actual, err)
}

func isLimiting(p retry.Policy) bool {
	_, limiting := p.Throttle.Rate()
	return limiting
}

// enqueueCalls starts n calls, one after another, and returns when each was sent.
func enqueueCalls(t *testing.T, p retry.Policy, n int) []time.Duration {
	t.Helper()
	start, sent := time.Now(), make([]time.Duration, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() {
			assert.NoError(t, retry.Run(t.Context(), p, func(context.Context) error {
				sent[i] = time.Since(start)
				return nil
			}))
		})
		synctest.Wait()
	}
	calls.Wait()
	return sent
}

func TestThrottle_Queue(t *testing.T) {
	runInBubble(t, "it delays nothing until a rejection", func(t *testing.T) {
		p := newThrottledPolicy()
		for range 100 {
			runAttemptWith(t, p, errBoom)
			runAttemptWith(t, p, retry.ErrOpen)
		}
		assert.Equal(t, make([]time.Duration, 100), enqueueCalls(t, p, 100))
		rate, limiting := p.Throttle.Rate()
		assert.False(t, limiting)
		assert.Zero(t, rate)
	})
	runInBubble(t, "after a rejection, first attempts are spaced in the order that they came", func(t *testing.T) {
		p := newThrottledPolicy()
		runAttemptWith(t, p, retry.After(0, errBoom))
		assert.True(t, isLimiting(p))
		assert.IsIncreasing(t, enqueueCalls(t, p, 50))
	})
	runInBubble(t, "it starts at the rate that the service was accepting", func(t *testing.T) {
		p := newThrottledPolicy()
		for range 3000 {
			runAttemptWith(t, p, nil)
			time.Sleep(ms)
		}
		runAttemptWith(t, p, retry.After(0, errBoom))
		rate, _ := p.Throttle.Rate()
		assert.InDelta(t, 1000, rate, 1)
	})
	runInBubble(t, "a Retry-After delay pauses every attempt", func(t *testing.T) {
		p := newThrottledPolicy()
		runAttemptWith(t, p, retry.After(time.Minute, errBoom))
		assert.Equal(t, time.Minute, enqueueCalls(t, p, 3)[0])
	})
	runInBubble(t, "a pause is no longer than MaxRetryAfter", func(t *testing.T) {
		p := newThrottledPolicy()
		p.MaxRetryAfter = 5 * sec
		runAttemptWith(t, p, retry.After(time.Hour, errBoom))
		assert.Equal(t, 5*sec, enqueueCalls(t, p, 1)[0])
	})
	runInBubble(t, "a waiter whose context ends leaves its slot to the next", func(t *testing.T) {
		p := newThrottledPolicy()
		runAttemptWith(t, p, retry.After(time.Minute, errBoom))
		go func() {
			_, err := retry.Do(newTimeoutContext(t, sec), p, newUnreachableOp(t))
			assert.ErrorIs(t, err, context.DeadlineExceeded)
		}()
		synctest.Wait()
		assert.Equal(t, time.Minute, enqueueCalls(t, p, 1)[0])
	})
	runInBubble(t, "time in the queue doesn't count against MaxElapsed", func(t *testing.T) {
		p := newThrottledPolicy()
		runAttemptWith(t, p, retry.After(time.Minute, errBoom))
		p.Schedule, p.MaxElapsed = retry.Steps(ms), sec
		_, err := retry.Do(t.Context(), p, newFakeOp(errBoom, nil).op)
		require.NoError(t, err)
	})
	runInBubble(t, "an outage is probed every few seconds", func(t *testing.T) {
		p, start := newThrottledPolicy(), time.Now()
		for range 20 {
			runAttemptWith(t, p, retry.After(0, errBoom))
		}
		assert.Greater(t, time.Since(start), time.Minute)
		assert.Equal(t, 5*sec, enqueueCalls(t, p, 1)[0])
	})
}

func TestThrottle_StopsLimitingAfterRecovery(t *testing.T) {
	// newTrainedPolicy returns a policy whose Throttle has spent a minute at a limit of 20 a second.
	newTrainedPolicy := func(t *testing.T, wait time.Duration) retry.Policy {
		p, start, admit := newThrottledPolicy(), time.Now(), newSteadyLimit(20, 5)
		for time.Since(start) < time.Minute {
			_ = retry.Run(t.Context(), p, func(context.Context) error {
				if admit(time.Since(start)) {
					return nil
				}
				return retry.After(wait, errBoom)
			})
		}
		rate, _ := p.Throttle.Rate()
		require.InDelta(t, 20, rate, 4)
		return p
	}
	for name, c := range map[string]struct{ wait, within time.Duration }{
		"bare": {0, 45 * sec}, "with a wait": {sec, 3 * time.Minute},
	} {
		runInBubble(t, name+", while idle", func(t *testing.T) {
			p := newTrainedPolicy(t, c.wait)
			time.Sleep(c.within)
			assert.False(t, isLimiting(p))
			assert.Equal(t, make([]time.Duration, 100), enqueueCalls(t, p, 100))
		})
		runInBubble(t, name+", while busy", func(t *testing.T) {
			p := newTrainedPolicy(t, c.wait)
			for start := time.Now(); time.Since(start) < c.within; time.Sleep(20 * ms) {
				runAttemptWith(t, p, nil)
			}
			assert.False(t, isLimiting(p))
		})
	}
}

func TestThrottle_IdleAllocatesNothing(t *testing.T) {
	p, ctx, op := newThrottledPolicy(), t.Context(), newConstantOp(1, nil)
	assert.Zero(t, testing.AllocsPerRun(100, func() { _, _ = retry.Do(ctx, p, op) }))
}

// measureSuccessRate makes 100 calls a second for two minutes, each with 1s to
// get a response. It returns the successes a second in the second minute.
func measureSuccessRate(t *testing.T, admit admitFunc, latency time.Duration) float64 {
	t.Helper()
	p, start := newThrottledPolicy(), time.Now()
	var mu sync.Mutex
	successes := 0
	op := func(ctx context.Context) error {
		mu.Lock()
		isAccepted := admit(time.Since(start))
		mu.Unlock()
		if !isAccepted {
			return retry.After(0, errBoom)
		}
		select {
		case <-time.After(latency):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	var calls sync.WaitGroup
	for ; time.Since(start) < 2*time.Minute; time.Sleep(10 * ms) {
		ctx := newTimeoutContext(t, sec)
		calls.Go(func() {
			err := retry.Run(ctx, p, op)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && time.Since(start) > time.Minute {
				successes++
			}
		})
	}
	calls.Wait()
	return float64(successes) / 60
}

// In a long queue, the call at the front is the one with the least time left.
func TestThrottle_SkipsCallsAboutToExpire(t *testing.T) {
	for _, latency := range []time.Duration{20 * ms, 300 * ms} {
		runInBubble(t, fmt.Sprint("over the limit, with calls of ", latency), func(t *testing.T) {
			assert.Greater(t, measureSuccessRate(t, newSteadyLimit(20, 5), latency), 18.0)
		})
		runInBubble(t, fmt.Sprint("after an outage, with calls of ", latency), func(t *testing.T) {
			assert.Greater(t, measureSuccessRate(t, newOutage(0, 30*sec), latency), 99.0)
		})
	}
}

// An admitFunc decides whether a service accepts an attempt that arrives now.
type admitFunc func(now time.Duration) bool

// newTokenBucket allows perSecond(now) attempts a second, and burst at once.
func newTokenBucket(burst float64, perSecond func(now time.Duration) float64) admitFunc {
	tokens, refilled := burst, time.Duration(0)
	return func(now time.Duration) bool {
		tokens = min(tokens+perSecond(now)*(now-refilled).Seconds(), burst)
		refilled = now
		if tokens < 1-1e-9 {
			return false
		}
		tokens--
		return true
	}
}

func newSteadyLimit(perSecond, burst float64) admitFunc {
	return newTokenBucket(burst, func(time.Duration) float64 { return perSecond })
}

// newChangingLimit is a limit that changes after 30s.
func newChangingLimit(before, after float64) admitFunc {
	return newTokenBucket(5, func(now time.Duration) float64 {
		if now < 30*sec {
			return before
		}
		return after
	})
}

func newMinuteQuota(quota int) admitFunc {
	used := map[time.Duration]int{}
	return func(now time.Duration) bool {
		used[now/time.Minute]++
		return used[now/time.Minute] <= quota
	}
}

func newRandomRejector(share float64) admitFunc {
	rng := rand.New(rand.NewPCG(1, 2))
	return func(time.Duration) bool { return rng.Float64() >= share }
}

func newOutage(from, until time.Duration) admitFunc {
	return func(now time.Duration) bool { return now < from || now >= until }
}

// A workload is workers that share some jobs, each job one GET.
type workload struct {
	workers, jobs int
	admit         admitFunc
	processes     int                                   // each with a Transport; default 1
	latency       time.Duration                         // of a success; default 20ms, like that of a rejection
	retryAfter    func(now time.Duration) time.Duration // with 429, in place of a bare 503
}

func getOneSecond(time.Duration) time.Duration { return sec }

func getTimeToNextMinute(now time.Duration) time.Duration { return time.Minute - now%time.Minute }

// A limitedService is the Base of every Transport of a workload.
type limitedService struct {
	workload
	start time.Time

	mu       sync.Mutex
	attempts int
}

func (s *limitedService) RoundTrip(req *http.Request) (*http.Response, error) {
	now := time.Since(s.start)
	s.mu.Lock()
	s.attempts++
	isAccepted := s.admit(now)
	s.mu.Unlock()

	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody, Request: req}
	switch {
	case isAccepted:
		time.Sleep(cmp.Or(s.latency, 20*ms))
		return resp, nil
	case s.retryAfter != nil:
		resp.StatusCode = http.StatusTooManyRequests
		resp.Header.Set("Retry-After", strconv.Itoa(int(math.Ceil(s.retryAfter(now).Seconds()))))
	default:
		resp.StatusCode = http.StatusServiceUnavailable
	}
	time.Sleep(20 * ms)
	return resp, nil
}

// A workloadResult has the measurements of one workload.
type workloadResult struct {
	succeeded float64 // the share of jobs
	attempts  float64 // for each job
	duration  time.Duration
}

func (w workload) runThrottled(t *testing.T) workloadResult {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://service.test/", nil)
	require.NoError(t, err)
	service := &limitedService{workload: w, start: time.Now()}
	transports := make([]*retryhttp.Transport, max(w.processes, 1))
	for i := range transports {
		transports[i] = &retryhttp.Transport{Base: service, Throttle: true}
	}
	var begun, succeeded atomic.Int64
	var workers sync.WaitGroup
	for i := range w.workers {
		workers.Go(func() {
			for begun.Add(1) <= int64(w.jobs) {
				resp, err := transports[i%len(transports)].RoundTrip(req)
				if err != nil {
					t.Error(err)
					return
				}
				_ = resp.Body.Close()
				if resp.StatusCode == http.StatusOK {
					succeeded.Add(1)
				}
			}
		})
	}
	workers.Wait()
	jobs := float64(w.jobs)
	return workloadResult{float64(succeeded.Load()) / jobs, float64(service.attempts) / jobs, time.Since(service.start)}
}

func assertReaches(t *testing.T, w workload, expected workloadResult) {
	t.Helper()
	actual := w.runThrottled(t)
	t.Logf("%+v", actual)
	assert.GreaterOrEqual(t, actual.succeeded, expected.succeeded, "share that succeeded")
	assert.LessOrEqual(t, actual.attempts, expected.attempts, "attempts for each job")
	assert.LessOrEqual(t, actual.duration, expected.duration)
}

type workloadTargets map[string]struct {
	workload
	expected workloadResult
}

func (targets workloadTargets) assertAll(t *testing.T) {
	t.Helper()
	for name, c := range targets {
		runInBubble(t, name, func(t *testing.T) { assertReaches(t, c.workload, c.expected) })
	}
}

func TestThrottle_FindsTheLimit(t *testing.T) {
	workloadTargets{
		"burst 5, with Retry-After": {
			workload{workers: 50, jobs: 2000, admit: newSteadyLimit(20, 5), retryAfter: getOneSecond}, workloadResult{1, 1.1, 108 * sec},
		},
		"burst 1, bare": {
			workload{workers: 50, jobs: 500, admit: newSteadyLimit(20, 1)}, workloadResult{1, 1.2, 31 * sec},
		},
		"2s calls": {
			workload{workers: 200, jobs: 2000, admit: newSteadyLimit(20, 5), latency: 2 * sec}, workloadResult{1, 1.2, 112 * sec},
		},
		"2s calls, with Retry-After": {
			workload{workers: 200, jobs: 2000, admit: newSteadyLimit(20, 5), latency: 2 * sec, retryAfter: getOneSecond}, workloadResult{1, 1.2, 112 * sec},
		},
		"0.2 a second": {
			workload{workers: 10, jobs: 200, admit: newSteadyLimit(0.2, 1)}, workloadResult{1, 1.4, 1250 * sec},
		},
		"5,000 a second": {
			workload{workers: 500, jobs: 40000, admit: newSteadyLimit(5000, 100)}, workloadResult{1, 1.05, 11 * sec},
		},
		"5,000 goroutines at once": {
			workload{workers: 5000, jobs: 5000, admit: newSteadyLimit(20, 5), retryAfter: getOneSecond}, workloadResult{1, 2.05, 270 * sec},
		},
		"a quota for each minute": {
			workload{workers: 50, jobs: 3000, admit: newMinuteQuota(600)}, workloadResult{1, 1.1, 260 * sec},
		},
		"a quota for each minute, with Retry-After": {
			workload{workers: 50, jobs: 3000, admit: newMinuteQuota(600), retryAfter: getTimeToNextMinute}, workloadResult{1, 1.1, 290 * sec},
		},
		"a limit that rises": { // 84s at best
			workload{workers: 50, jobs: 6000, admit: newChangingLimit(20, 100)}, workloadResult{1, 1.1, 120 * sec},
		},
		"a limit that rises, with Retry-After": {
			workload{workers: 50, jobs: 6000, admit: newChangingLimit(20, 100), retryAfter: getOneSecond}, workloadResult{1, 1.1, 130 * sec},
		},
		"a limit that falls": { // 130s at best
			workload{workers: 50, jobs: 4000, admit: newChangingLimit(100, 10)}, workloadResult{1, 1.15, 150 * sec},
		},
		"ten processes": { // 150s at best
			workload{workers: 50, jobs: 3000, admit: newSteadyLimit(20, 5), processes: 10}, workloadResult{0.995, 2.2, 225 * sec},
		},
		"ten processes, with Retry-After": {
			workload{workers: 50, jobs: 3000, admit: newSteadyLimit(20, 5), processes: 10, retryAfter: getOneSecond}, workloadResult{1, 1.2, 180 * sec},
		},
	}.assertAll(t)
}

// With no rejections, each of these workloads takes 50s.
func TestThrottle_ToleratesAServiceWithNoLimit(t *testing.T) {
	newSteadyWorkload := func(admit admitFunc) workload {
		return workload{workers: 20, jobs: 10000, latency: 100 * ms, admit: admit}
	}
	workloadTargets{
		"a short outage at the start": {newSteadyWorkload(newOutage(0, 3*sec)), workloadResult{1, 1.01, 60 * sec}},
		"a short outage":              {newSteadyWorkload(newOutage(5*sec, 10*sec)), workloadResult{1, 1.01, 60 * sec}},
		"an outage":                   {newSteadyWorkload(newOutage(5*sec, 65*sec)), workloadResult{1, 1.01, 118 * sec}},
		"flaky 1%":                    {newSteadyWorkload(newRandomRejector(0.01)), workloadResult{1, 1.02, 75 * sec}},
		"flaky 5%":                    {newSteadyWorkload(newRandomRejector(0.05)), workloadResult{1, 1.06, 75 * sec}},
		"flaky 20%":                   {newSteadyWorkload(newRandomRejector(0.2)), workloadResult{1, 1.27, 100 * sec}},
		"flaky 50%":                   {newSteadyWorkload(newRandomRejector(0.5)), workloadResult{0.995, 2.05, 15 * time.Minute}},
	}.assertAll(t)
}

func TestThrottle_FitsGeneratedLimits(t *testing.T) {
	for seed := range uint64(30) {
		rng := rand.New(rand.NewPCG(seed, 0))
		sampleLogUniform := func(low, high float64) float64 { return low * math.Pow(high/low, rng.Float64()) }
		limit, burst, latency := sampleLogUniform(0.5, 100), math.Floor(sampleLogUniform(1, 50)), sampleLogUniform(0.005, 2)
		w := workload{
			workers: int((2 + limit*latency) * sampleLogUniform(2, 10)), jobs: int(300 + 60*limit),
			admit: newSteadyLimit(limit, burst), latency: time.Duration(latency * float64(sec)),
		}
		if seed%2 == 1 {
			w.retryAfter = getOneSecond
		}
		name := fmt.Sprintf("%.1f a second, burst %v, %v calls, %d workers, Retry-After %v", limit, burst, w.latency.Round(ms), w.workers, w.retryAfter != nil)
		runInBubble(t, name, func(t *testing.T) {
			// Every worker's first attempt is sent before anything is known.
			attempts := 1.25 + float64(w.workers)/float64(w.jobs)
			assertReaches(t, w, workloadResult{1, attempts, time.Duration(1.35 * float64(w.jobs) / limit * float64(sec))})
		})
	}
}

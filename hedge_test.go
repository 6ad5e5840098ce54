package retry_test

import (
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

type attemptSpec struct {
	latency time.Duration
	err     error
}

// newOpFromSpecs returns an op whose nth attempt is the nth spec, and ignores its context.
func newOpFromSpecs(specs ...attemptSpec) retry.Op[int] {
	var started atomic.Int32
	return func(context.Context) (int, error) {
		n := int(started.Add(1))
		time.Sleep(specs[n-1].latency)
		return n, specs[n-1].err
	}
}

// A bubble fails if a goroutine is left in it, so each case checks that too.
func TestHedge_Schedule(t *testing.T) {
	twoDelays := retry.Steps(sec, sec)
	runInBubble(t, "of two successes one is returned and one discarded", func(t *testing.T) {
		discarded, startTime := make(chan int), time.Now()
		n, err := retry.Hedge(twoDelays, newOpFromSpecs(attemptSpec{5 * sec, nil}, attemptSpec{ms, nil}), func(n int) { discarded <- n })(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 2, n)
		assert.Equal(t, sec+ms, time.Since(startTime))
		assert.Equal(t, 1, <-discarded)
	})
	runInBubble(t, "a failure starts the next attempt at once", func(t *testing.T) {
		startTime := time.Now()
		n, err := retry.Hedge(twoDelays, newOpFromSpecs(attemptSpec{ms, errBoom}, attemptSpec{ms, errBoom}, attemptSpec{ms, errBoom}), nil)(t.Context())
		require.ErrorIs(t, requireGaveUp(t, err, retry.ErrExhausted, 3).Last, errBoom)
		assert.Equal(t, 3, n)
		assert.Equal(t, 3*ms, time.Since(startTime))
	})
	for name, mark := range map[string]error{
		"Permanent": retry.Permanent(errBoom), "a Retry-After delay": retry.After(time.Hour, errBoom), "a rejection": retry.ErrOpen,
	} {
		runInBubble(t, "no attempt starts after "+name+", which reaches an outer Do", func(t *testing.T) {
			op := newOpFromSpecs(attemptSpec{10 * sec, errors.ErrUnsupported}, attemptSpec{0, mark})
			_, err := retry.Do(t.Context(), twoDelays, retry.Hedge(twoDelays, op, nil))
			require.ErrorIs(t, err, mark)
		})
	}
	runInBubble(t, "the caller's context ends every attempt", func(t *testing.T) {
		_, err := retry.Hedge(twoDelays, func(ctx context.Context) (int, error) {
			<-ctx.Done()
			return 0, ctx.Err()
		}, nil)(newTimeoutContext(t, 1500*ms))
		requireGaveUp(t, err, context.DeadlineExceeded, 2)
	})
	runInBubble(t, "a panic reaches the caller", func(t *testing.T) {
		op := retry.Hedge(twoDelays, func(context.Context) (int, error) { panic("oops") }, nil)
		text := capturePanic(func() { _, _ = op(t.Context()) })
		assert.Contains(t, text, "oops")
		assert.Contains(t, text, "hedge_test.go")
	})
	runInBubble(t, "Goexit reaches the caller", func(t *testing.T) {
		returned := make(chan bool, 1)
		go func() {
			defer close(returned)
			_, _ = retry.Hedge(twoDelays, func(context.Context) (int, error) { runtime.Goexit(); return 0, nil }, nil)(t.Context())
			returned <- true
		}()
		assert.False(t, <-returned)
	})
}

// A stream is a reader that fails once its context has ended, as the body of a
// response does.
type stream struct {
	ctx    context.Context
	closes atomic.Int32
}

func (s *stream) Read(p []byte) (int, error) { return len(p), s.ctx.Err() }

func (s *stream) Close() error {
	s.closes.Add(1)
	return nil
}

// newStreamOp returns an op like that of newOpFromSpecs, which gives each attempt's stream.
func newStreamOp(specs ...attemptSpec) (retry.Op[io.ReadCloser], []stream) {
	streams, run := make([]stream, len(specs)), newOpFromSpecs(specs...)
	return func(ctx context.Context) (io.ReadCloser, error) {
		n, err := run(ctx)
		streams[n-1].ctx = ctx
		return &streams[n-1], err
	}, streams
}

func assertReadableUntilClosed(t *testing.T, r io.ReadCloser, s *stream) {
	t.Helper()
	time.Sleep(time.Hour)
	_, err := r.Read(make([]byte, 1))
	require.NoError(t, err)
	assert.Zero(t, s.closes.Load())
	require.NoError(t, r.Close())
	assert.EqualValues(t, 1, s.closes.Load())
	assert.Error(t, s.ctx.Err(), "the context outlived Close")
}

func TestHedge_Readers(t *testing.T) {
	twoDelays := retry.Steps(sec, sec)
	runInBubble(t, "the winner is readable, and the losers are canceled and closed", func(t *testing.T) {
		op, streams := newStreamOp(attemptSpec{9 * sec, nil}, attemptSpec{ms, errBoom}, attemptSpec{ms, nil})
		r, err := retry.Hedge(twoDelays, op, nil)(t.Context())
		require.NoError(t, err)
		assertReadableUntilClosed(t, r, &streams[2])
		for i := range 2 {
			assert.EqualValues(t, 1, streams[i].closes.Load())
			assert.Error(t, streams[i].ctx.Err())
		}
	})
	runInBubble(t, "a success that goes to discard is left open", func(t *testing.T) {
		op, streams := newStreamOp(attemptSpec{9 * sec, nil}, attemptSpec{ms, nil})
		discarded := make(chan io.ReadCloser)
		_, err := retry.Hedge(twoDelays, op, func(r io.ReadCloser) { discarded <- r })(t.Context())
		require.NoError(t, err)
		<-discarded
		assert.Zero(t, streams[0].closes.Load())
	})
	runInBubble(t, "the value beside an error is readable, and is that error's", func(t *testing.T) {
		op, streams := newStreamOp(attemptSpec{9 * sec, errBoom}, attemptSpec{ms, retry.Permanent(io.EOF)})
		r, err := retry.Hedge(twoDelays, op, nil)(t.Context())
		require.ErrorIs(t, err, io.EOF)
		assertReadableUntilClosed(t, r, &streams[1])
		assert.EqualValues(t, 1, streams[0].closes.Load())
	})
}

func TestHedge_ReturnedValueFollowsCallerContext(t *testing.T) {
	type result struct{ ctx context.Context }
	for name, opErr := range map[string]error{"success": nil, "failure": errBoom} {
		runInBubble(t, name, func(t *testing.T) {
			parent, cancel := context.WithCancel(t.Context())
			value, err := retry.Hedge(retry.Steps(sec), func(ctx context.Context) (result, error) { return result{ctx}, opErr }, nil)(parent)
			require.ErrorIs(t, err, opErr)
			time.Sleep(time.Hour)
			require.NoError(t, value.ctx.Err())
			cancel()
			<-value.ctx.Done()
		})
	}
}

func TestHedge_PlainDataCancelsContextOnReturn(t *testing.T) {
	contexts := make(chan context.Context, 1)
	_, err := retry.Hedge(new(retry.Hedger), func(ctx context.Context) (string, error) { contexts <- ctx; return "text", nil }, nil)(t.Context())
	require.NoError(t, err)
	assert.ErrorIs(t, (<-contexts).Err(), context.Canceled)
}

func TestHedge_ErrorNamesWhyHedgingStopped(t *testing.T) {
	for expected, opErr := range map[string]error{"a Permanent error": retry.Permanent(errBoom), "a Retry-After delay": retry.After(sec, errBoom)} {
		_, err := retry.Hedge(retry.Steps(time.Hour), newOpFromSpecs(attemptSpec{0, opErr}), nil)(t.Context())
		assert.ErrorContains(t, err, "hedging stopped: an attempt returned "+expected)
	}
}

func TestHedge_PropagatesErrorMarks(t *testing.T) {
	oneDelay := retry.Steps(sec)
	for name, err := range map[string]error{
		"an error": errBoom, "Permanent": retry.Permanent(errBoom), "a Retry-After delay": retry.After(sec, errBoom), "a rejection": retry.ErrOpen,
	} {
		runInBubble(t, name+" does not override a pending success", func(t *testing.T) {
			n, err := retry.Hedge(oneDelay, newOpFromSpecs(attemptSpec{9 * sec, nil}, attemptSpec{ms, err}), nil)(t.Context())
			require.NoError(t, err)
			assert.Equal(t, 1, n)
		})
	}
	runInBubble(t, "the longest Retry-After delay reaches the loop", func(t *testing.T) {
		op := newOpFromSpecs(attemptSpec{2 * sec, retry.After(sec, errBoom)}, attemptSpec{0, retry.After(time.Minute, errBoom)})
		_, err := retry.Hedge(oneDelay, op, nil)(t.Context())
		wait, _ := retry.Policy{}.Next(1, err)
		assert.GreaterOrEqual(t, wait, time.Minute)
	})
	runInBubble(t, "Progress from any attempt reaches the nearest loop", func(t *testing.T) {
		op := newOpFromSpecs(
			attemptSpec{0, errBoom}, attemptSpec{0, errBoom},
			attemptSpec{0, retry.Progress(errBoom)}, attemptSpec{0, errBoom},
			attemptSpec{0, nil},
		)
		n, err := retry.Do(t.Context(), oneDelay, retry.Hedge(oneDelay, op, nil))
		require.NoError(t, err)
		assert.Equal(t, 5, n)
	})
}

func TestHedge_EndedContextStartsNoAttempt(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := retry.Hedge(new(retry.Hedger), newOpFromSpecs(), nil)(ctx)
	requireGaveUp(t, err, context.Canceled, 0)
}

func TestHedge_LatePanicIsRaised(t *testing.T) {
	if os.Getenv("RETRY_LATE_PANIC") != "" {
		runInBubble(t, "", func(t *testing.T) {
			var started atomic.Int32
			_, _ = retry.Hedge(retry.Steps(sec), func(ctx context.Context) (int, error) {
				if started.Add(1) == 1 {
					<-ctx.Done()
					panic("late")
				}
				return 0, nil
			}, nil)(t.Context())
		})
		return
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run="+t.Name())
	cmd.Env = append(os.Environ(), "RETRY_LATE_PANIC=1")
	out, err := cmd.CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "a hedged call panicked: late")
}

// A download is a reader that is passed by value. Closing a zero one panics.
type download struct{ io.ReadCloser }

func TestHedge_ZeroReaderIsNotClosed(t *testing.T) {
	failingOp := func(context.Context) (download, error) { return download{}, errBoom }
	succeedingOp := func(context.Context) (download, error) {
		return download{io.NopCloser(strings.NewReader("whole"))}, nil
	}
	for name, op := range map[string]retry.Op[download]{
		"Failover": retry.Failover(failingOp, failingOp, succeedingOp),
		"Hedge":    retry.Hedge(retry.Steps(sec), succeedingOp, nil),
		"Hedger":   retry.Hedge(new(retry.Hedger), succeedingOp, nil),
		"nested":   retry.Failover(retry.Hedge(retry.Steps(sec), failingOp, nil), succeedingOp),
	} {
		runInBubble(t, name, func(t *testing.T) {
			result, err := op(t.Context())
			require.NoError(t, err)
			text, err := io.ReadAll(result)
			require.NoError(t, err)
			assert.Equal(t, "whole", string(text))
		})
	}
}

func TestAttemptTimeout_ParentCancelIsVisibleImmediately(t *testing.T) {
	parent, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := retry.Do(parent, retry.Policy{AttemptTimeout: 3600 * sec}, func(ctx context.Context) (io.ReadCloser, error) {
		cancel()
		return nil, ctx.Err()
	})
	requireGaveUp(t, err, context.Canceled, 1)
}

// A latencyDistribution samples the latency of an attempt.
type latencyDistribution func(*rand.Rand) time.Duration

func newLogNormal(median time.Duration, sigma float64) latencyDistribution {
	return func(rng *rand.Rand) time.Duration {
		return time.Duration(float64(median) * math.Exp(sigma*rng.NormFloat64()))
	}
}

// withStragglers makes a fraction of attempts take 10 to 50 times as long.
func (base latencyDistribution) withStragglers(fraction float64) latencyDistribution {
	return func(rng *rand.Rand) time.Duration {
		if rng.Float64() < fraction {
			return base(rng) * time.Duration(10+rng.IntN(41))
		}
		return base(rng)
	}
}

// A hedgedService is a service behind a Hedger.
type hedgedService struct {
	op retry.Op[int]

	mu           sync.Mutex
	rng          *rand.Rand
	distribution latencyDistribution
	attempts     int
}

func newHedgedService(h *retry.Hedger, distribution latencyDistribution) *hedgedService {
	s := &hedgedService{rng: rand.New(rand.NewPCG(1, 2)), distribution: distribution}
	s.op = retry.Hedge(h, s.serve, nil)
	return s
}

func (s *hedgedService) serve(ctx context.Context) (int, error) {
	s.mu.Lock()
	s.attempts++
	latency := s.distribution(s.rng)
	s.mu.Unlock()
	select {
	case <-time.After(latency):
		return 0, nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

// A trafficPattern is calls that arrive in batches, with a gap after each batch.
type trafficPattern struct {
	batch int
	gap   time.Duration
}

// measureCalls makes calls, and returns their p99 and the extra attempts for each.
func (s *hedgedService) measureCalls(t *testing.T, calls int, load trafficPattern) (p99 time.Duration, extra float64) {
	t.Helper()
	s.attempts = 0
	latencies := make([]time.Duration, calls)
	var wg sync.WaitGroup
	for i := range calls {
		wg.Go(func() {
			startTime := time.Now()
			_, err := s.op(t.Context())
			latencies[i] = time.Since(startTime)
			if err != nil {
				t.Error(err)
			}
		})
		if (i+1)%load.batch == 0 {
			time.Sleep(load.gap)
		}
	}
	wg.Wait()
	time.Sleep(time.Minute)
	return computeP99(latencies), float64(s.attempts)/float64(calls) - 1
}

func computeP99(latencies []time.Duration) time.Duration {
	slices.Sort(latencies)
	return latencies[len(latencies)*99/100]
}

func (base latencyDistribution) sampleP99() time.Duration {
	rng, latencies := rand.New(rand.NewPCG(3, 4)), make([]time.Duration, 20000)
	for i := range latencies {
		latencies[i] = base(rng)
	}
	return computeP99(latencies)
}

var trafficPatterns = map[string]trafficPattern{
	"a call a minute":  {1, time.Minute},
	"100 a second":     {1, 10 * ms},
	"10,000 a second":  {1, ms / 10},
	"batches of 1,000": {1000, time.Minute},
}

func TestHedger_ReducesTailLatencyWithinExtra(t *testing.T) {
	for name, load := range trafficPatterns {
		runInBubble(t, name, func(t *testing.T) {
			distribution := newLogNormal(10*ms, 0.25).withStragglers(0.03)
			s := newHedgedService(new(retry.Hedger), distribution)
			s.measureCalls(t, 200, load)
			p99, extra := s.measureCalls(t, 3000, load)
			assert.Less(t, 5*p99, distribution.sampleP99())
			assert.LessOrEqual(t, extra, 0.052)
		})
	}
}

func TestHedger_ReducesTailOfOtherDistributions(t *testing.T) {
	paretoDistribution := func(rng *rand.Rand) time.Duration {
		return time.Duration(float64(5*ms) / math.Pow(1-rng.Float64(), 1/1.1))
	}
	for name, c := range map[string]struct {
		distribution latencyDistribution
		extra        float64
		gain         float64
	}{
		"identical but for stragglers": {newLogNormal(10*ms, 0).withStragglers(0.03), 0.05, 5},
		"microseconds":                 {newLogNormal(ms/20, 0.25).withStragglers(0.02), 0.05, 5},
		"seconds":                      {newLogNormal(2*sec, 0.25).withStragglers(0.02), 0.05, 5},
		"one in ten is slow":           {newLogNormal(10*ms, 0.25).withStragglers(0.1), 0.2, 2},
		"Pareto":                       {paretoDistribution, 0.05, 2},
	} {
		runInBubble(t, name, func(t *testing.T) {
			p99, extra := newHedgedService(&retry.Hedger{Extra: c.extra}, c.distribution).measureCalls(t, 5000, trafficPattern{1, 50 * ms})
			assert.Greater(t, float64(c.distribution.sampleP99())/float64(p99), c.gain)
			assert.LessOrEqual(t, extra, c.extra)
		})
	}
}

func TestHedger_BoundsLoadWhenAllCallsSlowDown(t *testing.T) {
	for name, load := range trafficPatterns {
		runInBubble(t, name, func(t *testing.T) {
			// Calls that are all alike leave the most tokens.
			s := newHedgedService(new(retry.Hedger), newLogNormal(10*ms, 0))
			s.measureCalls(t, 2000, load)
			time.Sleep(24 * time.Hour)
			s.distribution = newLogNormal(200*ms, 0.25)
			_, extra := s.measureCalls(t, 1000, load)
			assert.LessOrEqual(t, extra, 0.06)

			s.distribution = newLogNormal(10*ms, 0.25).withStragglers(0.03)
			s.measureCalls(t, max(1000, 5*load.batch), load)
			p99, _ := s.measureCalls(t, 2000, load)
			assert.Less(t, 5*p99, s.distribution.sampleP99(), "the hedge delay must decrease with the latency")
		})
	}
}

// newTrainedHedger returns a Hedger that has seen calls of 10ms, and has tokens.
func newTrainedHedger(t *testing.T, events *eventRecorder) *retry.Hedger {
	t.Helper()
	h := &retry.Hedger{Name: "search", OnEvent: events.hook}
	newHedgedService(h, newLogNormal(10*ms, 0)).measureCalls(t, 100, trafficPattern{1, sec})
	return h
}

func TestHedger_StartConditions(t *testing.T) {
	runInBubble(t, "a slow call gets one hedged attempt, and the events say so", func(t *testing.T) {
		var events eventRecorder
		n, err := retry.Hedge(newTrainedHedger(t, &events), newOpFromSpecs(attemptSpec{time.Minute, nil}, attemptSpec{sec, nil}), nil)(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 2, n)
		assert.Equal(t, []retry.Event{
			{Kind: retry.Hedged, Name: "search", Attempt: 1, Delay: 11 * ms, Elapsed: 11 * ms},
			{Kind: retry.HedgeWon, Name: "search", Attempt: 2, Elapsed: sec + 11*ms},
		}, events.events)
		time.Sleep(time.Minute)
	})
	runInBubble(t, "a hedged attempt that fails doesn't win", func(t *testing.T) {
		var events eventRecorder
		n, err := retry.Hedge(newTrainedHedger(t, &events), newOpFromSpecs(attemptSpec{sec, nil}, attemptSpec{ms, errBoom}), nil)(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 1, n)
		assert.Len(t, events.filterByKind(retry.Hedged), 1)
		assert.Empty(t, events.filterByKind(retry.HedgeWon))
	})
	runInBubble(t, "failures start no hedged attempt, and record no latency", func(t *testing.T) {
		var events eventRecorder
		h := newTrainedHedger(t, &events)
		for range 5000 {
			_, err := retry.Hedge(h, newOpFromSpecs(attemptSpec{ms, errBoom}), nil)(t.Context())
			requireGaveUp(t, err, retry.ErrExhausted, 1)
		}
		_, err := retry.Hedge(h, newOpFromSpecs(attemptSpec{10 * ms, nil}), nil)(t.Context())
		require.NoError(t, err)
		assert.Empty(t, events.events)
	})
	runInBubble(t, "no hedged attempt starts while the budget delays retries", func(t *testing.T) {
		h, p := newTrainedHedger(t, new(eventRecorder)), retry.Policy{Budget: new(retry.Budget), MaxElapsed: time.Minute}
		var failing sync.WaitGroup
		defer failing.Wait()
		for range 100 {
			failing.Go(func() { runAttemptWith(t, p, errBoom) })
		}
		time.Sleep(sec)
		_, err := retry.Do(t.Context(), p, retry.Hedge(h, newOpFromSpecs(attemptSpec{sec, nil}), nil))
		require.NoError(t, err)
	})
	runInBubble(t, "no hedged attempt starts while the throttle is limiting", func(t *testing.T) {
		h, p := newTrainedHedger(t, new(eventRecorder)), newThrottledPolicy()
		runAttemptWith(t, p, retry.After(0, errBoom))
		_, err := retry.Do(t.Context(), p, retry.Hedge(h, newOpFromSpecs(attemptSpec{sec, nil}), nil))
		require.NoError(t, err)
	})
	runInBubble(t, "its first call gets no hedged attempt", func(t *testing.T) {
		_, err := retry.Hedge(&retry.Hedger{Extra: 1}, newOpFromSpecs(attemptSpec{time.Hour, nil}), nil)(t.Context())
		require.NoError(t, err)
	})
}

func TestHedger_InvalidFieldsPanic(t *testing.T) {
	for expected, h := range map[string]*retry.Hedger{
		"must not be nil":      nil,
		"Hedger.Extra is 5":    {Extra: 5},
		"Hedger.Extra is -0.1": {Extra: -0.1},
		"Hedger.Extra is NaN":  {Extra: math.NaN()},
	} {
		assert.Contains(t, capturePanic(func() { retry.Hedge(h, newOpFromSpecs(), nil) }), expected)
	}
}

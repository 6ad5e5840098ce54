package retry_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

var (
	anyDelay = rapid.OneOf(newDurationGenerator(0, time.Minute), newDurationGenerator(0, 10), newDurationGenerator(math.MaxInt64-10, math.MaxInt64), newDurationGenerator(0, math.MaxInt64))
	anyCap   = rapid.Map(anyDelay, func(d time.Duration) time.Duration { return max(d, 1) })
	anyRetry = rapid.OneOf(rapid.IntRange(1, 12), rapid.IntRange(1, 70), rapid.IntRange(1, math.MaxInt))
)

func newDurationGenerator(lo, hi time.Duration) *rapid.Generator[time.Duration] {
	return rapid.Map(rapid.Int64Range(int64(lo), int64(hi)), func(n int64) time.Duration { return time.Duration(n) })
}

func drawGrowing(t *rapid.T) retry.Schedule {
	factor := rapid.Float64Range(1, 8).Draw(t, "factor")
	return rapid.SampledFrom([]retry.Schedule{retry.Exponential(factor), retry.DoubleExponential(factor), retry.Fibonacci()}).Draw(t, "source")
}

func drawSource(t *rapid.T) retry.Schedule {
	a, b := anyDelay.Draw(t, "a"), anyDelay.Draw(t, "b")
	return rapid.SampledFrom([]retry.Schedule{
		drawGrowing(t), drawGrowing(t).From(max(a, 1)), {}, retry.Linear(a), retry.Constant(a),
		retry.Random(min(a, b), max(a, b)), retry.Steps(a, b, a/2),
	}).Draw(t, "source")
}

type combinator = func(retry.Schedule) retry.Schedule

// drawCombinators returns one of each kind of combinator that fits any schedule.
func drawCombinators(t *rapid.T) []combinator {
	ceiling, floor := anyCap.Draw(t, "cap"), anyDelay.Draw(t, "floor")
	jitter, full := rapid.Float64Range(0, 1).Draw(t, "jitter"), rapid.Bool().Draw(t, "full")
	limit, seed := rapid.IntRange(0, 50).Draw(t, "limit"), rapid.Uint64().Draw(t, "seed")
	return []combinator{
		func(s retry.Schedule) retry.Schedule { return s.Cap(ceiling) },
		func(s retry.Schedule) retry.Schedule { return s.Floor(floor) },
		func(s retry.Schedule) retry.Schedule { return s.Limit(limit) },
		func(s retry.Schedule) retry.Schedule { return s.Seed(seed) },
		func(s retry.Schedule) retry.Schedule {
			if full {
				return s.FullJitter()
			}
			return s.Jitter(jitter)
		},
	}
}

func applyCombinators(s retry.Schedule, combinators []combinator) retry.Schedule {
	for _, c := range combinators {
		s = c(s)
	}
	return s
}

func drawModified(t *rapid.T, s retry.Schedule) retry.Schedule {
	return applyCombinators(s, rapid.SliceOfN(rapid.SampledFrom(drawCombinators(t)), 0, 4).Draw(t, "combinators"))
}

func drawNestedSchedule(t *rapid.T, depth int) retry.Schedule {
	switch rapid.IntRange(0, min(depth, 1)*4).Draw(t, "shape") {
	case 2:
		return drawModified(t, drawFinite(t, depth-1).Then(drawNestedSchedule(t, depth-1)))
	case 3:
		return drawModified(t, retry.Max(drawNestedSchedule(t, depth-1), drawNestedSchedule(t, depth-1)))
	case 4:
		return drawModified(t, retry.Min(drawNestedSchedule(t, depth-1), drawNestedSchedule(t, depth-1)))
	default:
		return drawModified(t, drawSource(t))
	}
}

func drawFinite(t *rapid.T, depth int) retry.Schedule {
	return drawNestedSchedule(t, depth).Limit(rapid.IntRange(0, 8).Draw(t, "length"))
}

func drawSchedule(t *rapid.T) retry.Schedule { return drawNestedSchedule(t, 3) }

type point struct {
	lo, hi, seeded time.Duration
	ok             bool
}

// sampleBounds samples what a user can see of s.
func sampleBounds(s retry.Schedule) (points []point) {
	seeded := s.Seed(7)
	for n := 1; n <= 60; n++ {
		var p point
		p.lo, p.hi, p.ok = s.Bounds(n)
		p.seeded, _ = seeded.Delay(n)
		points = append(points, p)
	}
	length, finite := s.Len()
	return append(points, point{lo: time.Duration(length), ok: finite})
}

func requireSame(t *rapid.T, a, b retry.Schedule) {
	require.Equal(t, sampleBounds(a), sampleBounds(b), "%v and %v", a, b)
}

func requireSameRanges(t *rapid.T, a, b retry.Schedule) {
	x, y := sampleBounds(a), sampleBounds(b)
	for i := range x {
		x[i].seeded, y[i].seeded = 0, 0
	}
	require.Equal(t, x, y, "%v and %v", a, b)
}

func TestDelay_LiesWithinBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, n := drawSchedule(t), anyRetry.Draw(t, "n")
		lo, hi, inRange := s.Bounds(n)
		d, ok := s.Delay(n)
		length, finite := s.Len()
		require.Equal(t, !finite || n <= length, ok)
		require.Equal(t, ok, inRange)
		require.True(t, 0 <= lo && lo <= d && d <= hi, "%v: %v in %v..%v", s, d, lo, hi)
	})
}

func TestCap_HoldsInAnyCombinatorOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ceiling := anyCap.Draw(t, "cap")
		s := drawModified(t, drawSchedule(t).Cap(ceiling))
		_, hi, _ := s.Bounds(anyRetry.Draw(t, "n"))
		require.LessOrEqual(t, hi, ceiling, s)
		for _, d := range collectDelays(s, 40) {
			require.LessOrEqual(t, d, ceiling, s)
		}
	})
}

func TestFloor_HoldsUnlessCapIsLower(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		floor, ceiling := anyDelay.Draw(t, "floor"), anyCap.Draw(t, "cap")
		s := drawCombinators(t)[4](drawGrowing(t).Floor(floor).Cap(ceiling))
		lo, _, _ := s.Bounds(anyRetry.Draw(t, "n"))
		require.GreaterOrEqual(t, lo, min(floor, ceiling), s)
	})
}

func TestJitter_AppliesAtCapAndFloor(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit, fraction := newDurationGenerator(sec, time.Hour).Draw(t, "limit"), rapid.Float64Range(0.01, 1).Draw(t, "jitter")
		held := rapid.SampledFrom([]retry.Schedule{
			retry.Exponential(2).From(limit).Cap(limit), retry.Constant(ms).Floor(limit), retry.Constant(limit),
		}).Draw(t, "held")
		s := rapid.SampledFrom([]retry.Schedule{held.Jitter(fraction), held.FullJitter()}).Draw(t, "jittered")
		lo, hi, _ := s.Bounds(1)
		require.Less(t, lo, hi)
		// Short runs take the iterator's own path, and Delay takes the other.
		var ranged, direct [4]int
		quarter := func(d time.Duration) time.Duration { return 4 * (d - lo) / (hi - lo + 1) }
		for range 100 {
			for n, d := range s.Limit(10).Delays() {
				ranged[quarter(d)]++
				d, _ = s.Delay(n)
				direct[quarter(d)]++
			}
		}
		for i := range 4 {
			require.InDelta(t, 250, ranged[i], 100, s) // over 7 standard deviations
			require.InDelta(t, 250, direct[i], 100, s)
		}
	})
}

func TestCombinators_Commute(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, combinators := drawSchedule(t), drawCombinators(t)
		if rapid.Bool().Draw(t, "with From") {
			first := anyCap.Draw(t, "first")
			s, combinators = drawGrowing(t), append(combinators, func(s retry.Schedule) retry.Schedule { return s.From(first) })
		}
		requireSame(t, applyCombinators(s, combinators), applyCombinators(s, rapid.Permutation(combinators).Draw(t, "order")))
	})
}

func TestCombinators_RepeatedCallsEqualOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, a, b := drawSchedule(t), anyCap.Draw(t, "a"), anyCap.Draw(t, "b")
		i, j := anyRetry.Draw(t, "i"), anyRetry.Draw(t, "j")
		requireSame(t, s.Cap(a).Cap(b), s.Cap(min(a, b)))
		requireSame(t, s.Floor(a).Floor(b), s.Floor(max(a, b)))
		requireSame(t, s.Limit(i).Limit(j), s.Limit(min(i, j)))
		requireSame(t, s.FullJitter().Jitter(0.3), s.Jitter(0.3))
	})
}

func TestThen_IsAssociative(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b, c := drawFinite(t, 2), drawFinite(t, 2), drawSchedule(t)
		requireSame(t, a.Then(b).Then(c), a.Then(b.Then(c)))
		requireSame(t, retry.Steps().Then(c), c)
	})
}

func TestMaxAndMin_FormALattice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b, c := drawNestedSchedule(t, 2), drawNestedSchedule(t, 2), drawNestedSchedule(t, 2)
		for _, join := range []func(a, b retry.Schedule) retry.Schedule{retry.Max, retry.Min} {
			requireSame(t, join(a, a), a)
			requireSame(t, join(a, b), join(b, a))
			requireSame(t, join(join(a, b), c), join(a, join(b, c)))
		}
		requireSameRanges(t, retry.Max(a, retry.Min(a, b)), a)
		requireSameRanges(t, retry.Min(a, retry.Max(a, b)), a)
	})
}

func TestDelays_AgreesWithDelay(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		slow := retry.Exponential(rapid.Float64Range(1, 1.3).Draw(t, "factor")).Jitter(0.3)
		s := rapid.SampledFrom([]retry.Schedule{drawSchedule(t), slow}).Draw(t, "s").Seed(rapid.Uint64().Draw(t, "seed"))
		stop, seen := rapid.IntRange(1, 80).Draw(t, "break at"), 0
		for n, d := range s.Delays() {
			seen++
			want, _ := s.Delay(seen)
			require.Equal(t, seen, n)
			require.Equal(t, want, d, s)
			if n == stop {
				break // the runtime panics if the iterator goes on
			}
		}
		if length, finite := s.Len(); finite {
			stop = min(stop, length)
		}
		require.Equal(t, stop, seen)
	})
}

func TestCombinators_LeaveReceiverUnchanged(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		parent := drawSchedule(t)
		before := sampleBounds(parent)
		applyCombinators(parent, drawCombinators(t))
		applyCombinators(retry.Max(parent, parent.Limit(1).Then(parent)), drawCombinators(t))
		require.Equal(t, before, sampleBounds(parent))
	})
}

func TestText_RoundTripsAnySchedule(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawSchedule(t)
		parsed, err := retry.ParseSchedule(s.String())
		require.NoError(t, err)
		require.Equal(t, s.String(), parsed.String())
		requireSame(t, s, parsed)
	})
}

func TestLimit_GivesOneMoreAttemptThanDelays(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(0, 40).Draw(t, "n")
		s := drawGrowing(t).Cap(time.Hour).Limit(n)
		require.Len(t, collectDelays(s, 100), n)
		rapid.SyncTest(t, func(t *rapid.T) {
			work, attempts := newFakeOp(errBoom), 0
			_, err := retry.Do(context.Background(), s, work.op)
			require.ErrorIs(t, err, retry.ErrExhausted)
			for range s.Attempts(context.Background()) {
				attempts++
			}
			require.Len(t, work.calls, n+1)
			require.Equal(t, n+1, attempts)
		})
	})
}

func TestDo_FollowsScheduleWithinLimits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawSchedule(t).Cap(time.Minute).Limit(20).Seed(1)
		maxElapsed, timeout := newDurationGenerator(0, 5*time.Minute).Draw(t, "MaxElapsed"), newDurationGenerator(1, 10*time.Minute).Draw(t, "timeout")
		takes := newDurationGenerator(0, sec).Draw(t, "takes")
		want := []time.Duration{0}
		for _, d := range s.Delays() {
			next := want[len(want)-1] + takes + d
			if next >= timeout || maxElapsed > 0 && next > maxElapsed {
				break
			}
			want = append(want, next)
		}
		rapid.SyncTest(t, func(t *rapid.T) {
			ctx, cancel := context.WithTimeout(context.Background(), timeout)
			defer cancel()
			work := newFakeOp(errBoom)
			work.takes = takes
			_, err := retry.Do(ctx, retry.Policy{Schedule: s, MaxElapsed: maxElapsed}, work.op)
			require.ErrorIs(t, err, errBoom)
			require.Equal(t, want, work.calls)
			require.Equal(t, want[len(want)-1]+takes, work.elapsed(), "no wait follows the last attempt")
		})
	})
}

// A readerOp returns a reader, so that a leaked result shows as one that was never closed.
type readerOp = retry.Op[io.ReadCloser]

// An opTree generates randomly nested combinators. Each is wrapped in a check of its invariants.
type opTree struct {
	t            *rapid.T         // only for drawing
	timeoutCount int              // drawn so far
	limiters     []*retry.Limiter // shared by every level
	balancers    []*retry.Balancer[int]

	mu         sync.Mutex
	violations []string
	results    []*stream
}

func TestCombinators_KeepInvariantsInAnyNesting(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			tree := &opTree{t: t, limiters: []*retry.Limiter{{Min: 1, Max: 1}, {Min: 2, Max: 2}, {}}}
			op := tree.drawOpAtDepth(4)
			for range rapid.IntRange(1, 4).Draw(t, "calls") {
				tree.runCall(op, drawOne(t, "cancel after", 50*ms, 5*sec, 10*time.Minute))
			}
			// Losing hedged attempts end now. The bubble fails if any goroutine is left after that.
			time.Sleep(time.Hour)
			tree.mu.Lock()
			defer tree.mu.Unlock()
			require.Empty(t, tree.violations)
			for _, limiter := range tree.limiters {
				stats := limiter.Stats()
				require.Zero(t, stats.InFlight+stats.Queued, "every slot is released: %+v", stats)
			}
			for _, balancer := range tree.balancers {
				for _, stats := range balancer.Stats() {
					require.Zero(t, stats.InFlight, "every attempt on endpoint %d has ended", stats.Endpoint)
				}
			}
			for _, result := range tree.results {
				require.EqualValues(t, 1, result.closes.Load(), "each result is returned or discarded, once")
			}
		})
	})
}

func drawOne[V any](t *rapid.T, label string, values ...V) V {
	return rapid.SampledFrom(values).Draw(t, label)
}

func (tree *opTree) checkInvariant(isSatisfied bool, format string, args ...any) {
	if isSatisfied {
		return
	}
	tree.mu.Lock()
	defer tree.mu.Unlock()
	tree.violations = append(tree.violations, fmt.Sprintf(format, args...))
}

// runCall runs the whole tree. It cancels instead of setting a deadline, which would be a
// limit on the unlimited loops.
func (tree *opTree) runCall(op readerOp, cancelAfter time.Duration) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	timer := time.AfterFunc(cancelAfter, cancel)
	result, err := op(ctx)
	isUncanceled := timer.Stop()
	if err != nil {
		return
	}
	defer result.Close()
	time.Sleep(time.Minute)
	_, err = result.Read(make([]byte, 1))
	tree.checkInvariant(err == nil || !isUncanceled, "the result can't be read: %v", err)
}

func (tree *opTree) drawOpAtDepth(depth int) readerOp {
	kinds := []string{"op", "HTTP", "Do", "Guard", "Hedge", "Failover", "Fallback", "Balancer", "unlimited Do"}
	switch {
	case depth == 0:
		kinds = kinds[:2]
	case depth > 2:
		kinds = kinds[2:]
	}
	switch drawOne(tree.t, "kind", kinds...) {
	case "HTTP":
		return tree.drawClient()
	case "Do":
		return tree.drawLoop(tree.drawOpAtDepth(depth - 1))
	case "unlimited Do":
		return tree.drawUnlimitedLoop(tree.drawOpAtDepth(depth - 1))
	case "Guard":
		b := &retry.Breaker{Trip: retry.Consecutive(drawOne(tree.t, "trip", 1, 3))}
		return retry.Guard(b, tree.drawOpAtDepth(depth-1))
	case "Hedge":
		return tree.drawHedge(tree.drawOpAtDepth(depth - 1))
	case "Balancer":
		return tree.newBalancedOp(tree.drawOpAtDepth(depth-1), tree.drawOpAtDepth(depth-1))
	case "Failover":
		return tree.newFailoverOp(tree.drawOpAtDepth(depth-1), tree.drawOpAtDepth(depth-1))
	case "Fallback":
		op, fallback := tree.drawOpAtDepth(depth-1), tree.drawOpAtDepth(depth-1)
		return retry.Fallback(op, func(ctx context.Context, _ error) (io.ReadCloser, error) { return fallback(ctx) })
	default:
		return tree.drawOp()
	}
}

// A scriptedResponse is one response of a service. After the last, the service succeeds at once.
type scriptedResponse struct {
	Latency        time.Duration
	Outcome        string
	IgnoresContext bool
}

// drawService returns a function that waits for the next scripted response, and returns its outcome.
func (tree *opTree) drawService(outcomes ...string) func(context.Context) (string, error) {
	responses := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) scriptedResponse {
		return scriptedResponse{drawOne(t, "latency", 0, 10*ms, 3*sec), drawOne(t, "outcome", outcomes...), rapid.Bool().Draw(t, "ignores context")}
	}), 0, 12).Draw(tree.t, "responses")
	var responseCount atomic.Int32
	return func(ctx context.Context) (string, error) {
		next := scriptedResponse{Outcome: "success"}
		if i := int(responseCount.Add(1)) - 1; i < len(responses) {
			next = responses[i]
		}
		if next.IgnoresContext {
			ctx = context.WithoutCancel(ctx)
		}
		select {
		case <-time.After(next.Latency):
			return next.Outcome, nil
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}

func (tree *opTree) newResult(ctx context.Context) *stream {
	tree.mu.Lock()
	defer tree.mu.Unlock()
	if ctx.Err() != nil { // the service ignored ctx and responded late, so the reader can't depend on ctx
		ctx = context.Background()
	}
	result := &stream{ctx: ctx}
	tree.results = append(tree.results, result)
	return result
}

// nearestLoopKey is the context key for the monitor of the nearest loop.
type nearestLoopKey struct{}

func (tree *opTree) drawOp() readerOp {
	serve := tree.drawService("failure", "failure", "success", "Permanent", "wait", "long wait", "Progress")
	return func(ctx context.Context) (io.ReadCloser, error) {
		outcome, err := serve(ctx)
		switch outcome {
		case "success":
			return tree.newResult(ctx), nil
		case "failure":
			err = errBoom
		case "Permanent":
			err = retry.Permanent(errBoom)
		case "wait":
			err = retry.After(sec, errBoom)
		case "long wait":
			err = retry.After(time.Hour, errBoom)
		case "Progress":
			err = retry.Progress(errBoom)
			if loop, ok := ctx.Value(nearestLoopKey{}).(*callMonitor); ok {
				loop.restartCount.Add(1)
			}
		}
		return nil, err
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func (tree *opTree) drawClient() readerOp {
	serve := tree.drawService("503", "429", "dropped", "success", "404")
	statuses := map[string]int{"success": http.StatusOK, "404": http.StatusNotFound, "429": http.StatusTooManyRequests, "503": http.StatusServiceUnavailable}
	retries := rapid.IntRange(0, 3).Draw(tree.t, "retries")
	base := func(req *http.Request) (*http.Response, error) {
		tree.checkInvariant(retryhttp.Attempt(req) <= retries+1, "the client exceeded its Limit(%d)", retries)
		outcome, err := serve(req.Context())
		if err != nil {
			return nil, err
		}
		resp := &http.Response{StatusCode: statuses[outcome], Header: http.Header{}, Body: http.NoBody, ContentLength: -1, Request: req}
		switch outcome {
		case "dropped":
			return nil, io.ErrUnexpectedEOF
		case "success":
			resp.Body = tree.newResult(req.Context())
		}
		return resp, nil
	}
	transport := &retryhttp.Transport{
		Base:     roundTripFunc(base),
		Policy:   retry.Policy{Schedule: retry.Constant(100 * ms).Limit(retries), AttemptTimeout: tree.drawTimeout()},
		Throttle: rapid.Bool().Draw(tree.t, "throttle"),
	}
	transport.Policy.Limiter = tree.drawLimiter()
	if rapid.Bool().Draw(tree.t, "resolver") {
		transport.Resolver = retryhttp.NewStaticResolver("service.test", "http://a.test", "http://b.test")
	}
	if rapid.Bool().Draw(tree.t, "breakers") {
		transport.Breakers = new(retry.Group)
	}
	return func(ctx context.Context) (io.ReadCloser, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://service.test/", nil)
		if err != nil {
			return nil, err
		}
		resp, err := transport.RoundTrip(req)
		if err != nil {
			tree.checkInvariant(!retry.IsPermanent(err), "the client's own mark reached its caller: %v", err)
			return nil, err
		}
		if resp.StatusCode != http.StatusOK {
			_ = resp.Body.Close()
			return nil, errBoom
		}
		return resp.Body, nil
	}
}

// A callMonitor observes the calls that one run of a combinator makes.
type callMonitor struct {
	*opTree
	name         string
	callCount    atomic.Int32
	restartCount atomic.Int32              // by Progress
	permanentAt  atomic.Pointer[time.Time] // when a call first ended in Permanent
}

// wrapOp counts the calls of op, and checks that none starts after Permanent.
func (monitor *callMonitor) wrapOp(op readerOp) readerOp {
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor.callCount.Add(1)
		if permanentAt := monitor.permanentAt.Load(); permanentAt != nil {
			// A hedged attempt may start at the very instant that another fails.
			monitor.checkInvariant(monitor.name == "Hedge" && permanentAt.Equal(time.Now()), "%s continued after Permanent", monitor.name)
		}
		result, err := op(ctx)
		if retry.IsPermanent(err) {
			monitor.permanentAt.CompareAndSwap(nil, new(time.Now()))
		}
		return result, err
	}
}

// checkResult checks the invariants that hold for every combinator, at the end of a run.
func (monitor *callMonitor) checkResult(ctx context.Context, err error, maxCalls int) {
	calls := int(monitor.callCount.Load())
	monitor.checkInvariant(calls <= maxCalls, "%s made %d calls, past its limit of %d", monitor.name, calls, maxCalls)
	if err != nil && ctx.Err() == nil {
		monitor.checkInvariant(retry.IsPermanent(err) == (monitor.permanentAt.Load() != nil), "%s dropped or added Permanent: %v", monitor.name, err)
	}
}

// drawTimeout returns 0, or about a second. No two are equal, or either might fire first.
func (tree *opTree) drawTimeout() time.Duration {
	tree.timeoutCount++
	return drawOne(tree.t, "timeout", 0, sec+time.Duration(tree.timeoutCount))
}

// drawLimiter returns one of the shared limiters, or nil.
func (tree *opTree) drawLimiter() *retry.Limiter {
	if index := rapid.IntRange(-2, len(tree.limiters)-1).Draw(tree.t, "limiter"); index >= 0 {
		return tree.limiters[index]
	}
	return nil
}

func (tree *opTree) drawPolicy(s retry.Schedule) retry.Policy {
	p := retry.Policy{Schedule: s, AttemptTimeout: tree.drawTimeout(), WaitWhenOpen: rapid.Bool().Draw(tree.t, "wait when open")}
	if rapid.Bool().Draw(tree.t, "budget") {
		p.Budget = &retry.Budget{Burst: 1}
	}
	p.Limiter = tree.drawLimiter()
	return p
}

func (tree *opTree) drawLoop(op readerOp) readerOp {
	retries := rapid.IntRange(0, 3).Draw(tree.t, "retries")
	p := tree.drawPolicy(retry.Constant(100 * ms).Limit(retries))
	p.MaxElapsed = drawOne(tree.t, "MaxElapsed", 0, 2*sec)
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor, start := &callMonitor{opTree: tree, name: "Do"}, time.Now()
		timed := func(ctx context.Context) (io.ReadCloser, error) {
			if p.Limiter != nil && p.Limiter.Max > 0 {
				stats := p.Limiter.Stats()
				tree.checkInvariant(stats.InFlight <= stats.Limit, "a bulkhead was exceeded: %+v", stats)
			}
			isTimeLimited := p.MaxElapsed > 0 && monitor.restartCount.Load() == 0 && p.Limiter == nil // queue time is exempt
			tree.checkInvariant(!isTimeLimited || time.Since(start) <= p.MaxElapsed, "an attempt started after MaxElapsed")
			return op(ctx)
		}
		result, err := retry.Do(context.WithValue(ctx, nearestLoopKey{}, monitor), p, monitor.wrapOp(timed))
		monitor.checkResult(ctx, err, (retries+1)*int(monitor.restartCount.Load()+1))
		return result, err
	}
}

func (tree *opTree) drawUnlimitedLoop(op readerOp) readerOp {
	p := tree.drawPolicy(retry.Constant(sec))
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor := &callMonitor{opTree: tree, name: "an unlimited Do"}
		result, err := retry.Do(context.WithValue(ctx, nearestLoopKey{}, monitor), p, monitor.wrapOp(op))
		monitor.checkResult(ctx, err, int(monitor.callCount.Load()))
		tree.checkInvariant(err == nil || ctx.Err() != nil || monitor.permanentAt.Load() != nil, "an unlimited Do gave up: %v", err)
		return result, err
	}
}

func (tree *opTree) drawHedge(op readerOp) readerOp {
	hedger := drawOne(tree.t, "hedger", nil, &retry.Hedger{Extra: 1})
	var discard func(io.ReadCloser)
	if rapid.Bool().Draw(tree.t, "discard") {
		discard = func(r io.ReadCloser) { _ = r.Close() }
	}
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor := &callMonitor{opTree: tree, name: "Hedge"}
		hedged, maxAttempts := retry.Hedge(retry.Steps(5*ms, sec), monitor.wrapOp(op), discard), 3
		if hedger != nil {
			hedged, maxAttempts = retry.Hedge(hedger, monitor.wrapOp(op), discard), 2
		}
		result, err := hedged(ctx)
		monitor.checkResult(ctx, err, maxAttempts)
		return result, err
	}
}

func (tree *opTree) newFailoverOp(a, b readerOp) readerOp {
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor := &callMonitor{opTree: tree, name: "Failover"}
		result, err := retry.Failover(monitor.wrapOp(a), monitor.wrapOp(b))(ctx)
		monitor.checkResult(ctx, err, 2)
		hasCalledAll := monitor.callCount.Load() == 2
		tree.checkInvariant(err == nil || hasCalledAll || ctx.Err() != nil || monitor.permanentAt.Load() != nil, "Failover skipped an op: %v", err)
		return result, err
	}
}

func (tree *opTree) newBalancedOp(ops ...readerOp) readerOp {
	balancer := new(retry.Balancer[int])
	balancer.SetEndpoints(0, 1)
	tree.balancers = append(tree.balancers, balancer)
	return func(ctx context.Context) (io.ReadCloser, error) {
		monitor := &callMonitor{opTree: tree, name: "Balancer"}
		result, err := balancer.RouteOp(func(ctx context.Context, index int) (io.ReadCloser, error) {
			return monitor.wrapOp(ops[index])(ctx)
		})(ctx)
		monitor.checkResult(ctx, err, 1)
		return result, err
	}
}

package retry

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/retry/retry/internal/balancing"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/concurrencylimit"
	"github.com/retry/retry/internal/outcome"
	"github.com/retry/retry/internal/quantile"
	"github.com/retry/retry/internal/resultctx"
)

// Hedge returns an Op that reduces tail latency by running concurrent attempts of
// op. The op must be safe to run more than once.
//
// Most callers should pass a [*Hedger] as the plan. It learns when to start a
// hedged attempt, and bounds the extra load. With a [Schedule], which must end,
// another attempt starts after each delay, or at once when one fails. None starts
// after a [Permanent] error, a Retry-After delay or a breaker's rejection.
//
// The first success wins, and the other attempts are canceled. A failure is
// returned only when every attempt has failed, as an [*Error]. When the caller's
// context ends, Hedge returns without waiting for the attempts.
//
// The value that Hedge returns stays usable, also beside an error: its context
// follows the rule for a success under [Policy.AttemptTimeout].
//
// An attempt may succeed after it has lost, even after Hedge has returned. Its
// result is then passed to discard. If discard is nil, Hedge closes a result that
// is an [io.ReadCloser], has one as its Body, or is a cursor such as *sql.Rows. It
// always closes such a result when it drops one along with an error.
//
// A panic in an attempt is raised again in the caller, as an error that has the
// attempt's stack. If Hedge has returned, it is raised in the attempt's goroutine.
func Hedge[T any, P Schedule | *Hedger](plan P, op Op[T], discard func(T)) Op[T] {
	var runAttempts func(*hedgedCall[T])
	switch plan := any(plan).(type) {
	case Schedule:
		plan.applyDefault()
		if plan.retries == unlimited {
			panicInvalidArgument("the schedule must end, so give it a Limit", "Hedge", plan)
		}
		runAttempts = func(c *hedgedCall[T]) { c.runWithSchedule(&plan) }
	case *Hedger:
		plan.validateFields()
		runAttempts = func(c *hedgedCall[T]) { c.runWithHedger(plan) }
	}
	if discard == nil {
		discard = resultctx.Close[T]
	}
	return func(ctx context.Context) (T, error) {
		ctx = balancing.WithHistory(ctx) // so that a Balancer sends the attempts to different endpoints
		c := hedgedCall[T]{ctx: ctx, op: op, discard: discard, results: make(chan hedgedResult[T]), done: make(chan struct{})}
		defer c.cancelLosers()
		if ctx.Err() == nil {
			runAttempts(&c)
		}
		return c.buildResult()
	}
}

// A hedgedCall is one call of a hedged op. The attempts' goroutines use only the
// first group of fields. The rest belong to the caller's goroutine.
type hedgedCall[T any] struct {
	ctx     context.Context
	op      Op[T]
	discard func(T)
	results chan hedgedResult[T] // unbuffered, so a result is either received or known to be late
	done    chan struct{}        // closed when Hedge returns

	cancels       []context.CancelFunc // one for each attempt started
	finishedCount int
	rejectedCount int
	best          hedgedResult[T] // the success, or else the failure to report
	hasProgress   bool            // a failure was marked with Progress
	stopReason    error           // why no more attempts may start
}

// runWithSchedule starts an attempt after each delay or failure, and waits for them.
func (c *hedgedCall[T]) runWithSchedule(s *Schedule) {
	for !c.isDecided() && c.stopReason == nil {
		if !c.startAttempt(func() bool { return true }) {
			c.waitForOne(nil)
			continue
		}
		delay, hasNext := s.sampleDelay(len(c.cancels))
		if !hasNext {
			break
		}
		c.waitForOne(time.After(delay))
	}
	c.waitForAll()
}

// runWithHedger starts one attempt, adds a second if that is slow, and waits for them.
func (c *hedgedCall[T]) runWithHedger(h *Hedger) {
	startTime := clock.Now()
	hedgeDelay, isSampled := h.beginCall()
	defer func() { h.endCall(isSampled, clock.Now()-startTime, c.hasSucceeded()) }()
	c.startAttempt(func() bool { return true })
	// A call that gets no token tries again later, as the slowest calls gain the most.
	for delay := hedgeDelay; delay > 0; delay = addSaturating(delay, delay) {
		c.waitForOne(time.After(delay))
		if c.finishedCount > 0 || c.isDecided() {
			break
		}
		if !isHedgingSuspended(c.ctx) && c.startAttempt(h.takeToken) {
			elapsed := clock.Now() - startTime
			h.emitEvent(c.ctx, Event{Kind: Hedged, Attempt: 1, Delay: elapsed, Elapsed: elapsed})
			break
		}
	}
	c.waitForAll()
	if c.hasSucceeded() && c.best.attempt > 1 {
		h.emitEvent(c.ctx, Event{Kind: HedgeWon, Attempt: 2, Elapsed: clock.Now() - startTime})
	}
}

func (c *hedgedCall[T]) hasSucceeded() bool { return c.best.attempt > 0 && c.best.err == nil }

// isDecided reports whether the running attempts can no longer change the result.
func (c *hedgedCall[T]) isDecided() bool { return c.hasSucceeded() || c.ctx.Err() != nil }

// startAttempt starts an attempt if takeToken returns true. Under a Limiter, an attempt
// that would run beside another also needs a slot of its own.
func (c *hedgedCall[T]) startAttempt(takeToken func() bool) (isStarted bool) {
	parent := c.ctx
	slot, hasSlot := concurrencylimit.TryAcquireNested(parent)
	if !hasSlot && c.finishedCount < len(c.cancels) || !takeToken() {
		slot.Release(outcome.Excluded)
		return false
	}
	if slot != nil {
		parent = slot
	}
	ctx, cancel := resultctx.Begin[T](shiftFailover(parent, len(c.cancels)))
	c.cancels = append(c.cancels, cancel)
	go c.runAttempt(ctx, cancel, slot, len(c.cancels))
	return true
}

// waitForOne waits for an attempt's result, the timeout or the end of the context.
func (c *hedgedCall[T]) waitForOne(timeout <-chan time.Time) {
	select {
	case result := <-c.results:
		c.finishedCount++
		c.recordResult(result)
	case <-timeout:
	case <-c.ctx.Done():
	}
}

// waitForAll waits until the call is decided or every attempt has failed.
func (c *hedgedCall[T]) waitForAll() {
	for !c.isDecided() && c.finishedCount < len(c.cancels) {
		c.waitForOne(nil)
	}
}

var (
	errHedgePermanent  = &reasonError{"hedging stopped: an attempt returned a Permanent error", ErrExhausted}
	errHedgeRetryAfter = &reasonError{"hedging stopped: an attempt returned a Retry-After delay", ErrExhausted}
)

// recordResult keeps result if it is the best so far, and drops it otherwise.
func (c *hedgedCall[T]) recordResult(result hedgedResult[T]) {
	if !result.hasReturned {
		c.replaceBest(hedgedResult[T]{})
		result.propagateExit()
	}
	if result.err == nil {
		c.replaceBest(result)
		return
	}
	failure, rejection := splitRejection(result.err)
	if rejection != nil {
		c.stopReason = rejection
	}
	if failure == nil {
		c.rejectedCount++
		c.dropFailure(result)
		return
	}
	result.err = failure
	m := readMarks(failure)
	c.hasProgress = c.hasProgress || m.hasProgress
	switch {
	case c.stopReason != nil:
	case m.isPermanent:
		c.stopReason = errHedgePermanent
	case m.hasRetryAfter:
		c.stopReason = errHedgeRetryAfter
	}
	if isMoreRestrictive(readMarks(c.best.err), m) {
		c.dropFailure(result)
		return
	}
	c.replaceBest(result)
}

func (c *hedgedCall[T]) replaceBest(result hedgedResult[T]) {
	if c.best.attempt > 0 {
		c.dropFailure(c.best)
	}
	c.best = result
}

func (c *hedgedCall[T]) dropFailure(result hedgedResult[T]) {
	resultctx.Close(result.value)
	c.cancels[result.attempt-1]()
}

// isMoreRestrictive reports whether a restricts an outer loop more than b does.
func isMoreRestrictive(a, b marks) bool {
	switch {
	case a.isPermanent != b.isPermanent:
		return a.isPermanent
	case a.hasRetryAfter != b.hasRetryAfter:
		return a.hasRetryAfter
	default:
		return a.retryAfter > b.retryAfter
	}
}

func (c *hedgedCall[T]) buildResult() (T, error) {
	if c.hasSucceeded() {
		return c.best.value, nil
	}
	last := c.best.err
	if c.hasProgress {
		last = Progress(last)
	}
	reason := cmp.Or[error](getContextError(c.ctx), c.stopReason, errRetryLimit)
	return c.best.value, &Error{Attempts: len(c.cancels) - c.rejectedCount, Reason: reason, Last: last}
}

func (c *hedgedCall[T]) cancelLosers() {
	close(c.done)
	for i, cancel := range c.cancels {
		if i+1 != c.best.attempt {
			cancel()
		}
	}
}

// runAttempt is the goroutine of one attempt.
func (c *hedgedCall[T]) runAttempt(ctx context.Context, cancel context.CancelFunc, slot *concurrencylimit.Slot, attempt int) {
	result := hedgedResult[T]{attempt: attempt}
	defer func() {
		if recovered := recover(); recovered != nil {
			result.err = newPanicError(recovered)
		}
		slot.Release(outcome.Excluded)
		result.value = resultctx.Keep(ctx, cancel, result.value)
		c.deliverResult(result)
	}()
	result.value, result.err = c.op(ctx)
	result.hasReturned = true
}

// deliverResult sends result to the caller, or disposes of it if Hedge has returned.
func (c *hedgedCall[T]) deliverResult(result hedgedResult[T]) {
	select {
	case c.results <- result:
		return
	case <-c.done:
	}
	switch {
	case !result.hasReturned:
		result.propagateExit()
	case result.err == nil:
		c.discard(result.value)
	default:
		resultctx.Close(result.value)
	}
}

// A hedgedResult is how one attempt ended.
type hedgedResult[T any] struct {
	attempt     int // from 1
	value       T
	err         error
	hasReturned bool // if not, err is the panic, or nil for runtime.Goexit
}

// propagateExit repeats the attempt's panic or runtime.Goexit in this goroutine.
func (r hedgedResult[T]) propagateExit() {
	if r.err != nil {
		panic(r.err)
	}
	runtime.Goexit()
}

// newPanicError describes a recovered panic, with the stack that it came from.
func newPanicError(recovered any) error {
	cause, ok := recovered.(error)
	if !ok {
		cause = fmt.Errorf("%v", recovered)
	}
	return fmt.Errorf("retry: a hedged call panicked: %w\n\n%s", cause, debug.Stack())
}

// A Hedger learns when a call is unusually slow, and bounds the extra load of
// hedging. Pass it to [Hedge]. Share one among calls of similar latency.
//
// A slow call gets one hedged attempt. A call is slow once it has taken 10% longer
// than the 1-Extra quantile of 500 recent successful calls. By default that is the
// 95th percentile.
//
// A hedged attempt costs a token, and each call adds Extra tokens. So the extra
// load stays within Extra, even when the whole service slows down.
//
// No hedged attempt starts while the enclosing [Do] has a [Budget] that is delaying
// retries, or a [Throttle] that is limiting. A failure starts none either: Do
// retries failures.
//
// The zero value is ready, and safe for concurrent use. Don't change the fields
// after the first call.
type Hedger struct {
	// Extra is the largest fraction of calls that may get a hedged attempt, from 0 to
	// 1. The default is 0.05. It should exceed the fraction of calls that are slow.
	Extra float64
	// Name appears in events.
	Name string
	// OnEvent is called for each hedged attempt, and for each one that wins. It runs
	// on the caller's goroutine.
	OnEvent func(context.Context, Event)

	mu           sync.Mutex
	latencies    quantile.Window
	runningCount int // calls that have begun and not ended
	sampledCount int // those whose latency will be recorded
	tokens       float64
}

const (
	defaultHedgeExtra = 0.05
	// maxHedgeBurst is the number of tokens that a Hedger may hold beyond those that
	// the running calls added. It lets a few consecutive slow calls all be hedged.
	maxHedgeBurst = 5
	// maxSampledCalls is the most running calls whose latency will be recorded. The
	// slow calls of a large batch end last, and would otherwise fill the window.
	maxSampledCalls = 100
)

func (h *Hedger) validateFields() {
	if h == nil {
		panicInvalidArgument("the Hedger must not be nil", "Hedge", "nil")
	}
	if !(h.Extra >= 0 && h.Extra <= 1) {
		panic(&argumentError{fmt.Sprint("Hedger.Extra is ", h.Extra), "it must be from 0 to 1"})
	}
}

// beginCall counts a call, which must be followed by endCall. hedgeDelay is 0 if no
// latency has been recorded yet.
func (h *Hedger) beginCall() (hedgeDelay time.Duration, isSampled bool) {
	extra := cmp.Or(h.Extra, defaultHedgeExtra)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.runningCount++
	h.tokens = min(h.tokens+extra, maxHedgeBurst+extra*float64(h.runningCount))

	isSampled = h.sampledCount < maxSampledCalls
	if isSampled {
		h.sampledCount++
	}
	if latency, ok := h.latencies.GetUpperQuantile(extra); ok {
		// The margin avoids hedging a service whose latency is nearly constant.
		hedgeDelay = addSaturating(latency, max(latency/10, time.Microsecond))
	}
	return hedgeDelay, isSampled
}

func (h *Hedger) takeToken() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.tokens < 1 {
		return false
	}
	h.tokens--
	return true
}

// endCall records only the latency of a success: fast failures would make every
// success look slow.
func (h *Hedger) endCall(isSampled bool, latency time.Duration, hasSucceeded bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.runningCount--
	if !isSampled {
		return
	}
	h.sampledCount--
	if hasSucceeded {
		h.latencies.Add(latency)
	}
}

func (h *Hedger) emitEvent(ctx context.Context, e Event) {
	if h.OnEvent != nil {
		e.Name = h.Name
		h.OnEvent(ctx, e)
	}
}

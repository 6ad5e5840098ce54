package retry

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"
)

// A Policy declares how a call is retried: the delays, which errors, for how long,
// behind which breaker, and with which hook. It is a plain value, safe to share.
// The zero Policy retries every error on the default schedule.
type Policy struct {
	// Name appears in events and error messages.
	Name string
	// Schedule gives the delays. If it is zero and MaxElapsed is set, the default
	// delays continue until MaxElapsed.
	Schedule Schedule
	// If reports whether an error is worth retrying. Nil accepts every error. An
	// outer Do may still retry an error that If declines; [Permanent] prevents that.
	// If also decides on the error of an attempt that exceeded AttemptTimeout.
	If func(error) bool

	// MaxElapsed is the latest that a retry may start, counted from the start of the
	// first attempt. It doesn't interrupt an attempt. 0 is no limit. A negative value
	// allows only the first attempt.
	MaxElapsed time.Duration
	// SoftMaxElapsed is the time limit if MaxElapsed is 0. [Policy.ForService] sets it.
	// After it, no further retry is scheduled, except the first, and the schedule's
	// delay is shortened to end by then. A Retry-After delay is obeyed even if it ends
	// later. 0 is no limit.
	SoftMaxElapsed time.Duration
	// AttemptTimeout limits each attempt, through its context. 0 is no limit.
	//
	// A success stops the timer, so a result such as *sql.Rows, a stream or a body
	// stays usable until the caller's context ends. Closing an [io.ReadCloser], or a
	// result's Body, also ends the attempt's context. If the result type is plain data
	// (a protobuf message, or a type with no interface, channel, function, lock or
	// Close method in it), the context ends when the op returns. Only then does its
	// Deadline method report the timeout.
	AttemptTimeout time.Duration
	// MaxRetryAfter is the longest Retry-After delay or breaker cooldown that the run
	// waits for; see [After]. A longer one ends the run. A run that has no limits (see
	// [Do]) waits MaxRetryAfter instead. The default is 2 minutes.
	MaxRetryAfter time.Duration
	// MaxQueueWait is the longest that one attempt waits for the Budget, the Throttle
	// and the Limiter together. The run then ends with [ErrBudget] or [ErrNotAdmitted].
	// 0 leaves the wait to the other limits. A negative value never waits.
	MaxQueueWait time.Duration

	// Breaker, if set, guards each attempt. If it has no IsFailure, an error that If
	// declines isn't a failure, except in a protocol client, which classifies errors itself.
	// Don't also [Guard] the op with it, or each attempt counts twice.
	Breaker *Breaker
	// WaitWhenOpen makes the run wait for an open breaker instead of stopping. Each
	// such wait uses a step of the schedule. A run that has no limits always waits.
	WaitWhenOpen bool
	// Budget, if set, limits the retries of all the runs that share it.
	Budget *Budget
	// Throttle, if set, limits the rate of all the runs that share it, once the service
	// throttles one. Time in its queue doesn't count against MaxElapsed.
	Throttle *Throttle
	// Limiter, if set, bounds the attempts in flight of all the runs that share it. Time
	// in its queue counts against neither MaxElapsed nor AttemptTimeout.
	Limiter *Limiter

	// A receive from Wake ends a delay early. Closing Wake skips only one delay.
	Wake <-chan struct{}
	// OnEvent receives the run's events; see [EventKind]. It runs on the caller's
	// goroutine. If the Breaker has no hook, it also receives the rejections and changes of
	// state that the run sees.
	OnEvent func(context.Context, Event)

	// Client has the settings that only a protocol client reads. [Do] ignores them.
	Client ClientPolicy
}

// A ClientPolicy overrides fields of an HTTP or gRPC client for one service or one
// call, so that a settings file can change them while the program runs. A zero
// field leaves the client's own in effect, and a negative one disables the feature.
type ClientPolicy struct {
	// Hedge overrides the client's Hedge.
	Hedge float64
	// StallTimeout overrides the HTTP client's StallTimeout.
	StallTimeout time.Duration
}

const (
	defaultMaxRetryAfter = 2 * time.Minute

	serviceRetries    = 9
	serviceMaxElapsed = 20 * time.Second
)

// serviceSchedule takes about 22s over its first nine delays, so that the last
// of ten attempts comes at the time limit.
var serviceSchedule = Exponential(2).Cap(6 * time.Second).Jitter(0.2)

// ForService returns p with the defaults of the HTTP and gRPC clients. The name and
// the budget are used if p has none.
//
// If p has no Schedule, it gets Exponential(2).Cap(6s).Jitter(0.2). If it has no
// MaxElapsed either, it is limited to 10 attempts, and gets a SoftMaxElapsed of 20s,
// or of three AttemptTimeouts if that is longer.
func (p Policy) ForService(name string, budget *Budget) Policy {
	if p.Schedule.IsZero() {
		p.Schedule = serviceSchedule
		if p.MaxElapsed == 0 {
			p.Schedule.retries = serviceRetries
			threeTimeouts := multiplySaturating(max(p.AttemptTimeout, 0), 3)
			p.SoftMaxElapsed = cmp.Or(p.SoftMaxElapsed, max(serviceMaxElapsed, threeTimeouts))
		}
	}
	p.Name = cmp.Or(p.Name, name)
	p.Budget = cmp.Or(p.Budget, budget)
	return p
}

// Next is for a job queue that keeps its own count of attempts, from 1. Given
// the error of an attempt, it returns how long to wait before the next. It
// returns false if err is nil, or if the job should go to the dead-letter queue.
//
// A breaker's rejection, [ErrBudget], [ErrNotAdmitted] and a Retry-After delay longer
// than MaxRetryAfter are not caused by the job. For those Next returns the delay and
// true, even if the schedule has ended.
//
// Next reads no clock and takes no token. Enforcing MaxElapsed is up to the
// queue, and so is restarting its count after [Progress].
func (p Policy) Next(attempt int, err error) (d time.Duration, ok bool) {
	m := readMarks(err)
	if err == nil || m.isPermanent || p.declinesError(err, &m) {
		return 0, false
	}
	p.applyDefaults()
	if m.hasProgress {
		attempt = 1
	}
	d, ok = p.Schedule.sampleDelay(max(attempt, 1))
	if !ok {
		d, _ = p.Schedule.sampleDelay(int(p.Schedule.retries)) // the last
	}
	if !ok || p.MaxElapsed < 0 {
		isBackpressure := m.isRejected || m.retryAfter > p.getMaxRetryAfter() ||
			errors.Is(err, ErrBudget) || errors.Is(err, ErrNotAdmitted)
		if !isBackpressure {
			return 0, false
		}
		d = max(d, time.Second)
	}
	if m.hasProgress && d == 0 {
		d = p.Schedule.getFirstPositiveDelay()
	}
	return max(d, addJitter(m.getMinDelay())), true
}

// isSimple reports whether the first attempt is just a call of the op.
func (p *Policy) isSimple() bool {
	return p.MaxElapsed == 0 && p.SoftMaxElapsed == 0 && p.AttemptTimeout == 0 && p.OnEvent == nil &&
		p.Breaker == nil && p.Budget == nil && p.Throttle == nil && p.Limiter == nil && p.Schedule.isFormula()
}

// applyDefaults fills in the default schedule. MaxElapsed replaces the schedule's
// default limit and SoftMaxElapsed.
func (p *Policy) applyDefaults() {
	p.Schedule.applyDefault()
	if p.MaxElapsed == 0 {
		return
	}
	p.SoftMaxElapsed = 0
	if p.Schedule.isDefaultLimit {
		p.Schedule.retries = unlimited
	}
}

// declinesError reports whether If returns false for err. If isn't called for a
// breaker's rejection, or for a result of Poll, whose err is nil.
func (p *Policy) declinesError(err error, m *marks) bool {
	return p.If != nil && err != nil && !m.isRejected && !p.If(err)
}

func (p *Policy) getMaxRetryAfter() time.Duration {
	return cmp.Or(p.MaxRetryAfter, defaultMaxRetryAfter)
}

// addJitter adds up to a tenth to a Retry-After delay, at random.
func addJitter(retryAfter time.Duration) time.Duration {
	if retryAfter <= 0 {
		return 0
	}
	return addSaturating(retryAfter, rand.N(retryAfter/10+1))
}

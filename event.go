package retry

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"
)

// An Event is what a [Policy], a [Breaker], a [Hedger] or a [Balancer] passes to its
// OnEvent hook. The [EventKind] says which fields are set.
type Event struct {
	Kind     EventKind
	Name     string        // of the policy, breaker, hedger or balancer
	Attempt  int           // attempts made so far
	Delay    time.Duration // a wait; see the kind
	Elapsed  time.Duration // since the first attempt began
	Err      error
	From, To State
	Breaker  *Breaker  // in every event of a breaker
	Throttle *Throttle // in every event of a policy that has one
	Limiter  *Limiter  // in every event of a policy that has one
	Endpoint string    // in every event of a balancer; see [Balancer.OnEvent]

	isDeclined bool // the policy's If declined Err
}

// An EventKind says what happened. Later releases may add kinds, so a hook
// should ignore those that it doesn't know.
type EventKind uint8

// The kinds of event. Those from a [Policy] have Attempt and Elapsed.
const (
	// Retrying is from a Policy. An attempt failed with Err, and a retry is scheduled
	// after Delay. Err is nil for a result of Poll that isn't done. The retry may
	// never be sent, so count RetryStarted.
	Retrying EventKind = iota + 1
	// Recovered is from a Policy. A retry succeeded, and Err is the failure
	// before it.
	Recovered
	// GaveUp is from a Policy. The run ends, and returns Err.
	GaveUp
	// Rejected is from a Breaker. A call was rejected with Err, an [*OpenError].
	Rejected
	// StateChanged is from a Breaker, which went From one state To another. On
	// opening, Delay is the cooldown, and Err is the failure if a call in this
	// process opened it.
	StateChanged
	// StoreFailed is from a Breaker. Syncing failed with Err, and the breaker
	// continues with its local state.
	StoreFailed
	// BudgetWaited is from a Policy. A retry has waited Delay for its [Budget],
	// whether or not it then got a token.
	BudgetWaited
	// Throttled is from a Policy. An attempt has waited Delay for its [Throttle].
	Throttled
	// Hedged is from a Hedger. A hedged attempt started after Delay.
	Hedged
	// HedgeWon is from a Hedger. The hedged attempt gave the result.
	HedgeWon
	// Resumed is from the HTTP client. A response body was truncated with Err, and
	// continues from a new response.
	Resumed
	// BreakerStarted is from a Breaker, at its first use and whenever it is given
	// new settings. To is its state.
	BreakerStarted
	// BreakerDropped is from a Breaker that its [Group] has evicted.
	BreakerDropped
	// RetryStarted is from a Policy. The retry after Err is being sent, and its
	// scheduled delay was Delay.
	RetryStarted
	// BodyFailed is from the HTTP client. Reading a response body failed with Err,
	// and the body was not resumed.
	BodyFailed
	// EndpointEjected is from a Balancer. Endpoint failed with Err, and gets its first
	// probe after Delay.
	EndpointEjected
	// EndpointRecovered is from a Balancer. The ejected Endpoint has responded.
	EndpointRecovered
	// LimiterStarted is from a Policy, at the first use of its [Limiter] with a hook.
	LimiterStarted
	// LimiterWaited is from a Policy. An attempt has waited Delay for its [Limiter],
	// whether or not it was then admitted.
	LimiterWaited
)

// eventKinds has the name of each kind, and its usual level in [Log].
var eventKinds = [...]struct {
	name  string
	level slog.Level
}{
	0:              {"none", slog.LevelDebug},
	Retrying:       {"retrying", slog.LevelDebug},
	Recovered:      {"recovered", slog.LevelInfo},
	GaveUp:         {"gave up", slog.LevelWarn},
	Rejected:       {"rejected", slog.LevelDebug},
	StateChanged:   {"state changed", slog.LevelInfo},
	StoreFailed:    {"store failed", slog.LevelWarn},
	BudgetWaited:   {"budget waited", slog.LevelDebug},
	Throttled:      {"throttled", slog.LevelDebug},
	Hedged:         {"hedged", slog.LevelDebug},
	HedgeWon:       {"hedge won", slog.LevelDebug},
	Resumed:        {"resumed", slog.LevelInfo},
	BreakerStarted: {"breaker started", slog.LevelDebug},
	BreakerDropped: {"breaker dropped", slog.LevelDebug},
	RetryStarted:   {"retry started", slog.LevelInfo},
	BodyFailed:     {"body failed", slog.LevelWarn},

	EndpointEjected:   {"endpoint ejected", slog.LevelWarn},
	EndpointRecovered: {"endpoint recovered", slog.LevelInfo},
	LimiterStarted:    {"limiter started", slog.LevelDebug},
	LimiterWaited:     {"limiter waited", slog.LevelDebug},
}

func (k EventKind) String() string {
	if int(k) < len(eventKinds) {
		return eventKinds[k].name
	}
	return formatCall("EventKind", uint8(k))
}

// Log returns a hook that writes events to logger, or to the default logger if
// that is nil.
//
// Failures that need attention are warnings: giving up, a breaker's opening, an ejection,
// and a failed body or store. Retries that are sent, resumed bodies, recoveries and other
// changes of state are info records. The rest are debug records. That includes giving up
// because If declined the error, the caller canceled, or an open breaker rejected the call.
func Log(logger *slog.Logger) func(context.Context, Event) {
	return func(ctx context.Context, e Event) {
		l := cmp.Or(logger, slog.Default())
		if level := e.getLevel(); l.Enabled(ctx, level) {
			l.LogAttrs(ctx, level, "retry: "+e.getMessage(), e.appendAttrs(make([]slog.Attr, 0, 5))...)
		}
	}
}

// getMessage says "retrying" only of a retry that is sent.
func (e *Event) getMessage() string {
	switch e.Kind {
	case Retrying:
		return "retry scheduled"
	case RetryStarted:
		return "retrying"
	default:
		return e.Kind.String()
	}
}

func (e *Event) getLevel() slog.Level {
	switch {
	case int(e.Kind) >= len(eventKinds), e.Kind == GaveUp && e.isExpectedError():
		return slog.LevelDebug
	case e.Kind == StateChanged && e.To == Open:
		return slog.LevelWarn
	default:
		return eventKinds[e.Kind].level
	}
}

// isExpectedError reports whether a run gave up for a reason that needs no attention,
// or that the breaker has already reported.
func (e *Event) isExpectedError() bool {
	m := readMarks(e.Err)
	return e.isDeclined || errors.Is(e.Err, context.Canceled) || m.isRejected && m.isUnsent
}

func (e *Event) appendAttrs(attrs []slog.Attr) []slog.Attr {
	if e.Name != "" {
		attrs = append(attrs, slog.String("name", e.Name))
	}
	switch e.Kind {
	case Retrying, RetryStarted, Recovered, GaveUp, BudgetWaited, Throttled, LimiterWaited:
		attrs = append(attrs, slog.Int("attempt", e.Attempt), slog.Duration("elapsed", e.Elapsed))
	case StateChanged:
		attrs = append(attrs, slog.String("from", e.From.String()), slog.String("to", e.To.String()))
	case EndpointEjected, EndpointRecovered:
		attrs = append(attrs, slog.String("endpoint", e.Endpoint))
	case BreakerStarted:
		attrs = append(attrs, slog.String("state", e.To.String()))
	default:
	}
	if e.Kind == Retrying || e.Kind == RetryStarted || e.Delay != 0 {
		attrs = append(attrs, slog.Duration("delay", e.Delay))
	}
	if e.Err != nil {
		attrs = append(attrs, slog.Any("error", e.Err))
	}
	return attrs
}

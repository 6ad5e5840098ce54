package retry

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unique"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/syntax"
)

// A Trip says when a closed [Breaker] opens. It is checked after every counted
// call. The zero Trip stands for Consecutive(10).
//
// Trips are values. Two that were built the same way are equal under ==.
type Trip struct{ interned unique.Handle[ruleSet] }

// maxRules is how many trips Or can combine. That many fit in a stored record.
const maxRules = 8

// A ruleSet is a list of rules that can be compared. Its unused elements are zero.
type ruleSet [maxRules]circuit.Rule

// Consecutive opens after this many failures with no success between them.
func Consecutive(failures int) Trip {
	if failures < 1 {
		panicInvalidArgument("the number of failures must be at least 1", "Consecutive", failures)
	}
	return newTrip(circuit.Rule{MinFailures: failures})
}

// Failures opens on the nth failure within the window, whatever the successes.
//
// The window slides, in constant memory. A call is counted for at least the
// window's length, and for at most a tenth longer.
func Failures(n int, window time.Duration) Trip {
	if n < 1 || window <= 0 {
		panicInvalidArgument[any]("n must be at least 1, and window above 0", "Failures", n, window)
	}
	return newTrip(circuit.Rule{MinFailures: n, Span: window})
}

// Rate opens when the window holds at least minCalls calls, and at least this
// share of them have failed. The rate is above 0 and up to 1. The window slides,
// as that of [Failures] does.
func Rate(rate float64, minCalls int, window time.Duration) Trip {
	checkRate(rate, "Rate", minCalls, window)
	if minCalls < 1 || window <= 0 {
		panicInvalidArgument[any]("minCalls must be at least 1, and window above 0", "Rate", rate, minCalls, window)
	}
	return newTrip(circuit.Rule{MinFailures: 1, MinCalls: minCalls, Rate: rate, Span: window})
}

// RateOfLast opens when at least this share of the last so many calls have
// failed, however old they are. It doesn't open until it has seen that many calls.
// The rate is above 0 and up to 1.
//
// It takes constant memory. Up to 1,024 calls the count is exact. Past that, it
// may cover up to a tenth more calls than were asked for.
func RateOfLast(rate float64, calls int) Trip {
	checkRate(rate, "RateOfLast", calls)
	if calls < 1 {
		panicInvalidArgument[any]("the window must hold at least 1 call", "RateOfLast", rate, calls)
	}
	return newTrip(circuit.Rule{MinFailures: 1, MinCalls: calls, Rate: rate, Last: calls})
}

func checkRate(rate float64, name string, otherArgs ...any) {
	if !(rate > 0 && rate <= 1) {
		panicInvalidArgument("the rate is a fraction above 0 and up to 1, such as 0.5 for 50%", name, append([]any{rate}, otherArgs...)...)
	}
}

// Or opens when either t or other does. Each keeps its own counts, and [Stats]
// shows those of the first. It panics if that makes more than 8 different trips.
func (t Trip) Or(other Trip) Trip { return newTrip(append(t.listRules(), other.listRules()...)...) }

// Fixed makes a window of time start at its first call and empty all at once,
// instead of sliding. After [Trip.Or], it applies to every such window. It panics
// if t has none, as with [Consecutive] and [RateOfLast].
func (t Trip) Fixed() Trip {
	rules := t.listRules()
	if !slices.ContainsFunc(rules, func(r circuit.Rule) bool { return r.Span > 0 }) {
		panicInvalidArgument[string](t.String()+" has no window of time", "Fixed")
	}
	for i := range rules {
		rules[i].Fixed = rules[i].Span > 0
	}
	return newTrip(rules...)
}

// newTrip returns the trip that has each of these rules once.
func newTrip(rules ...circuit.Rule) Trip {
	var set ruleSet
	used := 0
	for _, rule := range rules {
		if slices.Contains(set[:used], rule) {
			continue
		}
		if used == maxRules {
			panicInvalidArgument("it can combine at most "+strconv.Itoa(maxRules)+" trips", "Or", "...")
		}
		set[used] = rule
		used++
	}
	return Trip{unique.Make(set)}
}

// listRules returns a new slice of t's rules.
func (t Trip) listRules() []circuit.Rule {
	if t == (Trip{}) {
		return []circuit.Rule{{MinFailures: 10}}
	}
	set := t.interned.Value()
	return slices.Clone(slices.DeleteFunc(set[:], func(r circuit.Rule) bool { return r == circuit.Rule{} }))
}

// String returns the expression for t. The zero Trip prints as the default.
func (t Trip) String() string {
	rules := t.listRules()
	var text strings.Builder
	text.WriteString(formatRule(rules[0]))
	for _, rule := range rules[1:] {
		text.WriteString(".Or(" + formatRule(rule) + ")")
	}
	return text.String()
}

func formatRule(r circuit.Rule) (text string) {
	switch {
	case r.Last > 0:
		text = fmt.Sprintf("RateOfLast(%v, %d)", r.Rate, r.Last)
	case r.Span == 0:
		text = fmt.Sprintf("Consecutive(%d)", r.MinFailures)
	case r.Rate == 0:
		text = fmt.Sprintf("Failures(%d, %v)", r.MinFailures, r.Span)
	default:
		text = fmt.Sprintf("Rate(%v, %d, %v)", r.Rate, r.MinCalls, r.Span)
	}
	if r.Fixed {
		text += ".Fixed()"
	}
	return text
}

// MarshalText returns [Trip.String], or empty text for the zero Trip.
func (t Trip) MarshalText() ([]byte, error) {
	if t == (Trip{}) {
		return []byte{}, nil
	}
	return []byte(t.String()), nil
}

// UnmarshalText reads a trip as it is written in Go, by the rules of
// [ParseSchedule]:
//
//	Consecutive(5)
//	Rate(0.5, 10, 15s).Fixed()
//	Consecutive(5).Or(RateOfLast(0.5, 100))
func (t *Trip) UnmarshalText(text []byte) error {
	parsed, err := parseText(string(text), "trip", buildTrip)
	if err == nil {
		*t = parsed
	}
	return err
}

func buildTrip(chain []syntax.Call) (Trip, *syntax.Error) {
	type args = *syntax.Args
	return evaluateChain(chain, []term[Trip]{
		{"Consecutive", func(_ Trip, a args) Trip { return Consecutive(a.ReadInt()) }},
		{"Failures", func(_ Trip, a args) Trip { return Failures(a.ReadInt(), a.ReadDuration()) }},
		{"Rate", func(_ Trip, a args) Trip { return Rate(a.ReadFloat(), a.ReadInt(), a.ReadDuration()) }},
		{"RateOfLast", func(_ Trip, a args) Trip { return RateOfLast(a.ReadFloat(), a.ReadInt()) }},
	}, []term[Trip]{
		{"Fixed", func(t Trip, _ args) Trip { return t.Fixed() }},
		{"Or", func(t Trip, a args) Trip { return t.Or(parseTripArg(a)) }},
	})
}

func parseTripArg(a *syntax.Args) Trip {
	t, err := buildTrip(a.ReadChain("a trip, such as Consecutive(5)"))
	a.Fail(err)
	return t
}

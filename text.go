package retry

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/retry/retry/internal/syntax"
)

// ParseSchedule reads the Go expression for a schedule, with plain durations:
//
//	Exponential(2).Cap(5s).Jitter(0.2).Limit(10)
//
// Letter case, spaces and line breaks don't matter. A blank text is the zero
// Schedule, and a duration on its own, such as 10s, is [Constant]. Only the text form
// has DefaultCap(d) and DefaultLimit(n), for a cap and a limit that are still the
// defaults of the zero Schedule or of a [Backoff].
//
// An error gives the position and the cause of the first error. A text past 4 KiB
// or 32 levels of nesting is rejected.
func ParseSchedule(text string) (Schedule, error) {
	if !syntax.StartsWithNumber(text) {
		return parseText(text, "schedule", buildSchedule)
	}
	// "0" is rejected, as it is more likely to mean no retries than no delay.
	d, err := syntax.ParseDuration(text)
	if err != nil || d <= 0 {
		return Schedule{}, fmt.Errorf("retry: bad schedule at column 1: expected a duration above 0 with a unit, "+
			"such as 10s, or a call such as Constant(10s).Limit(3), not %.60q", text)
	}
	return Constant(d), nil
}

// UnmarshalText is [ParseSchedule]. On an error, s is unchanged.
func (s *Schedule) UnmarshalText(text []byte) error {
	parsed, err := ParseSchedule(string(text))
	if err == nil {
		*s = parsed
	}
	return err
}

type builder[T any] = func([]syntax.Call) (T, *syntax.Error)

func parseText[T any](text, typeName string, build builder[T]) (value T, _ error) {
	chain, err := syntax.Parse(text)
	if err == nil {
		value, err = build(chain)
	}
	if err != nil {
		var zero T
		return zero, fmt.Errorf("retry: bad %s at %s: %s", typeName, err.FormatPosition(text), err.Cause)
	}
	return value, nil
}

// A term is a name in the text form, with the Go call that it stands for. A
// source ignores the value so far.
type term[T any] struct {
	name string
	call func(receiver T, args *syntax.Args) T
}

// evaluateChain makes the calls of a chain: a source, and then methods.
func evaluateChain[T any](chain []syntax.Call, terms, methods []term[T]) (value T, _ *syntax.Error) {
	for i := range chain {
		call := &chain[i]
		index := slices.IndexFunc(terms, func(t term[T]) bool { return strings.EqualFold(t.name, call.Name) })
		if index < 0 {
			names := make([]string, len(terms))
			for i, t := range terms {
				names[i] = t.name
			}
			return value, syntax.Errorf(call.Offset, "unknown name %q; here it can be %s", call.Name, strings.Join(names, ", "))
		}
		args := syntax.NewArgs(call)
		argErr := recoverArgumentError(func() { value = terms[index].call(value, args) })
		if argErr != nil {
			args.Fail(syntax.Errorf(call.Offset, "%s: %s", argErr.call, argErr.rule))
		}
		if err := args.Finish(); err != nil {
			return value, err
		}
		terms = methods
	}
	return value, nil
}

func buildSchedule(chain []syntax.Call) (Schedule, *syntax.Error) {
	type args = *syntax.Args
	return evaluateChain(chain, []term[Schedule]{
		{"Exponential", func(_ Schedule, a args) Schedule { return Exponential(a.ReadFloat()) }},
		{"DoubleExponential", func(_ Schedule, a args) Schedule { return DoubleExponential(a.ReadFloat()) }},
		{"Fibonacci", func(Schedule, args) Schedule { return Fibonacci() }},
		{"Linear", func(_ Schedule, a args) Schedule { return Linear(a.ReadDuration()) }},
		{"Constant", func(_ Schedule, a args) Schedule { return Constant(a.ReadDuration()) }},
		{"Random", func(_ Schedule, a args) Schedule { return Random(a.ReadDuration(), a.ReadDuration()) }},
		{"Steps", func(_ Schedule, a args) Schedule { return Steps(parseDurationArgs(a)...) }},
		{"Max", func(_ Schedule, a args) Schedule { return Max(parseScheduleArg(a), parseScheduleArg(a)) }},
		{"Min", func(_ Schedule, a args) Schedule { return Min(parseScheduleArg(a), parseScheduleArg(a)) }},
	}, []term[Schedule]{
		{"From", func(s Schedule, a args) Schedule { return s.From(a.ReadDuration()) }},
		{"Cap", func(s Schedule, a args) Schedule { return s.Cap(a.ReadDuration()) }},
		{"Floor", func(s Schedule, a args) Schedule { return s.Floor(a.ReadDuration()) }},
		{"Jitter", func(s Schedule, a args) Schedule { return s.Jitter(a.ReadFloat()) }},
		{"FullJitter", func(s Schedule, _ args) Schedule { return s.FullJitter() }},
		{"Limit", func(s Schedule, a args) Schedule { return s.Limit(a.ReadInt()) }},
		{"DefaultCap", func(s Schedule, a args) Schedule { return s.withDefaultCap(a.ReadDuration()) }},
		{"DefaultLimit", func(s Schedule, a args) Schedule { return s.withDefaultLimit(a.ReadInt()) }},
		{"Seed", func(s Schedule, a args) Schedule { return s.Seed(a.ReadUint64()) }},
		{"Then", func(s Schedule, a args) Schedule { return s.Then(parseScheduleArg(a)) }},
	})
}

func parseScheduleArg(a *syntax.Args) Schedule {
	s, err := buildSchedule(a.ReadChain("a schedule, such as Constant(1s)"))
	a.Fail(err)
	return s
}

func parseDurationArgs(a *syntax.Args) (delays []time.Duration) {
	for a.HasMore() {
		delays = append(delays, a.ReadDuration())
	}
	return delays
}

// String returns the expression for s, as [ParseSchedule] reads it. Combinators
// come in a fixed order. The zero Schedule prints its default cap and limit as explicit
// ones, so store a schedule with [Schedule.MarshalText], which keeps it zero.
func (s Schedule) String() string {
	if s.IsZero() {
		s = defaultSchedule.withoutDefaults()
	}
	text := s.formatSource()
	if s.acceptsFrom() && s.first != defaultFirst {
		text += formatCall(".From", s.first)
	}
	if s.floor != 0 {
		text += formatCall(".Floor", s.floor)
	}
	if s.isDefaultCap {
		text += formatCall(".DefaultCap", s.ceiling)
	} else if s.ceiling != forever {
		text += formatCall(".Cap", s.ceiling)
	}
	if s.jitter == fullJitter {
		text += ".FullJitter()"
	} else if s.jitter != 0 {
		text += formatCall(".Jitter", s.jitter)
	}
	if s.isDefaultLimit {
		text += formatCall(".DefaultLimit", s.retries)
	} else if s.retries != s.getNaturalLength() {
		text += formatCall(".Limit", s.retries)
	}
	if seed, seeded := s.getSeed(); seeded {
		text += formatCall(".Seed", seed)
	}
	return text
}

// MarshalText returns [Schedule.String], or empty text for the zero Schedule.
// It rejects what could not be read back: a [Func], or a schedule past the
// limits of [ParseSchedule].
func (s Schedule) MarshalText() ([]byte, error) {
	if s.IsZero() {
		return []byte{}, nil
	}
	if s.hasFunc() {
		return nil, errors.New("retry: a schedule with a Func has no text form")
	}
	text := s.String()
	if _, err := ParseSchedule(text); err != nil {
		return nil, fmt.Errorf("retry: the schedule's text could not be read back: %w", err)
	}
	return []byte(text), nil
}

func (s *Schedule) hasFunc() bool {
	return s.source == function || s.isJoined() && (s.parts.a.hasFunc() || s.parts.b.hasFunc())
}

func (s *Schedule) formatSource() string {
	switch s.source {
	case exponential:
		return formatCall("Exponential", s.factor)
	case doubleExponential:
		return formatCall("DoubleExponential", s.factor)
	case fibonacci:
		return "Fibonacci()"
	case linear:
		return formatCall("Linear", s.first)
	case constant:
		return formatCall("Constant", s.first)
	case random:
		return formatCall("Random", s.parts.delays...)
	case steps:
		return formatCall("Steps", s.parts.delays...)
	case then:
		return s.parts.a.String() + formatCall(".Then", s.parts.b)
	case maximum:
		return formatCall("Max", s.parts.a, s.parts.b)
	case minimum:
		return formatCall("Min", s.parts.a, s.parts.b)
	default:
		return "Func(...)"
	}
}

package retryconfig

import (
	"slices"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
)

// A backoff is a schedule as fields. A field that is zero takes its default.
type backoff struct {
	retry.Backoff
	noJitter bool // Backoff would take a Jitter of 0 for the default
}

// extractBackoff returns the fields of s, if s is set and is a plain exponential.
func extractBackoff(s retry.Schedule) (backoff, bool) {
	b, ok := s.Backoff()
	return backoff{Backoff: b, noJitter: b.Jitter == 0}, ok && !s.IsZero()
}

func (b backoff) buildSchedule() (retry.Schedule, error) {
	s, err := b.Schedule()
	if b.noJitter && err == nil {
		s = s.Jitter(0)
	}
	return s, err
}

// withoutLimit returns the schedule of b, which came from extractBackoff, with no Limit.
func (b backoff) withoutLimit() retry.Schedule {
	b.Retries = new(-1)
	s, _ := b.buildSchedule() // the fields of a valid schedule are valid
	return s
}

// readSchedule reads a schedule over the inherited one. Fields change that one by
// one, or else start from defaults. Any other form replaces it whole.
func (v value) readSchedule(target *retry.Schedule, defaults retry.Backoff) error {
	if v.node.Kind == yaml.MappingNode {
		return v.readScheduleFields(target, defaults)
	}
	schedule, err := v.readScheduleLiteral()
	*target = schedule
	return err
}

func (v value) readScheduleFields(target *retry.Schedule, defaults retry.Backoff) error {
	inherited := *target
	b, inheritsFields := extractBackoff(inherited)
	if !inheritsFields {
		b = backoff{Backoff: defaults}
	}
	var written []string
	// The schedule is built after each field, so that an error has that field's line.
	newValidatedField := func(key string, read func(value) error) field {
		return field{key, func(v value) error {
			written = append(written, key)
			err := read(v)
			if err != nil {
				return err
			}
			*target, err = b.buildSchedule()
			return v.wrapError(err)
		}}
	}
	err := v.readFields(
		newValidatedField("initial", func(v value) error { return readPositive(v, &b.Initial, v.readDuration) }),
		newValidatedField("max", func(v value) error { return readPositive(v, &b.Max, v.readDuration) }),
		newValidatedField("factor", func(v value) error { return readPositive(v, &b.Factor, v.readNumber) }),
		newValidatedField("jitter", b.readJitter),
		newValidatedField("retries", b.readRetries),
	)
	if err != nil || len(written) == 0 {
		return err
	}
	hasInitial := slices.Contains(written, "initial")
	if !hasInitial && !inheritsFields && !inherited.IsZero() {
		return v.errorf("the inherited %v has no such fields; write it as text, or set initial to replace it", inherited)
	}
	if hasInitial && b.Max != 0 && b.Initial > b.Max {
		return v.errorf("initial is %v, which is above the max of %v", b.Initial, b.Max)
	}
	return nil
}

// readPositive reads a field for which Backoff would take a 0 as the default.
func readPositive[N time.Duration | float64](v value, target *N, read func(*N) error) error {
	err := read(target)
	if err != nil {
		return err
	}
	if *target == 0 {
		return v.errorf("it must be above 0; leave it out for the default")
	}
	return nil
}

func (b *backoff) readJitter(v value) error {
	err := v.readNumber(&b.Jitter)
	b.noJitter = b.Jitter == 0
	return err
}

func (b *backoff) readRetries(v value) error {
	b.Retries = new(int)
	return v.readInteger(b.Retries, -1)
}

// readScheduleLiteral reads a list of delays, a single delay, or the text of a schedule.
func (v value) readScheduleLiteral() (retry.Schedule, error) {
	if v.node.Kind == yaml.SequenceNode {
		delays, err := readList(v, value.readDuration)
		return retry.Steps(delays...), err
	}
	return v.readScheduleText()
}

// readScheduleText parses each text once, however many aliases lead to it.
func (v value) readScheduleText() (retry.Schedule, error) {
	if s, ok := v.schedules[v.node]; ok {
		return s, nil
	}
	var s retry.Schedule
	err := v.readExpression(&s, "Exponential(2).Cap(5s).Limit(4)")
	if err != nil {
		return s, err
	}
	v.schedules[v.node] = s
	return s, nil
}

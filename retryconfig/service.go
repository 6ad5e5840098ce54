package retryconfig

import (
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
)

// A service is the settings for one name. Reading overwrites just the fields
// that are written, so inheriting is a copy followed by a read.
type service struct {
	name string // normalized; empty for "*"
	line int    // of its key in the file

	policy      retry.Policy // with no name, hook, budget, throttle or limiter
	hasThrottle bool

	hasBudget        bool
	ratio, perSecond float64
	burst            int

	hasLimiter         bool
	minLimit, maxLimit int

	hasBreaker, isBreakerDisabled       bool
	trip                                retry.Trip
	cooldown                            retry.Schedule // as it was written; see computeCooldown
	probes                              int
	probeTimeout, slowCall, forgetAfter time.Duration
	dependsOn                           []string
	store                               string
	dependsOnValue, storeValue          value // for errors that are found later
}

func (s *service) read(v value) error {
	p := &s.policy
	return v.readFields(
		field{"schedule", func(v value) error { return v.readSchedule(&p.Schedule, retry.Backoff{}) }},
		field{"max_elapsed", func(v value) error { return v.readDuration(&p.MaxElapsed) }},
		field{"attempt_timeout", func(v value) error { return v.readDuration(&p.AttemptTimeout) }},
		field{"max_retry_after", func(v value) error { return v.readDuration(&p.MaxRetryAfter) }},
		field{"max_queue_wait", func(v value) error { return v.readDurationOrKeyword(&p.MaxQueueWait, "never") }},
		field{"stall_timeout", func(v value) error { return v.readDurationOrKeyword(&p.Client.StallTimeout, "off") }},
		field{"hedge", s.readHedge},
		field{"wait_when_open", func(v value) error { return v.readBool(&p.WaitWhenOpen) }},
		field{"throttle", func(v value) error { return v.readBool(&s.hasThrottle) }},
		field{"budget", s.readBudget},
		field{"limiter", s.readLimiter},
		field{"breaker", s.readBreaker},
	)
}

// readHedge reads a fraction of calls. 0 disables hedging, even if the client
// has a Hedge of its own.
func (s *service) readHedge(v value) error {
	return readScalar(v, &s.policy.Client.Hedge, "a fraction from 0 to 1, such as 0.05, or off", func(text string) (float64, bool) {
		fraction, err := strconv.ParseFloat(text, 64)
		if matchesKeyword(text, "off") || err == nil && fraction <= 0 {
			return -1, true
		}
		return fraction, err == nil && fraction <= 1
	})
}

func (s *service) readBudget(v value) error {
	s.hasBudget = s.hasBudget || !isNull(v.node)
	return v.readFields(
		field{"enabled", func(v value) error { return v.readBool(&s.hasBudget) }},
		field{"ratio", func(v value) error { return v.readNumber(&s.ratio) }},
		field{"per_second", func(v value) error { return v.readNumber(&s.perSecond) }},
		field{"burst", func(v value) error { return v.readInteger(&s.burst, 0) }},
	)
}

// readLimiter reads true, false or a mapping.
func (s *service) readLimiter(v value) error {
	if v.node.Kind != yaml.MappingNode {
		return readScalar(v, &s.hasLimiter, "true, false or bounds such as {min: 1, max: 100}", parseBool)
	}
	s.hasLimiter = true
	err := v.readFields(
		field{"enabled", func(v value) error { return v.readBool(&s.hasLimiter) }},
		field{"min", func(v value) error { return v.readInteger(&s.minLimit, 0) }},
		field{"max", func(v value) error { return v.readInteger(&s.maxLimit, 0) }},
	)
	if err == nil && s.maxLimit != 0 && s.minLimit > s.maxLimit {
		return v.errorf("min is %d, which is above the max of %d", s.minLimit, s.maxLimit)
	}
	return err
}

func (s *service) readBreaker(v value) error {
	s.hasBreaker = s.hasBreaker || !isNull(v.node)
	return v.readFields(
		field{"enabled", func(v value) error { return v.readNegatedBool(&s.isBreakerDisabled) }},
		field{"trip", s.readTrip},
		field{"cooldown", s.readCooldown},
		field{"probes", func(v value) error { return v.readInteger(&s.probes, 0) }},
		field{"probe_timeout", func(v value) error { return v.readDuration(&s.probeTimeout) }},
		field{"slow_call", func(v value) error { return v.readDuration(&s.slowCall) }},
		field{"forget_after", func(v value) error { return v.readDuration(&s.forgetAfter) }},
		field{"depends_on", s.readDependsOn},
		field{"store", s.readStore},
	)
}

func (s *service) readTrip(v value) error {
	if strings.IndexFunc(v.node.Value, unicode.IsDigit) == 0 {
		return v.errorf("expected a trip, such as Consecutive(5) for consecutive failures or Rate(0.5, 10, 15s) for a failure rate, found %s", describeNode(v.node))
	}
	return v.readExpression(&s.trip, "Consecutive(5)")
}

func (s *service) readCooldown(v value) error {
	err := v.readSchedule(&s.cooldown, retry.Backoff{Initial: 5 * time.Second, Retries: new(-1)})
	if err != nil {
		return err
	}
	if delays, finite := s.cooldown.Len(); finite && delays == 0 {
		return v.errorf("it has no delays, so the breaker would never reject a call")
	}
	return nil
}

func (s *service) readDependsOn(v value) error {
	names, err := v.readNames()
	if err != nil {
		return err
	}
	if len(names) > maxDependencies {
		return v.errorf("there are %d names, and the limit is %d", len(names), maxDependencies)
	}
	for i, name := range names {
		names[i], err = parseName(name)
		if err != nil {
			return v.withNode(v.node.Content[i]).wrapError(err)
		}
	}
	s.dependsOn, s.dependsOnValue = names, v
	return nil
}

func (s *service) readStore(v value) error {
	s.storeValue = v
	return v.readString(&s.store)
}

func (s *service) newBudget() *retry.Budget {
	return &retry.Budget{Ratio: s.ratio, PerSecond: s.perSecond, Burst: s.burst}
}

// disabledLimit is a fixed limit that no process reaches.
const disabledLimit = 1 << 24

// newLimiter returns a limiter that admits every attempt if s has none. So an update that
// disables a limiter also releases its queue, and the runs that are in progress.
func (s *service) newLimiter() *retry.Limiter {
	if !s.hasLimiter {
		return &retry.Limiter{Min: disabledLimit, Max: disabledLimit}
	}
	return &retry.Limiter{Min: s.minLimit, Max: s.maxLimit}
}

// newBreaker returns a breaker with no store, dependencies or hooks.
func (s *service) newBreaker(name string) *retry.Breaker {
	return &retry.Breaker{
		Name: name, Trip: s.trip, Cooldown: s.computeCooldown(), Probes: s.probes,
		ProbeTimeout: s.probeTimeout, SlowCall: s.slowCall, ForgetAfter: s.forgetAfter,
	}
}

// computeCooldown returns the cooldown with its default cap, if it has no max.
// That is 1m, as for any breaker. If 1m would cap even the second delay, the
// cooldown could hardly grow, so the cap is the fourth delay.
func (s *service) computeCooldown() retry.Schedule {
	b, ok := extractBackoff(s.cooldown)
	if !ok || b.Max != 0 {
		return s.cooldown
	}
	delays := b.withoutLimit().Jitter(0)
	if second, _ := delays.Delay(2); second <= time.Minute {
		return s.cooldown.Cap(time.Minute)
	}
	fourth, _ := delays.Delay(4)
	return s.cooldown.Cap(fourth)
}

package retryconfig

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/retry/retry"
)

// Service returns a new policy and breaker with the settings for name, and
// reports whether the file lists that name. It is for tools that inspect a file.
// A program that makes calls needs a [Registry].
//
// The results share nothing with those of another call. The breaker has no store
// and no dependencies. It is nil if the file gives name no "breaker" key, or
// disables that breaker.
func (f File) Service(name string) (p retry.Policy, b *retry.Breaker, listed bool) {
	name = normalizeName(name)
	s := f.findService(name)
	p = s.policy
	p.Name = name
	if s.hasBudget {
		p.Budget = s.newBudget()
	}
	if s.hasThrottle {
		p.Throttle = new(retry.Throttle)
	}
	if s.hasLimiter {
		p.Limiter = s.newLimiter()
	}
	if s.hasBreaker && !f.isBreakerDisabled(s) {
		b = s.newBreaker(name)
	}
	return p, b, f.byName[name] != nil
}

// Describe returns the settings of every service after inheritance, as YAML for
// people to read. A setting that is left at its default doesn't appear.
func (f File) Describe() string {
	var services lines
	for _, s := range f.listServices() {
		services.addSection(strconv.Quote(cmp.Or(s.name, "*")), s.describe())
	}
	var file lines
	file.add("enabled", false, f.disabled)
	file.addSection("services", services)
	return strings.Join(file, "\n") + "\n"
}

func (s *service) describe() (l lines) {
	p := s.policy
	if b, ok := extractBackoff(p.Schedule); ok && b.Retries == nil && p.MaxElapsed > 0 {
		p.Schedule = b.withoutLimit() // its text would show a default that doesn't apply
	}
	l.add("schedule", p.Schedule, !p.Schedule.IsZero())
	addUnlessZero(&l, "max_elapsed", p.MaxElapsed)
	addUnlessZero(&l, "attempt_timeout", p.AttemptTimeout)
	addUnlessZero(&l, "max_retry_after", p.MaxRetryAfter)
	addValueOrKeyword(&l, "max_queue_wait", p.MaxQueueWait, "never")
	addValueOrKeyword(&l, "stall_timeout", p.Client.StallTimeout, "off")
	addValueOrKeyword(&l, "hedge", p.Client.Hedge, "off")
	addUnlessZero(&l, "wait_when_open", p.WaitWhenOpen)
	addUnlessZero(&l, "throttle", s.hasThrottle)
	if s.hasBudget {
		l.addSection("budget", s.describeBudget())
	}
	if s.hasLimiter {
		l.addSection("limiter", s.describeLimiter())
	}
	if s.hasBreaker {
		l.addSection("breaker", s.describeBreaker())
	}
	return l
}

func (s *service) describeBudget() (l lines) {
	addUnlessZero(&l, "ratio", s.ratio)
	addUnlessZero(&l, "per_second", s.perSecond)
	addUnlessZero(&l, "burst", s.burst)
	return l
}

func (s *service) describeLimiter() (l lines) {
	addUnlessZero(&l, "min", s.minLimit)
	addUnlessZero(&l, "max", s.maxLimit)
	return l
}

func (s *service) describeBreaker() (l lines) {
	l.add("enabled", false, s.isBreakerDisabled)
	l.add("trip", s.trip, s.trip != retry.Trip{})
	l.add("cooldown", s.computeCooldown(), !s.cooldown.IsZero())
	addUnlessZero(&l, "probes", s.probes)
	addUnlessZero(&l, "probe_timeout", s.probeTimeout)
	addUnlessZero(&l, "slow_call", s.slowCall)
	addUnlessZero(&l, "forget_after", s.forgetAfter)
	l.add("depends_on", formatNameList(s.dependsOn), len(s.dependsOn) > 0)
	l.add("store", strconv.Quote(s.store), s.store != "")
	return l
}

func formatNameList(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = strconv.Quote(name)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

// lines are those of a YAML mapping.
type lines []string

func (l *lines) add(key string, value any, isSet bool) {
	if isSet {
		*l = append(*l, fmt.Sprint(key, ": ", value))
	}
}

func addUnlessZero[T comparable](l *lines, key string, value T) {
	var zero T
	l.add(key, value, value != zero)
}

// addValueOrKeyword adds a positive value, or the keyword for a negative one.
func addValueOrKeyword[N time.Duration | float64](l *lines, key string, value N, keyword string) {
	l.add(key, value, value > 0)
	l.add(key, keyword, value < 0)
}

func (l *lines) addSection(key string, inner lines) {
	if len(inner) == 0 {
		*l = append(*l, key+": {}")
		return
	}
	*l = append(*l, key+":")
	for _, line := range inner {
		*l = append(*l, "  "+line)
	}
}

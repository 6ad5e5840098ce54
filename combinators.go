package retry

import "time"

// From replaces the 100ms at which [Exponential], [DoubleExponential] and
// [Fibonacci] start. It panics on any other source.
func (s Schedule) From(first time.Duration) Schedule {
	checkPositive("From", first)
	s.applyDefault()
	if !s.acceptsFrom() {
		panicInvalidArgument("only Exponential, DoubleExponential and Fibonacci take a start", "From", first)
	}
	s.first = first
	s.updateDefaultCap()
	return s
}

// Cap keeps every delay at or below d, jitter included. It never ends the
// schedule. Of two caps the smaller holds, and a cap beats a floor.
func (s Schedule) Cap(d time.Duration) Schedule {
	checkPositive("Cap", d)
	s.applyDefault()
	if s.isJoined() {
		return s.withParts(s.parts.a.Cap(d), s.parts.b.Cap(d))
	}
	if s.isDefaultCap || d < s.ceiling {
		s.ceiling, s.isDefaultCap = d, false
	}
	return s
}

// Floor keeps every delay at or above d, jitter included. Of two floors the
// larger holds.
func (s Schedule) Floor(d time.Duration) Schedule {
	checkDelay("Floor", d)
	s.applyDefault()
	if s.isJoined() {
		return s.withParts(s.parts.a.Floor(d), s.parts.b.Floor(d))
	}
	s.floor = max(s.floor, d)
	s.updateDefaultCap()
	return s
}

// Jitter spreads each delay either way by up to this fraction of it, from 0 to
// 1. The range is clamped to the floor and the cap before the draw, so delays don't
// pile up on either. Of two jitters the later holds.
func (s Schedule) Jitter(fraction float64) Schedule {
	if !(fraction >= 0 && fraction <= 1) {
		panicInvalidArgument("jitter is a fraction from 0 to 1, such as 0.2 for 20%", "Jitter", fraction)
	}
	s.applyDefault()
	if s.isJoined() {
		return s.withParts(s.parts.a.Jitter(fraction), s.parts.b.Jitter(fraction))
	}
	s.jitter = fraction
	return s
}

// FullJitter draws each delay from 0 up to the plain delay, which suits many
// clients that compete for one resource. With a floor, the range starts there
// and reaches at least a quarter above it.
func (s Schedule) FullJitter() Schedule {
	s.applyDefault()
	if s.isJoined() {
		return s.withParts(s.parts.a.FullJitter(), s.parts.b.FullJitter())
	}
	s.jitter = fullJitter
	return s
}

// Limit ends the schedule after this many retries, so there is one attempt more
// than that. Of two limits the smaller holds.
func (s Schedule) Limit(retries int) Schedule {
	if retries < 0 {
		panicInvalidArgument("the limit must not be negative", "Limit", retries)
	}
	s.applyDefault()
	if s.isDefaultLimit || uint(retries) < s.retries {
		s.retries, s.isDefaultLimit = uint(retries), false
	}
	return s
}

// Seed makes Delay(n) the same every time. Clients that share a seed retry in
// step, so keep it for tests or give each client its own.
func (s Schedule) Seed(seed uint64) Schedule {
	s.applyDefault()
	if s.isJoined() {
		return s.withParts(s.parts.a.Seed(seed), s.parts.b.Seed(seed))
	}
	var own parts
	if s.parts != nil {
		own = *s.parts
	}
	own.seed, own.seeded = seed, true
	s.parts = &own
	return s
}

// Then follows s, which must end, with next from its first delay. A later
// Cap, Floor, Jitter or Seed applies to both, and a later Limit to the whole.
func (s Schedule) Then(next Schedule) Schedule {
	if s.retries == unlimited {
		panicInvalidArgument(s.String()+" never ends, so give it a Limit first", "Then", next)
	}
	return joinSchedules(then, s, next)
}

// Max is the longer of the two delays, while both schedules go on. It compares
// the two ends of their ranges, and draws once.
func Max(a, b Schedule) Schedule { return joinSchedules(maximum, a, b) }

// Min is the shorter of the two delays, while either schedule goes on. It
// compares the two ends of their ranges, and draws once.
func Min(a, b Schedule) Schedule { return joinSchedules(minimum, a, b) }

// withDefaultCap sets a cap that a later Cap replaces, and that From and Floor can raise.
func (s Schedule) withDefaultCap(d time.Duration) Schedule {
	checkPositive("DefaultCap", d)
	if s.source != exponential || s.ceiling != forever {
		panicInvalidArgument("only an Exponential with no cap takes a default cap", "DefaultCap", d)
	}
	s.ceiling, s.isDefaultCap = d, true
	return s
}

// withDefaultLimit sets a limit that a later Limit, or a policy's MaxElapsed, replaces.
func (s Schedule) withDefaultLimit(retries int) Schedule {
	if retries < 0 || s.source != exponential || s.retries != unlimited {
		panicInvalidArgument("only an Exponential with no limit takes a default limit, of 0 or more", "DefaultLimit", retries)
	}
	s.retries, s.isDefaultLimit = uint(retries), true
	return s
}

// withoutDefaults makes the cap and the limit of s explicit.
func (s Schedule) withoutDefaults() Schedule {
	s.applyDefault()
	s.isDefaultCap, s.isDefaultLimit = false, false
	return s
}

func joinSchedules(operator source, a, b Schedule) Schedule {
	a, b = a.withoutDefaults(), b.withoutDefaults()
	s := newSchedule(operator, 0, &parts{a: a, b: b})
	s.retries = s.getNaturalLength()
	return s
}

// withParts returns a joined schedule with other parts.
func (s Schedule) withParts(a, b Schedule) Schedule {
	s.parts = &parts{a: a, b: b}
	return s
}

package ratelimit_test

import (
	"flag"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry/internal/ratelimit"
)

// A sender drives a Rule on a clock of its own.
type sender struct {
	ratelimit.Rule
	now time.Time
}

// newLimitingSender returns a sender that has just started limiting.
func newLimitingSender() *sender {
	s := &sender{now: time.Unix(0, 0)}
	s.RecordRejected(ratelimit.Reservation{}, 0, s.now)
	return s
}

// sendAttempt waits for a reservation, and takes it.
func (s *sender) sendAttempt() ratelimit.Reservation {
	arrival := s.now
	if s.GetNextSendTime().After(s.now) {
		s.now = s.GetNextSendTime()
	}
	return s.Send(arrival, s.now)
}

func (s *sender) recordSuccesses(times int) {
	for range times {
		s.RecordAccepted(s.sendAttempt(), s.now)
	}
}

func TestRule_ConcurrentRejectionsCauseOneDecrease(t *testing.T) {
	s := newLimitingSender()
	s.recordSuccesses(50)
	before := s.Rate()
	reservations := []ratelimit.Reservation{s.sendAttempt(), s.sendAttempt(), s.sendAttempt()}
	s.RecordRejected(reservations[0], 0, s.now)
	after := s.Rate()
	assert.Less(t, after, before)
	s.RecordRejected(reservations[1], 0, s.now)
	s.RecordRejected(reservations[2], time.Minute, s.now)
	assert.InDelta(t, after, s.Rate(), 0)
	assert.Equal(t, s.now.Add(time.Minute), s.GetNextSendTime(), "a Retry-After delay counts all the same")
}

func TestRule_KeepsTheRateThroughAnOutage(t *testing.T) {
	s := newLimitingSender()
	s.recordSuccesses(50)
	s.RecordRejected(s.sendAttempt(), 0, s.now)
	before := s.Rate()
	for range 30 {
		s.RecordRejected(s.sendAttempt(), 0, s.now)
	}
	assert.InDelta(t, 0.2, s.Rate(), 1e-9)
	s.recordSuccesses(1)
	assert.GreaterOrEqual(t, s.Rate(), before)
}

func TestRule_ReachesHighRatesWithCoarseTimers(t *testing.T) {
	s := newLimitingSender()
	s.recordSuccesses(5000)
	start, rate, sent := s.now, s.Rate(), 0
	require.Greater(t, rate, 5000.0)
	for range 1000 {
		s.now = s.now.Add(time.Millisecond)
		for !s.GetNextSendTime().After(s.now) {
			s.Send(start, s.now)
			sent++
		}
	}
	assert.InEpsilon(t, rate, sent, 0.01)
}

func TestRule_RateStaysPositiveAndFinite(t *testing.T) {
	require.NoError(t, flag.Set("rapid.seed", "1"))
	rapid.Check(t, func(t *rapid.T) {
		s := newLimitingSender()
		var inFlight []ratelimit.Reservation
		takeInFlight := func(t *rapid.T) ratelimit.Reservation {
			inFlight = append(inFlight, s.sendAttempt())
			i := rapid.IntRange(0, len(inFlight)-1).Draw(t, "attempt")
			reservation := inFlight[i]
			inFlight = append(inFlight[:i], inFlight[i+1:]...)
			return reservation
		}
		waits := rapid.SampledFrom([]time.Duration{0, 0, 1, time.Second, 24 * time.Hour})
		t.Repeat(map[string]func(*rapid.T){
			"send":   func(*rapid.T) { inFlight = append(inFlight, s.sendAttempt()) },
			"accept": func(t *rapid.T) { s.RecordAccepted(takeInFlight(t), s.now) },
			"reject": func(t *rapid.T) { s.RecordRejected(takeInFlight(t), waits.Draw(t, "retryAfter"), s.now) },
			"": func(t *rapid.T) {
				require.GreaterOrEqual(t, s.Rate(), 1/60.001)
				require.Less(t, s.Rate(), math.Inf(1))
			},
		})
	})
}

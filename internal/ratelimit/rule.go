// Package ratelimit is the rule inside a retry.Throttle. It computes the rate of
// attempts from which of them a service rejects. It has no
// clock, lock or queue.
//
//  1. Nothing is limited until the first rejection. The rate then starts at what
//     the service accepted in the last second, and grows fast.
//  2. A rejection decreases the rate to between the one that was rejected, and the one
//     at which attempts were accepted since the last decrease.
//  3. Each success raises the rate, slowly at first and then ever faster.
//  4. While nothing at all is accepted, the rate is kept, but the gap between
//     attempts doubles. One success ends that.
//  5. Rejections that look random are ignored; see [noiseFilter].
//  6. After a while with no rejection, limiting stops.
//
// Rates are in attempts a second, and lengths of time in seconds.
package ratelimit

import (
	"cmp"
	"math"
	"time"
)

const (
	minStartRate    = 10
	minRate         = 1.0 / 60
	maxGap          = 5  // between attempts while nothing is accepted
	minRecoveryTime = 10 // with no rejection, before limiting stops

	// Timers can't wake a goroutine much more often than once a millisecond. So
	// attempts that should be closer than this may be sent together after a late timer.
	timerSlack = 5 * time.Millisecond
)

// A Rule is the state of one throttle. Its zero value limits nothing.
type Rule struct {
	rate        float64 // 0 while nothing is limited
	gap         float64 // overrides the rate while nothing is accepted
	growth      growth
	noiseFilter noiseFilter
	recent      secondCounter // of accepted attempts
	latency     time.Duration // a moving average of those that were limited

	latest      Reservation
	pausedUntil time.Time // the latest rejection that counted, plus its Retry-After delay

	// Attempts that are in flight together are rejected together. Each response to
	// a rejection begins a new round, and ignores those that were sent before it.
	round        int
	lastDecrease decrease
}

// A Reservation is what a Rule knew about an attempt when it was sent.
type Reservation struct {
	round  int
	number int
	at     time.Time
	rate   float64
	busy   float64 // the sum of all intervals so far, which leaves out idle time and pauses
}

// A decrease is the rejection that last lowered the rate.
type decrease struct {
	reservation Reservation // that was rejected
	retryAfter  float64     // in seconds
	rejected    int         // attempts since
}

// A sample is what happened between a decrease and a later rejection. It is counted
// by when attempts were sent, so that slow responses don't distort it.
type sample struct {
	rejectedRate       float64 // the rate at the end
	accepted, rejected int
	busy, paused       float64
}

func (c decrease) getSampleUntil(reservation Reservation) sample {
	return sample{
		rejectedRate: reservation.rate,
		accepted:     reservation.number - c.reservation.number - c.rejected, rejected: c.rejected,
		busy: reservation.busy - c.reservation.busy, paused: c.retryAfter,
	}
}

// getAcceptedRate returns the rate at which the service accepted attempts.
func (s sample) getAcceptedRate() float64 { return float64(s.accepted) / s.busy }

// Rate returns the attempts a second that are allowed, or 0 for any number.
func (r *Rule) Rate() float64 {
	if r.rate == 0 {
		return 0
	}
	return 1 / r.getInterval()
}

func (r *Rule) getInterval() float64 { return max(1/r.rate, r.gap) }

// Latency returns how long the service has recently taken to accept an attempt, or
// 0 if that isn't known.
func (r *Rule) Latency() time.Duration { return r.latency }

// GetNextSendTime returns when the next attempt may be sent. Like Send, it is only for when
// Rate is above 0.
func (r *Rule) GetNextSendTime() time.Time {
	return selectLater(r.latest.at.Add(toDuration(r.getInterval())), r.pausedUntil)
}

// Send records an attempt that is sent now, and has been waiting since arrival.
func (r *Rule) Send(arrival, now time.Time) Reservation {
	slack := max(timerSlack-toDuration(r.getInterval()), 0)
	at := selectLater(selectLater(r.GetNextSendTime(), arrival), now.Add(-slack))
	r.latest = Reservation{round: r.round, number: r.latest.number + 1, at: at, rate: r.rate, busy: r.latest.busy + r.getInterval()}
	return r.latest
}

// RecordAccepted records that the service accepted an attempt. One that was sent while Rate
// was 0 has the zero Reservation.
func (r *Rule) RecordAccepted(reservation Reservation, now time.Time) {
	r.recent.add(now)
	r.noiseFilter.addCredit()
	r.gap = 0
	if reservation.number > 0 {
		latency := now.Sub(reservation.at)
		r.latency = (7*cmp.Or(r.latency, latency) + latency) / 8
	}
	if r.rate > 0 && (reservation.round == r.round || r.growth.isFast()) {
		r.rate = r.growth.raiseRate(r.rate)
	}
}

// RecordRejected records that the service rejected an attempt, with a retryAfter of 0 or more.
func (r *Rule) RecordRejected(reservation Reservation, retryAfter time.Duration, now time.Time) {
	if retryAfter > 0 {
		r.pausedUntil = selectLater(r.pausedUntil, now.Add(retryAfter))
	}
	if reservation.number > r.lastDecrease.reservation.number {
		r.lastDecrease.rejected++
	}
	if r.rate > 0 && reservation.round != r.round {
		return
	}
	ignored := retryAfter == 0 && r.noiseFilter.tryIgnore(now)
	if ignored {
		return
	}

	r.round++
	r.pausedUntil = selectLater(r.pausedUntil, now)
	s := r.lastDecrease.getSampleUntil(reservation)
	switch {
	case r.rate == 0:
		r.start(retryAfter, now)
	case s.accepted <= 0:
		r.gap = min(2*r.getInterval(), max(maxGap, 1/r.rate))
	default:
		r.decreaseRate(s, retryAfter+now.Sub(reservation.at), now)
		r.lastDecrease = decrease{reservation: reservation, retryAfter: retryAfter.Seconds()}
	}
}

func (r *Rule) start(retryAfter time.Duration, now time.Time) {
	r.rate = max(r.recent.getRate(now), minStartRate)
	r.growth = fastGrowth
	r.noiseFilter = noiseFilter{}
	r.latest.at = now
	r.lastDecrease = decrease{reservation: r.latest, retryAfter: retryAfter.Seconds()}
}

// decreaseRate lowers the rate. The limit is below the rate that was rejected. It is no
// lower than the rate at which attempts were accepted since the last decrease, including
// the pause. So the new rate is just under the geometric mean of the two.
func (r *Rule) decreaseRate(s sample, lost time.Duration, now time.Time) {
	const (
		margin = 0.97
		prior  = 3 // pseudo-counts, so that one or two attempts have little weight
	)
	share := (float64(s.accepted) + prior) / (s.rejectedRate*(s.busy+s.paused) + prior)
	r.rate = max(margin*s.rejectedRate*math.Sqrt(min(share, 1)), minRate)
	r.growth = newGrowth(s.rejectedRate, r.rate, lost.Seconds())

	resumeRate, random := r.noiseFilter.recordDecrease(s, now)
	if random {
		r.rate = max(r.rate, resumeRate)
		r.growth = fastGrowth
	}
}

// StopIfRecovered stops limiting if the service has rejected nothing for long enough
// that the rate would have grown well past the limit.
func (r *Rule) StopIfRecovered(now time.Time) {
	if now.Sub(r.pausedUntil).Seconds() > max(minRecoveryTime, r.growth.getRecoveryTime(), 4*r.getInterval()) {
		r.rate, r.gap = 0, 0
	}
}

// A secondCounter counts events in the current second and the one before.
type secondCounter struct {
	since           time.Time
	current, before int
}

func (t *secondCounter) add(now time.Time) {
	t.advance(now)
	t.current++
}

func (t *secondCounter) getRate(now time.Time) float64 {
	t.advance(now)
	return float64(max(t.current, t.before))
}

func (t *secondCounter) advance(now time.Time) {
	switch age := now.Sub(t.since); {
	case age >= 2*time.Second:
		*t = secondCounter{since: now}
	case age >= time.Second:
		*t = secondCounter{since: now, before: t.current}
	}
}

func toDuration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func selectLater(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

package ratelimit

import "time"

// A noiseFilter distinguishes random rejections from those of a rate limit.
// Slowing down stops only the second kind, so obeying the first would bring the
// rate down to nothing.
//
// If rejections go on, decrease after decrease, below a rate that the service has already
// sustained, they are treated as random. For a while successes then earn credit
// to cover them, and a rejection that credit covers is ignored. A real
// limit uses the credit up, and the next decrease ends that period.
type noiseFilter struct {
	credit           float64
	creditPerSuccess float64
	until            time.Time // when the credit expires
	decline          decline
}

const (
	maxCreditPerSuccess = 1.6
	maxCredit           = 20
	noisePeriod         = 5 * time.Minute
)

func (n *noiseFilter) addCredit() { n.credit = min(n.credit+n.creditPerSuccess, maxCredit) }

// tryIgnore consumes credit for a rejection, and reports whether there was enough.
func (n *noiseFilter) tryIgnore(now time.Time) bool {
	if n.credit < 1 || now.After(n.until) {
		return false
	}
	n.credit--
	return true
}

// recordDecrease records the sample that a decrease ends. If the rejections now look random, it
// returns the rate to go back to.
func (n *noiseFilter) recordDecrease(s sample, now time.Time) (resumeRate float64, random bool) {
	if n.creditPerSuccess > 0 || s.rejectedRate > 1.25*n.decline.lowest {
		*n = noiseFilter{decline: decline{initialRate: s.rejectedRate, acceptedRate: s.getAcceptedRate(), lowest: s.rejectedRate}}
		return 0, false
	}
	n.decline.add(s)
	if !n.decline.isRandom() {
		return 0, false
	}
	const margin = 1.6
	resumeRate = n.decline.initialRate / 2
	*n = noiseFilter{credit: maxCredit / 3.0, creditPerSuccess: min(margin*n.decline.getRejectionOdds(), maxCreditPerSuccess), until: now.Add(noisePeriod)}
	return resumeRate, true
}

// A decline is a series of decreases, with no recovery between them.
type decline struct {
	initialRate        float64 // the rate that was rejected at the start
	acceptedRate       float64 // the rate at which the service was then accepting attempts
	lowest             float64 // the lowest rate rejected so far
	newLowCount        int     // times that this has fallen by another tenth, below acceptedRate
	accepted, rejected int
}

func (d *decline) add(s sample) {
	d.accepted += s.accepted
	d.rejected += s.rejected
	switch {
	case s.rejectedRate < 2*minRate: // it can fall no further
		d.newLowCount++
	case s.rejectedRate > d.acceptedRate: // a limit explains this one
		d.lowest = min(d.lowest, s.rejectedRate)
	case s.rejectedRate < 0.9*d.lowest:
		d.lowest = s.rejectedRate
		d.newLowCount++
	}
}

func (d *decline) getRejectionOdds() float64 { return float64(d.rejected) / float64(d.accepted) }

// isRandom asks for more proof when rejections are frequent. Other processes
// under the same limit can cause those, and slowing this one doesn't stop them
// at once. It asks for no more at a very low rate, where each further decrease takes minutes.
func (d *decline) isRandom() bool {
	const verySlowRate = 0.25
	needed := 3.0
	if d.lowest > verySlowRate {
		needed += min(12*d.getRejectionOdds(), 4)
	}
	return float64(d.newLowCount) >= needed
}

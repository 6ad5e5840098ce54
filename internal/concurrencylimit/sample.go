package concurrencylimit

import (
	"math"
	"time"
)

const (
	minSampleSize = 10
	// latencyResolution is added to each latency, so that scheduling noise in calls of a
	// few microseconds is not a large ratio.
	latencyResolution = 200 * time.Microsecond
	// failureTolerance is the rise in the failure rate that is ignored.
	failureTolerance = 0.05
)

// The z-scores that the tests require.
const (
	weakEvidence      = 2
	moderateEvidence  = 2.5
	overshootEvidence = 3
	strongEvidence    = 3.7
)

// latencyStats holds the sums for a mean and for a z-test. The test is on the
// logarithms, whose variance is small even if the latencies have a heavy tail.
type latencyStats struct{ count, sum, logSum, logSquareSum float64 }

func (s *latencyStats) add(latency time.Duration) {
	nanoseconds := float64(latency + latencyResolution)
	logarithm := math.Log(nanoseconds)
	s.count++
	s.sum += nanoseconds
	s.logSum += logarithm
	s.logSquareSum += logarithm * logarithm
}

// getMean returns the mean in nanoseconds, or 0 if s is empty.
func (s latencyStats) getMean() float64 { return s.sum / max(s.count, 1) }

func (s latencyStats) getLogMean() float64 { return s.logSum / max(s.count, 1) }

func (s latencyStats) getLogVariance() float64 {
	return max(0, s.logSquareSum-s.logSum*s.getLogMean()) / max(s.count-1, 1)
}

// exceeds reports whether the mean of s is more than ratio times that of other, and
// the two differ by at least zScore standard errors.
func (s latencyStats) exceeds(other latencyStats, ratio, zScore float64) bool {
	if s.count == 0 || other.count == 0 || s.getMean() <= ratio*other.getMean() {
		return false
	}
	difference, variance := s.compareLogMeans(other)
	return difference >= zScore*math.Sqrt(variance)
}

// compareLogMeans returns the logarithm of the ratio of s's geometric mean to other's, and
// its variance, which is above 0.
func (s latencyStats) compareLogMeans(other latencyStats) (difference, variance float64) {
	if s.count == 0 || other.count == 0 {
		return 0, 1
	}
	variance = max(s.getLogVariance(), other.getLogVariance(), 1e-9)
	return s.getLogMean() - other.getLogMean(), variance/s.count + variance/other.count
}

// failureStats counts attempts, and the failures among them.
type failureStats struct{ count, failureCount float64 }

func (s failureStats) getRate() float64 { return s.failureCount / max(s.count, 1) }

func (s *failureStats) add(isFailure bool) {
	s.count++
	if isFailure {
		s.failureCount++
	}
}

func (s failureStats) merge(other failureStats) failureStats {
	return failureStats{s.count + other.count, s.failureCount + other.failureCount}
}

// scale returns s with the weight of at most maxCount attempts.
func (s failureStats) scale(maxCount float64) failureStats {
	count := min(s.count, maxCount)
	return failureStats{count, count * s.getRate()}
}

// exceeds reports whether the failure rate of s is above that of other by at least zScore
// standard errors, and by more than a tolerance that widens as other's rate nears a half.
func (s failureStats) exceeds(other failureStats, zScore float64) bool {
	if s.count == 0 || other.count == 0 || s.getRate() <= other.getRate()+failureTolerance+min(other.getRate(), 1-other.getRate())/2 {
		return false
	}
	// The arcsine transform gives every rate the same variance. A plain z-test finds
	// a single failure significant when the other rate is near 0.
	transform := func(s failureStats) float64 {
		return 2 * math.Asin(math.Sqrt((s.failureCount+0.375)/(s.count+0.75)))
	}
	s.failureCount -= other.getRate() // a continuity correction, or 10 of 10 would exceed a half
	return transform(s)-transform(other) >= zScore*math.Sqrt(1/s.count+1/other.count)
}

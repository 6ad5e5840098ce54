package tokenbucket

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/outcome"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

var defaultSettings = Settings{Ratio: 1.25, Burst: 3}

// A fixture is a bucket with a manual clock.
type fixture struct {
	Bucket
	now time.Duration
}

func newFixture() *fixture {
	const start = -1000 * time.Hour // clock readings can be negative
	return &fixture{New(defaultSettings, start), start}
}

// runAttempts runs count first attempts in sequence.
func (f *fixture) runAttempts(count int, class outcome.Class, latency time.Duration) {
	for range count {
		f.BeginAttempt(f.now)
		f.now += latency
		f.EndAttempt(class, false, f.now-latency, f.now)
	}
}

// countTokens returns the number of retries that the balance allows.
func (f *fixture) countTokens() (count int) {
	for copied := f.Bucket; copied.hasToken(); count++ {
		copied.BeginRetry(f.now)
	}
	return count
}

func TestBucket_Tokens(t *testing.T) {
	f := newFixture()
	assert.Equal(t, 4, f.countTokens(), "a first attempt and Burst retries")
	f.runAttempts(100, outcome.Failure, ms)
	assert.True(t, f.IsExhausted())
	f.runAttempts(2, outcome.Success, ms)
	assert.Zero(t, f.countTokens(), "the balance has only returned to 0.5")
	assert.False(t, f.IsExhausted())
	f.runAttempts(1, outcome.ErrorResponse, ms)
	assert.Equal(t, 1, f.countTokens())
	f.runAttempts(100, outcome.Success, ms)
	assert.Equal(t, 4, f.countTokens())
}

func TestBucket_RefillsWhenIdle(t *testing.T) {
	f := newFixture()
	f.runAttempts(10, outcome.Timeout, sec)
	f.now += idleTimeout
	f.runAttempts(1, outcome.Failure, ms)
	assert.Equal(t, 3, f.countTokens())
}

func TestBucket_SlowAttemptEmptiesUnlessOvertaken(t *testing.T) {
	for _, class := range []outcome.Class{outcome.Success, outcome.Timeout} {
		f := newFixture()
		f.runAttempts(50, outcome.Success, 20*ms)
		start := f.now
		f.BeginAttempt(start)
		f.now += sec
		f.runAttempts(1, outcome.Success, 20*ms)
		f.EndAttempt(class, false, start, f.now)
		assert.Equal(t, 4, f.countTokens(), "class %d", class)

		f.runAttempts(1, class, 2*sec)
		assert.Zero(t, f.countTokens(), "class %d", class)
	}
}

func TestBucket_ProgressIsNeverSlow(t *testing.T) {
	f := newFixture()
	f.runAttempts(50, outcome.Success, 20*ms)
	f.runAttempts(1, outcome.Progress, 30*sec)
	assert.Equal(t, 4, f.countTokens())
	assert.Equal(t, 20*ms, f.baseline.latency)
}

func TestBucket_ProbeInterval(t *testing.T) {
	for name, c := range map[string]struct {
		count    int
		class    outcome.Class
		latency  time.Duration
		expected time.Duration
	}{
		"the minimum":            {10, outcome.Failure, 0, 50 * ms},
		"grows with the failure": {12, outcome.Failure, 100 * ms, 3 * sec},
		"the maximum":            {100, outcome.Throttled, 100 * ms, 10 * sec},
		"a slow latency":         {1, outcome.Success, 300 * ms, 300 * ms},
		"one timeout":            {1, outcome.Timeout, 20 * ms, 50 * ms},
		"two timeouts":           {2, outcome.Timeout, 20 * ms, 10 * sec},
	} {
		f := newFixture()
		f.runAttempts(50, outcome.Success, 10*ms)
		f.runAttempts(c.count, c.class, c.latency)
		assert.Equal(t, c.expected, c.latency+f.GetRetryDelay(f.now), name)
	}
}

func TestBucket_ProbesOverlapUnlessOverloaded(t *testing.T) {
	f := newFixture()
	f.runAttempts(50, outcome.Success, sec)
	f.runAttempts(10, outcome.Failure, 0)
	assert.Equal(t, sec/2, f.GetRetryDelay(f.now))
	f.runAttempts(1, outcome.Timeout, sec)
	assert.Equal(t, probeFactor*sec, sec+f.GetRetryDelay(f.now))
}

func TestBucket_ProbeIntervalOfSingleCall(t *testing.T) {
	for failureDuration, expected := range map[time.Duration]time.Duration{2 * sec: 2 * sec, 30 * sec: 5 * sec} {
		f := newFixture()
		f.runAttempts(10, outcome.Failure, 0)
		f.now += failureDuration
		f.BeginRetry(f.now)
		f.EndAttempt(outcome.Failure, true, f.now, f.now)
		assert.Equal(t, expected, f.GetRetryDelay(f.now))
	}
}

func TestBucket_ExcludedAttemptsDoNotPostponeProbe(t *testing.T) {
	f := newFixture()
	f.runAttempts(12, outcome.Failure, 50*ms)
	expected := f.now + f.GetRetryDelay(f.now)
	f.runAttempts(50, outcome.Excluded, 10*ms)
	assert.Equal(t, expected, f.now+f.GetRetryDelay(f.now))
}

func TestBucket_PerSecond(t *testing.T) {
	f := newFixture()
	f.runAttempts(100, outcome.Failure, 100*ms)
	f.Configure(Settings{Ratio: 1.25, Burst: 3, PerSecond: 4})
	assert.Zero(t, f.GetRetryDelay(f.now))
	f.BeginRetry(f.now)
	assert.Equal(t, 250*ms, f.GetRetryDelay(f.now))

	for perSecond, expected := range map[float64]time.Duration{1e-300: bypassInterval, math.Inf(1): 0} {
		f.Configure(Settings{Ratio: 1.25, Burst: 3, PerSecond: perSecond})
		assert.Equal(t, expected, f.GetRetryDelay(f.now), "PerSecond %v", perSecond)
	}
}

func TestBucket_TokenBypass(t *testing.T) {
	for name, c := range map[string]struct {
		class    outcome.Class
		latency  time.Duration
		expected time.Duration
	}{
		"enabled after a fast failure":  {outcome.Failure, 10 * ms, bypassInterval},
		"disabled after a slow failure": {outcome.Failure, 2 * sec, maxProbeInterval},
		"disabled after a slow success": {outcome.Success, 500 * ms, maxProbeInterval},
		"disabled after a timeout":      {outcome.Timeout, 500 * ms, maxProbeInterval},
	} {
		f := newFixture()
		f.runAttempts(50, outcome.Success, 10*ms)
		f.runAttempts(100, outcome.Failure, 100*ms)
		f.runAttempts(1, c.class, c.latency)
		f.BeginRetry(f.now)
		assert.Equal(t, c.expected, f.GetRetryDelay(f.now), name)
	}
}

func TestBaseline_FollowsNewLatencyOnlyWithNoRetriesOrTimeouts(t *testing.T) {
	for name, c := range map[string]struct {
		disturb        func(*fixture)
		expectedIsSlow bool
	}{
		"neither":  {func(*fixture) {}, false},
		"retries":  {func(f *fixture) { f.BeginRetry(f.now) }, true},
		"timeouts": {func(f *fixture) { f.runAttempts(1, outcome.Timeout, 2*sec) }, true},
	} {
		f := newFixture()
		f.runAttempts(50, outcome.Success, 20*ms)
		for range 4 {
			c.disturb(f)
			f.runAttempts(5, outcome.Success, sec)
		}
		assert.Equal(t, c.expectedIsSlow, f.baseline.isSlow(sec), name)
	}
}

func TestBaseline_ClampsOutliers(t *testing.T) {
	f := newFixture()
	f.runAttempts(50, outcome.Success, 20*ms)
	f.runAttempts(1, outcome.Success, time.Hour)
	assert.True(t, f.baseline.isSlow(sec))
}

package localbreaker_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/localbreaker"
)

func TestBaseline_IsMinimumOfTwoWindows(t *testing.T) {
	const ms = time.Millisecond
	var baseline localbreaker.Baseline
	assert.Zero(t, baseline.Latency())
	now := -time.Hour // as in a synctest bubble
	for _, step := range []struct {
		name                        string
		count                       int
		interval, latency, expected time.Duration
	}{
		{"the first success sets it", 1, 0, 50 * ms, 50 * ms},
		{"a faster success lowers it at once", 1, 0, 10 * ms, 10 * ms},
		{"a few slow successes do not raise it, however late", 20, time.Hour, time.Second, 10 * ms},
		{"nor does a burst of them", 1000, ms, time.Second, 10 * ms},
		{"two full windows do", 200, 100 * ms, time.Second, time.Second},
	} {
		for range step.count {
			now += step.interval
			baseline.RecordSuccess(step.latency, now)
		}
		assert.Equal(t, step.expected, baseline.Latency(), step.name)
	}
}

func TestBaseline_SamplesOnlyFastCalls(t *testing.T) {
	var baseline localbreaker.Baseline
	countTimed := func() (count int) {
		for range 6400 {
			if baseline.ShouldTime() {
				count++
			}
		}
		return count
	}
	assert.Equal(t, 6400, countTimed())
	baseline.RecordSuccess(time.Microsecond, 0)
	assert.InDelta(t, 100, countTimed(), 70)
	baseline.RecordSuccess(time.Millisecond, 0)
	assert.Equal(t, 6400, countTimed())
}

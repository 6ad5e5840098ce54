package retryconfig_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry"
)

var errDown = errors.New("down")

// countAttempts returns how many attempts p makes at an op that always fails.
func countAttempts(t *testing.T, p retry.Policy) (n int) {
	_ = retry.Run(t.Context(), p, func(context.Context) error {
		n++
		return errDown
	})
	return n
}

// formatInheritingFile returns a file in which service "a" inherits from "*".
func formatInheritingFile(fallback, overrides string) string {
	return fmt.Sprintf("services:\n  '*': {%s}\n  a: {%s}", fallback, overrides)
}

func TestMaxElapsed_RemovesDefaultRetryLimit(t *testing.T) {
	for _, file := range []string{
		formatInheritingFile("", "max_elapsed: 5m"),
		formatInheritingFile("", "max_elapsed: 5m, schedule: {}"),
		formatInheritingFile("", "max_elapsed: 5m, schedule: {initial: 5s, max: 30s}"),
		formatInheritingFile("", "schedule: {jitter: 0}, max_elapsed: 5m"),
		formatInheritingFile("", "schedule: 10s, max_elapsed: 5m"),
		formatInheritingFile("max_elapsed: 5m", "schedule: {initial: 5s, max: 30s}"),
		formatInheritingFile("schedule: {initial: 5s, max: 30s}", "max_elapsed: 5m"),
		formatInheritingFile("schedule: {initial: 5s}", "schedule: {max: 30s}, max_elapsed: 5m"),
		formatInheritingFile("schedule: {initial: 5s}, max_elapsed: 5m", "schedule: {max: 30s}"),
		formatInheritingFile("schedule: Exponential(2)", "schedule: {max: 30s}, max_elapsed: 5m"),
		formatInheritingFile("schedule: Steps(1s)", "schedule: {initial: 1s}, max_elapsed: 5m"),
		formatInheritingFile("schedule: {retries: 2}", `schedule: "", max_elapsed: 5m`),
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			_ = retry.Run(t.Context(), loadRegistry(t, file).Policy("a"), func(context.Context) error { return errDown })
			assert.InDelta(t, 285, time.Since(start).Seconds(), 15, file)
		})
	}
}

func TestRetryLimit_AppliesIfExplicitOrWithoutMaxElapsed(t *testing.T) {
	for file, expected := range map[string]int{
		formatInheritingFile("", "schedule: {retries: 4}, max_elapsed: 5m"):                               5,
		formatInheritingFile("max_elapsed: 5m", "schedule: {retries: 0}"):                                 1,
		formatInheritingFile("schedule: {retries: 2}", "schedule: {initial: 1s}, max_elapsed: 5m"):        3,
		formatInheritingFile("schedule: Exponential(2).Limit(4)", "schedule: {max: 9s}, max_elapsed: 5m"): 5,
		formatInheritingFile("schedule: {initial: 1s}, max_elapsed: 5m", "max_elapsed: 0"):                5,
	} {
		synctest.Test(t, func(t *testing.T) {
			assert.Equal(t, expected, countAttempts(t, loadRegistry(t, file).Policy("a")), file)
		})
	}
}

func TestScheduleFields_GrowWithoutMax(t *testing.T) {
	for _, test := range []struct {
		fallback, overrides string
		first, fourth       time.Duration
	}{
		{"{}", "{initial: 30s, factor: 3}", 30 * time.Second, 810 * time.Second},
		{"{}", "{initial: 2m}", 2 * time.Minute, 16 * time.Minute},
		{"{initial: 1s}", "{initial: 1h}", time.Hour, 8 * time.Hour},
		{"{initial: 1m}", "{factor: 10}", time.Minute, 1000 * time.Minute},
		{"{factor: 3}", "{initial: 1m}", time.Minute, 27 * time.Minute},
		{"Exponential(3)", "{initial: 1m}", time.Minute, 27 * time.Minute},
		{"1s", "{initial: 1m}", time.Minute, 8 * time.Minute},
	} {
		const both = "schedule: %s, breaker: {cooldown: %[1]s}"
		r := loadRegistry(t, formatInheritingFile(fmt.Sprintf(both, test.fallback), fmt.Sprintf(both, test.overrides)))
		for _, s := range []retry.Schedule{r.Policy("a").Schedule, r.Breaker("a").Cooldown} {
			first, _ := s.Jitter(0).Delay(1)
			fourth, _ := s.Jitter(0).Delay(4)
			assert.Equal(t, [2]time.Duration{test.first, test.fourth}, [2]time.Duration{first, fourth}, "%v gives %v", test, s)
		}
	}
}

func TestCooldown_DefaultMaxIsOneMinute(t *testing.T) {
	for _, fields := range []string{"{initial: 10ms}", "{initial: 10s}", "{initial: 30s}", "{factor: 3}", "{initial: 10s, factor: 3}"} {
		r := loadRegistry(t, formatInheritingFile("", fmt.Sprintf("breaker: {cooldown: %s}", fields)))
		longest, _ := r.Breaker("a").Cooldown.Jitter(0).Delay(100)
		assert.Equal(t, time.Minute, longest, fields)
	}
}

func TestScheduleFields_GrowFromDefaultMax(t *testing.T) {
	r := loadRegistry(t, formatInheritingFile("", "schedule: {initial: 10s, factor: 3}"))
	fourth, _ := r.Policy("a").Schedule.Jitter(0).Delay(4)
	assert.Equal(t, 270*time.Second, fourth)
}

func TestCooldown_AcceptsEveryForm(t *testing.T) {
	for written, expected := range map[string]string{
		"10s":           "Constant(10s)",
		`"1m30s"`:       "Constant(1m30s)",
		".5s":           "Constant(500ms)",
		"[1s, 5s, 1m]":  "Steps(1s, 5s, 1m0s)",
		"{initial: 1s}": "Exponential(2).From(1s).Cap(1m0s).Jitter(0.2)",
		"{jitter: 0}":   "Exponential(2).From(5s).Cap(1m0s)",
		"{max: 2s}":     "Exponential(2).From(5s).Cap(2s).Jitter(0.2)",
	} {
		r := loadRegistry(t, formatInheritingFile("", "breaker: {cooldown: "+written+"}"))
		assert.Equal(t, expected, r.Breaker("a").Cooldown.String(), written)
	}
}

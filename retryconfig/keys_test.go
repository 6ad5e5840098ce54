package retryconfig_test

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
)

// listRoundTrips returns the file, and its copies through each output format.
func listRoundTrips(t *testing.T, text string) map[string]retryconfig.File {
	t.Helper()
	file := parseFile(t, text)
	asJSON, err := json.Marshal(file)
	require.NoError(t, err)
	asYAML, err := yaml.Dump(file)
	require.NoError(t, err)
	return map[string]retryconfig.File{
		"original": file, "Describe": parseFile(t, file.Describe()),
		"JSON": parseFile(t, string(asJSON)), "YAML": parseFile(t, string(asYAML)),
	}
}

func TestKeys_SetQueueWaitAndClientPolicy(t *testing.T) {
	const inherited = "max_queue_wait: 1s, stall_timeout: 30s, hedge: 0.05"
	for overrides, expected := range map[string]retry.Policy{
		"": {MaxQueueWait: time.Second, Client: retry.ClientPolicy{StallTimeout: 30 * time.Second, Hedge: 0.05}},
		"max_queue_wait: 2s, stall_timeout: 5m, hedge: 1":       {MaxQueueWait: 2 * time.Second, Client: retry.ClientPolicy{StallTimeout: 5 * time.Minute, Hedge: 1}},
		"max_queue_wait: Never, stall_timeout: off, hedge: OFF": {MaxQueueWait: -1, Client: retry.ClientPolicy{StallTimeout: -1, Hedge: -1}},
		"max_queue_wait: -1ns, stall_timeout: false, hedge: -1": {MaxQueueWait: -1, Client: retry.ClientPolicy{StallTimeout: -1, Hedge: -1}},
		"max_queue_wait: 0, stall_timeout: 0, hedge: 0":         {Client: retry.ClientPolicy{Hedge: -1}},
	} {
		for format, file := range listRoundTrips(t, formatInheritingFile(inherited, overrides)) {
			if format == "Describe" && expected.MaxQueueWait == 0 {
				continue // Describe omits defaults, so its output inherits again
			}
			policy := buildRegistry(t, file).Policy("a")
			assert.Equal(t, expected.MaxQueueWait, policy.MaxQueueWait, "%s: %s", format, overrides)
			assert.Equal(t, expected.Client, policy.Client, "%s: %s", format, overrides)
		}
	}
}

func TestMaxQueueWait_FollowsUpdate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const format = `services: {a: {schedule: [], throttle: true, max_queue_wait: %s}}`
		r := loadRegistry(t, fmt.Sprintf(format, "never"))
		runCall := func(result error) error {
			return retry.Run(t.Context(), r.Policy("a"), func(context.Context) error { return result })
		}
		require.ErrorIs(t, runCall(retry.After(10*time.Second, errDown)), errDown)
		start := time.Now()
		require.ErrorIs(t, runCall(nil), retry.ErrNotAdmitted)
		assert.Zero(t, time.Since(start))

		updateRegistry(t, r, fmt.Sprintf(format, "1m"))
		require.NoError(t, runCall(nil))
		assert.GreaterOrEqual(t, time.Since(start), 10*time.Second)
	})
}

func TestLimiter_AcceptsEveryForm(t *testing.T) {
	type bounds struct{ min, max int }
	for text, expected := range map[string]*bounds{
		formatInheritingFile("", ""):                                               nil,
		formatInheritingFile("", "limiter: false"):                                 nil,
		formatInheritingFile("", "limiter: {enabled: false, max: 3}"):              nil,
		formatInheritingFile("", "limiter: true"):                                  {},
		formatInheritingFile("", "limiter: {}"):                                    {},
		formatInheritingFile("limiter: {max: 9}", ""):                              {0, 9},
		formatInheritingFile("limiter: {max: 9}", "limiter: {min: 2}"):             {2, 9},
		formatInheritingFile("limiter: {enabled: false, max: 9}", "limiter: true"): {0, 9},
	} {
		for format, file := range listRoundTrips(t, text) {
			policy, _, _ := file.Service("a")
			for _, limiter := range []*retry.Limiter{policy.Limiter, buildRegistry(t, file).Policy("a").Limiter} {
				var actual *bounds
				if limiter != nil {
					actual = &bounds{limiter.Min, limiter.Max}
				}
				assert.Equal(t, expected, actual, "%s: %s", format, text)
			}
		}
	}
	assert.Nil(t, loadRegistry(t, formatInheritingFile("limiter: true", "limiter: false")).Policy("a").Limiter)
}

func TestLimiter_KeepsSlotsAndQueueThroughUpdates(t *testing.T) {
	for _, name := range []string{"listed", "unlisted"} {
		synctest.Test(t, func(t *testing.T) {
			const format = `services: {"*": {limiter: {min: %d, max: %[1]d}}, listed: {}}`
			r := loadRegistry(t, fmt.Sprintf(format, 2))
			limiter := r.Policy(name).Limiter
			assert.NotSame(t, limiter, r.Policy("another").Limiter)
			var wg sync.WaitGroup
			for range 10 {
				wg.Go(func() {
					assert.NoError(t, retry.Run(t.Context(), r.Policy(name), func(context.Context) error {
						time.Sleep(time.Second)
						return nil
					}))
				})
			}
			synctest.Wait()
			assert.Equal(t, retry.LimiterStats{Limit: 2, InFlight: 2, Queued: 8}, limiter.Stats())

			updateRegistry(t, r, fmt.Sprintf(format, 7))
			synctest.Wait()
			assert.Same(t, limiter, r.Policy(name).Limiter)
			assert.Equal(t, retry.LimiterStats{Limit: 7, InFlight: 7, Queued: 3}, limiter.Stats())

			updateRegistry(t, r, "{}")
			assert.Nil(t, r.Policy(name).Limiter)
			wg.Wait()
		})
	}
}

func TestLimiter_UpdateAppliesToQueuedCalls(t *testing.T) {
	const initial = `services: {a: {limiter: {max: 12}}}`
	for update, expected := range map[string]struct{ inFlight, limitAfterRevert int }{
		`services: {a: {limiter: false}}`:                     {50, 10},
		`services: {a: {limiter: {enabled: false, max: 12}}}`: {50, 10},
		`services: {}`:                        {50, 10},
		`services: {a: {limiter: {min: 30}}}`: {30, 12},
		`services: {a: {limiter: {max: 30}}}`: {10, 10},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := loadRegistry(t, initial)
			limiter := r.Policy("a").Limiter
			var wg sync.WaitGroup
			defer wg.Wait()
			startCall := func() {
				wg.Go(func() {
					assert.NoError(t, retry.Run(t.Context(), r.Policy("a"), func(context.Context) error {
						time.Sleep(time.Second)
						return nil
					}))
				})
				synctest.Wait()
			}
			for range 50 {
				startCall()
			}
			assert.Equal(t, retry.LimiterStats{Limit: 10, InFlight: 10, Queued: 40}, limiter.Stats())

			updateRegistry(t, r, update)
			synctest.Wait()
			assert.Equal(t, expected.inFlight, limiter.Stats().InFlight, update)

			updateRegistry(t, r, initial)
			startCall()
			expectedStats := retry.LimiterStats{Limit: expected.limitAfterRevert, InFlight: expected.inFlight, Queued: 51 - expected.inFlight}
			assert.Equal(t, expectedStats, limiter.Stats(), update)
		})
	}
}

func TestPolicy_CountsEachAttemptOnceInBreaker(t *testing.T) {
	r := loadRegistry(t, `services: {a: {schedule: []}}`)
	fail := func(context.Context) error { return errDown }
	require.Error(t, retry.Run(t.Context(), r.Policy("a"), r.Breaker("a").Guard(fail)))
	assert.Equal(t, 1, r.Breaker("a").Stats().Failures)

	policy := r.Policy("a")
	policy.Breaker = r.Breaker("a")
	require.Error(t, retry.Run(t.Context(), policy, fail))
	assert.Equal(t, 2, r.Breaker("a").Stats().Failures)
}

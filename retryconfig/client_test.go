package retryconfig_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retryhttp"
)

// A fakeService always gives one status, and counts the attempts.
type fakeService struct{ status, attemptCount int }

func (s *fakeService) RoundTrip(*http.Request) (*http.Response, error) {
	s.attemptCount++
	return &http.Response{StatusCode: s.status, Body: http.NoBody}, nil
}

// newAttemptCounter returns a function that counts the attempts of one GET, through a client
// whose retries only r limits.
func newAttemptCounter(t *testing.T, r *retryconfig.Registry, status int) func(url string) int {
	service := &fakeService{status: status}
	client := &http.Client{Transport: &retryhttp.Transport{Base: service, PolicyFor: r.Policy, Breakers: r.Breakers(), DisableBudget: true}}
	return func(url string) int {
		service.attemptCount = 0
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
		require.NoError(t, err)
		resp, err := client.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		return service.attemptCount
	}
}

func TestHTTPClient_ZeroRetriesMakesOneAttempt(t *testing.T) {
	for _, once := range []string{"{retries: 0}", "[]", "Steps()", "Exponential(2).Limit(0)"} {
		synctest.Test(t, func(t *testing.T) {
			countGetAttempts := newAttemptCounter(t, loadRegistry(t, `
services:
  "*": {schedule: {retries: 4}, max_elapsed: 5m, attempt_timeout: 30s, throttle: true}
  https://once.test:
    schedule: `+once), http.StatusServiceUnavailable)
			assert.Equal(t, 1, countGetAttempts("https://ONCE.test:443/path?query"), once)
			assert.Equal(t, 5, countGetAttempts("https://other.test"))
		})
	}
}

func TestHTTPClient_FollowsUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const url = "https://api.test"
		r := loadRegistry(t, "enabled: false")
		countGetAttempts := newAttemptCounter(t, r, http.StatusServiceUnavailable)
		assert.Equal(t, 10, countGetAttempts(url), "the client's default")

		updateRegistry(t, r, "enabled: false\nservices: {'https://api.test': {schedule: {retries: 2}, budget: {}}}")
		assert.Equal(t, 3, countGetAttempts(url))

		updateRegistry(t, r, "enabled: false\nservices: {'*': {max_elapsed: 5m}}")
		start := time.Now()
		countGetAttempts(url)
		assert.InDelta(t, 285, time.Since(start).Seconds(), 15)
	})
}

func TestHTTPClient_ClassifiesBreakerFailures(t *testing.T) {
	for status, expected := range map[int]retry.State{404: retry.Closed, 503: retry.Open} {
		r, err := parseFile(t, `services: {"*": {schedule: [], breaker: {trip: Consecutive(3), cooldown: 1h}}}`).Build(retryconfig.Options{
			IsFailure: func(string, error) bool { return true },
		})
		require.NoError(t, err)
		countGetAttempts := newAttemptCounter(t, r, status)
		for range 3 {
			countGetAttempts("https://api.test")
		}
		assert.Equal(t, expected, r.Breaker("https://api.test").State(), status)
	}
}

package retryconfig_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retryconfig"
)

func TestDescribe_AppliesInheritance(t *testing.T) {
	f := parseFile(t, `
enabled: false
services:
  "*": {schedule: {initial: 1s, max: 30s}, breaker: {store: redis}}
  "a: b": {max_elapsed: 5m, throttle: true, budget: {}, breaker: {store: "", depends_on: [db]}}
`)
	assert.Equal(t, `enabled: false
services:
  "*":
    schedule: Exponential(2).From(1s).Cap(30s).Jitter(0.2).DefaultLimit(4)
    breaker:
      store: "redis"
  "a: b":
    schedule: Exponential(2).From(1s).Cap(30s).Jitter(0.2)
    max_elapsed: 5m0s
    throttle: true
    budget: {}
    breaker:
      depends_on: ["db"]
  "db":
    schedule: Exponential(2).From(1s).Cap(30s).Jitter(0.2).DefaultLimit(4)
    breaker:
      store: "redis"
`, f.Describe())
	assert.Equal(t, "services:\n  \"*\": {}\n", retryconfig.File{}.Describe())
}

func TestDescribe_RoundTripsSample(t *testing.T) {
	assertIsSample(t, loadRegistry(t, parseFile(t, readSample(t)).Describe()))
}

func TestService_OmitsStores(t *testing.T) {
	f := parseFile(t, readSample(t))
	policy, breaker, listed := f.Service("búsqueda")
	assert.True(t, listed)
	assert.Equal(t, 2*time.Second, policy.AttemptTimeout)
	assert.Equal(t, 1000, policy.Budget.Burst)
	assert.Equal(t, 3, breaker.Probes)
	assert.Nil(t, breaker.Store)

	policy, breaker, listed = f.Service("other")
	assert.False(t, listed)
	assert.Equal(t, "other", policy.Name)
	assert.Equal(t, 20*time.Second, policy.MaxElapsed)
	assert.Nil(t, policy.Budget)
	assert.Nil(t, policy.Throttle)
	assert.Equal(t, "Consecutive(5)", breaker.Trip.String())
}

func TestService_ResultsShareNoState(t *testing.T) {
	f := parseFile(t, `services: {a: {throttle: true, budget: {}, breaker: {}}}`)
	first, firstBreaker, _ := f.Service("a")
	second, secondBreaker, _ := f.Service("a")
	assert.NotSame(t, first.Throttle, second.Throttle)
	assert.NotSame(t, first.Budget, second.Budget)
	assert.NotSame(t, firstBreaker, secondBreaker)
}

func TestService_BreakerIsNilUnlessConfiguredAndEnabled(t *testing.T) {
	for _, text := range []string{
		`services: {a: {}}`,
		`services: {a: {breaker: {enabled: false}}}`,
		`{enabled: false, services: {a: {breaker: {}}}}`,
	} {
		_, breaker, _ := parseFile(t, text).Service("a")
		assert.Nil(t, breaker, text)
	}
}

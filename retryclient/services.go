package retryclient

import (
	"cmp"
	"fmt"
	"sync/atomic"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/lru"
)

// A Config has the settings that every client shares. The zero value gives the
// defaults of [retry.Policy.ForService], with a budget for each service.
type Config struct {
	// Policy decides on retries.
	Policy retry.Policy
	// PolicyFor, if set, replaces Policy. It is called with the key of each call.
	PolicyFor func(key string) retry.Policy
	// Breakers, if set, has the breaker for each key, unless the policy has one.
	Breakers *retry.Group
	// DisableBudget turns off the budget that each key has when the policy has none.
	DisableBudget bool
	// Throttle gives each key a [retry.Throttle], unless the policy has one.
	Throttle bool
	// LimitConcurrency gives each key a [retry.Limiter], unless the policy has one.
	LimitConcurrency bool
	// Hedge, if not 0, gives each key a [retry.Hedger] with this Extra, up to 1.
	Hedge float64
}

// selectPolicy sets policy to that of one call. A policy with no hook inherits that of
// the policy which it replaces.
func (c *Config) selectPolicy(policy *retry.Policy, key string, override *retry.Policy) {
	*policy = c.Policy
	replacePolicy := func(next retry.Policy) {
		if next.OnEvent == nil {
			next.OnEvent = policy.OnEvent
		}
		*policy = next
	}
	if c.PolicyFor != nil && (override == nil || override.OnEvent == nil) {
		replacePolicy(c.PolicyFor(key))
	}
	if override != nil {
		replacePolicy(*override)
	}
}

const maxServices = 10_000

// Services is a client's table of state for each service. Past 10,000 keys, the least
// recently used are evicted. The zero value is ready, and safe for concurrent use.
type Services struct{ table lru.Table[service] }

// A service is the state for one key.
type service struct {
	key      string
	budget   retry.Budget
	throttle retry.Throttle
	limiter  atomic.Pointer[retry.Limiter]
	hedger   atomic.Pointer[retry.Hedger]

	hasBodyFailure atomic.Bool // see Call.EndBody
}

// NewCall returns a call to the service with this key, which names its events and
// must hold no secrets. override, if not nil, replaces the policy of config for this
// call. The error is for an invalid setting.
func (s *Services) NewCall(config *Config, key string, override *retry.Policy) (*Call, error) {
	svc := s.table.Find(key)
	if svc == nil {
		svc, _ = s.table.Add(key, maxServices, func(key string) *service { return &service{key: key} }, nil)
	}
	budget := &svc.budget
	if config.DisableBudget {
		budget = nil
	}
	call := &Call{service: svc}
	policy := &call.Policy
	config.selectPolicy(policy, svc.key, override)
	*policy = policy.ForService(svc.key, budget)
	if config.Throttle && policy.Throttle == nil {
		policy.Throttle = &svc.throttle
	}
	if config.LimitConcurrency && policy.Limiter == nil {
		policy.Limiter = svc.getLimiter()
	}
	if config.Breakers != nil && policy.Breaker == nil {
		policy.Breaker = config.Breakers.Get(svc.key)
	}

	if !(config.Hedge >= 0 && config.Hedge <= 1) {
		return nil, fmt.Errorf("retry: Hedge is %v, and must be from 0 to 1", config.Hedge)
	}
	if !(policy.Client.Hedge <= 1) {
		return nil, fmt.Errorf("retry: Policy.Client.Hedge is %v, and must be at most 1", policy.Client.Hedge)
	}
	call.hedgeShare = cmp.Or(policy.Client.Hedge, config.Hedge)
	return call, nil
}

// getLimiter returns the service's limiter. Few clients use one, so it is made on demand.
func (s *service) getLimiter() *retry.Limiter {
	if s.limiter.Load() == nil {
		s.limiter.CompareAndSwap(nil, new(retry.Limiter))
	}
	return s.limiter.Load()
}

// getHedger returns the service's hedger, which it replaces if extra has changed.
func (s *service) getHedger(extra float64) *retry.Hedger {
	hedger := s.hedger.Load()
	if hedger == nil || hedger.Extra != extra {
		s.hedger.CompareAndSwap(hedger, &retry.Hedger{Extra: extra})
		hedger = s.hedger.Load()
	}
	return hedger
}

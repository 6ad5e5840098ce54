package main

import (
	"fmt"
	"net/http"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A userPolicy is the user's policy.
type userPolicy struct {
	name     string
	noBudget bool
	// build makes new state for each client.
	build func() retry.Policy
}

func selectPolicy(f runFlags, operands []string) (userPolicy, error) {
	switch {
	case f.config == "" && f.service != "":
		return userPolicy{}, usageError("-service needs -config FILE")
	case f.config == "":
		return parsePolicy(operands, f.noBudget)
	case len(operands) > 0:
		return userPolicy{}, usageError("run takes a schedule or -config, not both")
	case f.service == "":
		return userPolicy{}, usageError(`-config needs -service NAME; "retrysim check FILE" shows the names`)
	default:
		return loadPolicy(f.config, f.service, f.noBudget)
	}
}

func parsePolicy(operands []string, noBudget bool) (userPolicy, error) {
	schedule, err := parseScheduleOperand("run", operands)
	if err != nil {
		return userPolicy{}, err
	}
	build := func() retry.Policy { return retry.Policy{Schedule: schedule} }
	return userPolicy{name: schedule.String(), noBudget: noBudget, build: build}, nil
}

func loadPolicy(path, service string, noBudget bool) (userPolicy, error) {
	file, err := loadFile(path)
	if err != nil {
		return userPolicy{}, err
	}
	// A misspelt name would otherwise run the fallback, and look like a result.
	if _, _, listed := file.Service(service); !listed && service != "*" {
		return userPolicy{}, fmt.Errorf(`%s: no service is named %q; use -service '*' for what other names get`, path, service)
	}
	build := func() retry.Policy {
		policy, breaker, _ := file.Service(service)
		policy.Breaker = breaker
		return policy
	}
	return userPolicy{name: fmt.Sprintf("service %q of %s", service, path), noBudget: noBudget, build: build}, nil
}

// wrap makes one client.
func (s userPolicy) wrap(base http.RoundTripper) http.RoundTripper {
	policy := s.build()
	if s.noBudget {
		policy.Budget = nil
	}
	return &retryhttp.Transport{Base: base, Policy: policy, DisableBudget: s.noBudget}
}

func (s userPolicy) describe() string {
	text := s.name + ", with a retry budget"
	if s.noBudget {
		text = s.name + ", with no retry budget"
	}
	policy := s.build()
	if policy.Throttle != nil {
		text += ", with its throttle"
	}
	if policy.Limiter != nil {
		text += ", with its limiter"
	}
	if policy.Breaker != nil {
		text += ", behind its breaker"
	}
	return text
}

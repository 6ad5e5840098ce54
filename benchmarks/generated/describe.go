package generated

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"

	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

// Describe returns a one-line summary of a generated scenario.
func Describe(spec model.Scenario) string {
	return describeFault(spec) + "; " + describeCallers(spec.Callers) + "; " + describeServer(spec.Server)
}

// A partList is a comma-separated list.
type partList []string

func (p *partList) addIf(isPresent bool, format string, args ...any) {
	if isPresent {
		*p = append(*p, fmt.Sprintf(format, args...))
	}
}

func (p *partList) String() string { return strings.Join(*p, ", ") }

func describeFault(spec model.Scenario) string {
	f := spec.Fault
	p := partList{spec.Name + " for " + format.Duration(f.Length)}
	switch f.Kind {
	case model.Fails, model.Hangs:
		p.addIf(f.Share < 1, "%.0f%% fail", 100*f.Share)
	case model.Slows, model.Sheds, model.TokenBucket, model.FixedWindow:
		p = append(p, fmt.Sprintf("accepts %.2fx", f.Share))
	}
	p.addIf(f.Broken > 0, "%.0f%% broken", 100*f.Broken)
	p.addIf(f.Burst > 0, "burst %d", f.Burst)
	p.addIf(f.Latency > 0, "slowed to %s", format.Duration(f.Latency))
	p.addIf(f.Status != 0 || f.RetryAfter > 0, "%d", cmp.Or(f.Status, http.StatusServiceUnavailable))
	p.addIf(f.RetryAfter > 0, "Retry-After %v", f.RetryAfter)
	return p.String()
}

func describeCallers(c model.Callers) string {
	p := partList{fmt.Sprintf("%.1f/s", c.Rate)}
	p.addIf(c.Clients > 1, "%d clients", c.Clients)
	p.addIf(c.Workers > 0, "closed loop of %d", c.Workers)
	p.addIf(c.GroupSize > 0, "groups of %d", c.GroupSize)
	p.addIf(c.BatchSize > 0, "a batch of %d", c.BatchSize)
	p.addIf(len(c.Timeouts) > 0, "call timeouts %v", c.Timeouts)
	return p.String()
}

func describeServer(s model.Server) string {
	p := partList{fmt.Sprintf("latency %s, sigma %.1f", format.Duration(s.Latency), s.Sigma)}
	p.addIf(s.SlowShare > 0, "%.0f%% take %s", 100*s.SlowShare, format.Duration(s.SlowLatency))
	p.addIf(s.Capacity > 0, "capacity %.2fx", s.Capacity)
	p.addIf(s.Timeout > 0, "timeout %s", format.Duration(s.Timeout))
	return p.String()
}

package model

import (
	"fmt"
	"math"
	"net/http"
	"time"
)

// The defaults of the scenarios below.
const (
	defaultRate     = 100
	defaultLatency  = 20 * time.Millisecond
	defaultTimeout  = 2 * time.Second
	defaultCapacity = 1.25
	// drainDuration lets the last measured call use all of a default client's time.
	drainDuration = 20 * time.Second
)

// newSteadyScenario returns a stream of calls at a server with the given fault.
func newSteadyScenario(name string, measured time.Duration, fault Fault) Scenario {
	return Scenario{
		Name: name, Callers: Callers{Rate: defaultRate}, Server: Server{Latency: defaultLatency}, Fault: fault,
		MeasuredDuration: measured, Duration: measured + drainDuration,
	}
}

// Flaky fails each attempt with probability p.
func Flaky(p float64) Scenario {
	return newSteadyScenario(fmt.Sprintf("flaky %.0f%%", 100*p), time.Minute, Fault{Kind: Fails, Length: Never, Share: p})
}

// Hanging has each attempt time out with probability p, as with one dead
// replica behind a balancer.
func Hanging(p float64) Scenario {
	s := newSteadyScenario(fmt.Sprintf("hangs %.0f%%", 100*p), time.Minute, Fault{Kind: Hangs, Length: Never, Share: p})
	s.Server.Timeout = defaultTimeout
	return s
}

// BrokenEndpoint always fails one call in ten. The rest are flaky 20%.
func BrokenEndpoint() Scenario {
	return newSteadyScenario("broken endpoint", time.Minute, Fault{Kind: Fails, Length: Never, Share: 0.2, Broken: 0.1})
}

// Blip fails everything for a while, and counts the calls that arrive meanwhile.
func Blip(length time.Duration) Scenario {
	return newSteadyScenario(fmt.Sprint("blip ", length), length, Fault{Kind: Fails, Length: length, Share: 1})
}

// Outage is a blip of a minute.
func Outage() Scenario { return Blip(time.Minute).WithName("outage") }

// SingleCall is one call from a new client, at the start of a blip.
func SingleCall(blip time.Duration) Scenario {
	s := Blip(blip).WithName(fmt.Sprint("single call, blip ", blip))
	s.Callers = Callers{Rate: 1, Workers: 1, Jobs: 1}
	s.RunCount = 200
	return s
}

// newLimitedCapacityScenario has a server with little spare capacity, and callers
// that time out. It measures a minute of calls beyond the fault.
func newLimitedCapacityScenario(name string, fault Fault) Scenario {
	s := newSteadyScenario(name, fault.Length+time.Minute, fault)
	s.Duration = s.MeasuredDuration
	s.Server.Capacity, s.Server.Timeout = defaultCapacity, defaultTimeout
	return s
}

// Overload is a server with little spare capacity that stalls, and must then drain its queue.
func Overload(stall time.Duration) Scenario {
	return newLimitedCapacityScenario(fmt.Sprint("overload, ", stall, " stall"), Fault{Kind: Stalls, Length: stall})
}

// Restart is 10s of quick failures, and then Overload's server with an empty queue.
func Restart() Scenario {
	return newLimitedCapacityScenario("restart", Fault{Kind: Fails, Length: 10 * time.Second, Share: 1})
}

// Shedding is a server that can do 0.7 of the rate, and rejects the rest.
func Shedding() Scenario {
	return newSteadyScenario("shedding", time.Minute, Fault{Kind: Sheds, Length: Never, Share: 0.7})
}

// Workers share some jobs at a token bucket of 20 a second. With a burst of 1
// this is nginx's limit_req.
func Workers(workers, jobs, burst, status int) Scenario {
	return Scenario{
		Name:    fmt.Sprintf("%d workers, %d jobs, burst %d, %d", workers, jobs, burst, status),
		Callers: Callers{Rate: 20, Workers: workers, Jobs: jobs},
		Server:  Server{Latency: defaultLatency},
		Fault:   Fault{Kind: TokenBucket, Length: Never, Share: 1, Burst: burst, Status: status},
	}
}

// Batch is n calls at once, at a server that takes 20 in each second and
// rejects the rest with 429 and Retry-After.
func Batch(n int) Scenario {
	s := Workers(n, n, 0, http.StatusTooManyRequests).WithName(fmt.Sprint("batch ", n))
	s.Fault.Kind, s.Fault.RetryAfter = FixedWindow, time.Second
	return s
}

// WithName returns s with another name.
func (s Scenario) WithName(name string) Scenario {
	s.Name = name
	return s
}

// WithRate returns s with another rate. A low rate gets more runs.
func (s Scenario) WithRate(rate float64) Scenario {
	const minCallCount, maxRunCount = 300, 100
	s.Callers.Rate = rate
	s.RunCount = int(min(math.Ceil(minCallCount/(rate*s.MeasuredDuration.Seconds())), maxRunCount))
	return s
}

// WithFaultLatency returns s with the given latency during the fault.
func (s Scenario) WithFaultLatency(latency time.Duration) Scenario {
	s.Fault.Latency = latency
	return s.WithName(fmt.Sprintf("%s, %v responses", s.Name, latency))
}

// WithRetryAfter returns s with Retry-After: 1 on each failure.
func (s Scenario) WithRetryAfter() Scenario {
	s.Fault.RetryAfter = time.Second
	return s.WithName(s.Name + ", Retry-After")
}

// WithClients returns s with the same calls spread at random over n clients.
func (s Scenario) WithClients(n int) Scenario {
	s.Callers.Clients = n
	return s.WithName(fmt.Sprintf("%s, %d clients", s.Name, n))
}

// WithGroups returns s with the same calls arriving size at a time.
func (s Scenario) WithGroups(size int) Scenario {
	s.Callers.GroupSize = size
	return s.WithName(fmt.Sprintf("%s, groups of %d", s.Name, size))
}

// WithChain returns s with each call passing through three clients.
func (s Scenario) WithChain() Scenario {
	s.Callers.Depth = 3
	return s.WithName(s.Name + ", chain")
}

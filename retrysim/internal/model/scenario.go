// Package model is the simulator's engine. It runs real HTTP clients on the
// fake clock of testing/synctest, against a server that is modelled in memory.
//
// A [Scenario] describes the callers, the server, and a fault that starts at time 0.
// [Scenario.Run] simulates it, and returns the measurements.
package model

import (
	"math"
	"time"
)

// WarmUp is how long a steady stream of calls runs before the fault begins.
const WarmUp = 5 * time.Second

// The bounds of a scenario that is Bounded.
const (
	// CallTimeout is how long a caller waits for one call.
	CallTimeout = 5 * time.Minute
	// StormAttempts, for each call that the scenario should have, make it a storm.
	StormAttempts = 50
)

// Never is the Length of a fault that doesn't end, and the Recovery of a
// server that stayed down.
const Never = time.Duration(math.MaxInt64)

// A Scenario is the input of a simulation. It is plain data, so copy it and change what you need.
type Scenario struct {
	Name    string
	Callers Callers
	Server  Server
	Fault   Fault

	// Duration is how long calls keep arriving after time 0. Those that arrive in
	// the first MeasuredDuration make up the result.
	MeasuredDuration, Duration time.Duration
	// Within, if set, counts a success only when its attempt began this soon
	// after the call did.
	Within time.Duration
	// RunCount is how many times the scenario runs, each time with new clients. It
	// gives steady figures for a scenario that has few calls. The default is 1.
	RunCount int
	// Bounded is for clients that may never give up. A caller then cancels its
	// call after CallTimeout, and the scenario is stopped if it turns into a storm.
	Bounded bool
}

// Callers is the traffic. With only a Rate it is an open loop: calls arrive
// whether or not earlier ones have ended.
type Callers struct {
	// Rate is the calls in a second, from all the clients together.
	Rate float64
	// Clients is the number of separate transports. The default is 1.
	Clients int
	// Depth is how many clients each call passes through, each the base of the
	// one before. The default is 1.
	Depth int
	// Workers, if set, closes the loop. Each worker makes one call at a time,
	// and pauses between calls so that a healthy server sees the Rate.
	Workers int
	// Jobs, if set, is all the calls that the Workers make. They start at time
	// 0 with no warm-up, and don't pause.
	Jobs int

	// GroupSize, if set, makes the calls of an open loop arrive that many at once,
	// every GroupSize/Rate seconds.
	GroupSize int
	// BatchSize is the number of extra calls that an open loop starts at time 0.
	BatchSize int
	// Timeouts, if set, are the context timeouts of the calls. Each call has a random
	// one of them, and 0 is no deadline.
	Timeouts []time.Duration
}

// A Server is the service as it is when nothing is wrong.
type Server struct {
	// Latency is the median time of a response.
	Latency time.Duration
	// Sigma gives latencies a heavy tail. It is the standard deviation of
	// their logarithm.
	Sigma float64
	// SlowShare of the calls go to an endpoint that takes SlowLatency.
	SlowShare   float64
	SlowLatency time.Duration
	// Capacity is the most that the server can do, as a multiple of the Rate. 0
	// is no limit. Work beyond it waits in a queue of up to 4s, and is still done
	// after its caller has timed out. A full queue returns 503, which costs the
	// server a quarter of a job.
	Capacity float64
	// Timeout is how long the callers wait for each attempt. 0 is no limit.
	Timeout time.Duration
}

// A Fault is what goes wrong, from time 0 until Length.
type Fault struct {
	Kind   Kind
	Length time.Duration
	// Share has the meaning that the Kind gives it.
	Share float64
	// Broken is the share of the calls that get 500 at every attempt.
	Broken float64
	// IsBrokenThrottled gives the Broken calls the fault's Status and Retry-After in
	// place of 500, like the calls of a tenant that is over its quota.
	IsBrokenThrottled bool
	// Latency, if set, replaces the Server's while the fault lasts.
	Latency time.Duration
	// Burst is the size of a TokenBucket.
	Burst int
	// Window is the length of a FixedWindow. The default is a second.
	Window time.Duration
	// ChangesAt, if set, is when the Share of a rate limit becomes LaterShare.
	ChangesAt  time.Duration
	LaterShare float64
	// Status is that of a failure. The default is 503.
	Status int
	// RetryAfter, if set, is the Retry-After of each failure, in whole seconds.
	RetryAfter time.Duration
}

// A Kind is a way for a server to fail.
type Kind int

// The kinds of fault.
const (
	// Fails returns a failure for a Share of the attempts.
	Fails Kind = iota
	// Hangs never responds to a Share of the attempts. The Server needs a Timeout.
	Hangs
	// Stalls does no work, while its queue fills. The Server needs a Capacity.
	Stalls
	// Slows has its Capacity cut to a Share of the Rate, and queues the rest.
	Slows
	// Sheds can do a Share of the Rate, and rejects the rest at once. A rejection
	// costs it a quarter of a job.
	Sheds
	// TokenBucket allows a Share of the Rate, and rejects the rest for free.
	TokenBucket
	// FixedWindow allows a Share of the Rate in each Window.
	FixedWindow
)

// estimateCallCount returns the approximate number of calls in one run.
func (s Scenario) estimateCallCount() int {
	if s.Callers.Jobs > 0 {
		return s.Callers.Jobs
	}
	return int(math.Ceil(s.Callers.Rate*(WarmUp+s.Duration).Seconds())) + s.Callers.BatchSize
}

// MeanLatency is the mean time of a healthy response.
func (s Server) MeanLatency() time.Duration {
	median := (1-s.SlowShare)*s.Latency.Seconds() + s.SlowShare*s.SlowLatency.Seconds()
	return Seconds(median * math.Exp(s.Sigma*s.Sigma/2))
}

// Seconds converts a number of seconds to a Duration.
func Seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// Package cluster simulates clients that call a service with several servers, on
// the fake clock of testing/synctest.
package cluster

import (
	"math"
	"time"
)

// Host is the logical host of every call. A client replaces it with the host of a server.
const Host = "service.test"

// Forever is the Latency of a server that never responds, or the End of a permanent Phase.
const Forever = time.Duration(math.MaxInt64)

// A Scenario is the traffic and the servers of one simulation.
type Scenario struct {
	Name string
	// CallCount calls arrive evenly at Rate calls a second, each at a random one of
	// ClientCount clients.
	CallCount   int
	Rate        float64
	ClientCount int
	// Method is the HTTP method of every call.
	Method string
	// Cutoff is the time at which unfinished calls are canceled, and count as failed.
	Cutoff time.Duration
	// SlowRouteShare of the calls take SlowRouteFactor times as long on every server.
	SlowRouteShare, SlowRouteFactor float64

	Servers []Server
}

// A Server has one Behavior, except during its Phases.
type Server struct {
	Behavior
	Phases []Phase
}

// A Phase replaces a server's Behavior for requests that arrive from Start until End.
type Phase struct {
	Start, End time.Duration
	Behavior
}

// A Behavior describes how a server responds. Below, n is the number of its active
// requests, including the current one.
type Behavior struct {
	// Latency is the median response time of an idle server.
	Latency time.Duration
	// Sigma is the shape parameter of a log-normal latency. 0 is a constant latency.
	Sigma float64
	// RampLimit, if set, multiplies the latency by 1 + n/RampLimit while n <=
	// RampLimit, and by 5 above that. The latency is fixed on arrival.
	RampLimit int

	// ErrorStatus is the status of a random ErrorRate of the responses.
	ErrorStatus int
	ErrorRate   float64
	// OverloadStatus, if set, is the status when n > Capacity on completion.
	OverloadStatus int
	Capacity       int
}

// getBehavior returns the behavior for a request that arrives at now.
func (s *Server) getBehavior(now time.Duration) *Behavior {
	for i := range s.Phases {
		if phase := &s.Phases[i]; phase.Start <= now && now < phase.End {
			return &phase.Behavior
		}
	}
	return &s.Behavior
}

// computeLatency returns the response time with activeCount active requests, for a
// route of the given cost. normalSample is from the standard normal distribution.
func (b *Behavior) computeLatency(activeCount int, routeCost, normalSample float64) time.Duration {
	const saturatedFactor = 5
	if b.Latency == Forever {
		return Forever
	}
	factor := routeCost * math.Exp(b.Sigma*normalSample)
	switch {
	case b.RampLimit == 0:
	case activeCount <= b.RampLimit:
		factor *= 1 + float64(activeCount)/float64(b.RampLimit)
	default:
		factor *= saturatedFactor
	}
	return time.Duration(factor * float64(b.Latency))
}

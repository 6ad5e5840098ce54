// Package generated draws failure scenarios at random, and compares our default
// client with the peers on them. It guards against overfitting to a fixed table.
package generated

import (
	"math"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/model"
)

// A kind is a family of scenarios.
type kind struct {
	name string
	// limitedCapacityShare is the probability that the server has a Capacity.
	limitedCapacityShare float64
	// drawFault sets the fault of a scenario that already has its server and its rate.
	drawFault func(sampler, *model.Scenario)
}

// A Generator maps each seed to a scenario. Published figures name their seeds, so a
// change to a generator's draws invalidates them.
type Generator struct {
	// Name identifies the generator on the command line and in a [Cache].
	Name string

	stream          uint64 // of the random number generator
	closedLoopShare float64
	kinds           []kind
}

// Faults varies how the server fails, under evenly spaced calls.
var Faults = Generator{Name: "faults", stream: 0xda75, closedLoopShare: 0.25, kinds: []kind{
	{"flaky", 0.3, drawFlaky},
	{"hangs", 0.3, drawHangs},
	{"broken endpoint", 0.3, drawBrokenEndpoint},
	{"outage", 0, drawOutage},
	{"restart", 1, drawRestart},
	{"stall", 1, drawStall},
	{"slowdown", 1, drawSlowdown},
	{"shedding", 0.3, drawShedding},
	{"rate limit", 0, drawRateLimit},
}}

// Generate returns the scenario of a seed. Its Name is its kind.
func (g Generator) Generate(seed uint64) model.Scenario {
	rng := sampler{rand.New(rand.NewPCG(seed, g.stream))}
	kind := g.kinds[rng.IntN(len(g.kinds))]
	spec := model.Scenario{Name: kind.name, Within: scenario.TimeLimit}
	spec.Callers.Rate = drawRate(rng)
	spec.Server = drawServer(rng, spec.Callers.Rate, rng.drawBool(kind.limitedCapacityShare))
	spec.Callers.Clients = 1
	if rng.drawBool(0.6) {
		spec.Callers.Clients = int(rng.drawLogUniform(2, 301))
	}
	kind.drawFault(rng, &spec)
	if rng.drawBool(g.closedLoopShare) {
		drawClosedLoop(rng, &spec)
	}

	// Calls are measured while the fault's effects can persist. More calls arrive while
	// the last measured ones retry.
	spec.MeasuredDuration = spec.Fault.Length
	if spec.Server.Capacity > 0 {
		spec.MeasuredDuration += 30 * time.Second
	}
	spec.Duration = spec.MeasuredDuration + scenario.TimeLimit
	return spec.WithRate(spec.Callers.Rate)
}

type sampler struct{ *rand.Rand }

func (rng sampler) drawBool(p float64) bool { return rng.Float64() < p }

func (rng sampler) drawUniform(lo, hi float64) float64 { return lo + (hi-lo)*rng.Float64() }

func (rng sampler) drawLogUniform(lo, hi float64) float64 { return lo * math.Pow(hi/lo, rng.Float64()) }

// drawDuration is log-uniform from lo to hi seconds.
func (rng sampler) drawDuration(lo, hi float64) time.Duration {
	return model.Seconds(rng.drawLogUniform(lo, hi)).Round(time.Millisecond)
}

// drawRetryAfter returns 1s with probability p, and otherwise 0.
func (rng sampler) drawRetryAfter(p float64) time.Duration {
	if rng.drawBool(p) {
		return time.Second
	}
	return 0
}

// drawFaultLength lowers hi at high rates, which cost the most to simulate.
func (rng sampler) drawFaultLength(spec *model.Scenario, lo, hi float64) time.Duration {
	const maxCallCount = 20_000
	return rng.drawDuration(lo, max(lo, min(hi, maxCallCount/spec.Callers.Rate)))
}

// drawRate makes high rates rare, since they cost the most to simulate.
func drawRate(rng sampler) float64 {
	switch draw := rng.Float64(); {
	case draw < 0.85:
		return rng.drawLogUniform(0.5, 100)
	case draw < 0.97:
		return rng.drawLogUniform(100, 500)
	default:
		return rng.drawLogUniform(500, 2000)
	}
}

func drawServer(rng sampler, rate float64, hasLimitedCapacity bool) model.Server {
	s := model.Server{Latency: rng.drawDuration(0.005, 0.5), Sigma: rng.drawUniform(0, 0.3)}
	if hasLimitedCapacity {
		s.Capacity = rng.drawLogUniform(1.1, 4)
		// A server with a lower latency could do more than that, even one call at a time.
		s.Latency = max(s.Latency, model.Seconds(1/(s.Capacity*rate)).Round(time.Millisecond))
	}
	switch rng.IntN(3) {
	case 0:
		s.Sigma = rng.drawUniform(0.6, 1.3)
	case 1:
		s.SlowShare, s.SlowLatency = rng.drawUniform(0.05, 0.4), s.Latency+rng.drawDuration(0.2, 2)
	}
	if rng.drawBool(0.7) {
		s.Timeout = drawTimeout(rng, s)
	}
	return s
}

// drawTimeout gives a timeout that nearly all healthy responses meet, as its owner would choose.
func drawTimeout(rng sampler, s model.Server) time.Duration {
	const p99 = 2.33 // standard deviations
	slowest := max(s.Latency, s.SlowLatency).Seconds() * math.Exp(p99*s.Sigma)
	return max(rng.drawDuration(0.5, 10), model.Seconds(1.5*slowest).Round(time.Millisecond))
}

// drawClosedLoop gives the calls to workers, who are idle for at least half of the time while the server is healthy.
func drawClosedLoop(rng sampler, spec *model.Scenario) {
	cycle := max(rng.drawLogUniform(0.2, 5), 2*spec.Server.MeanLatency().Seconds())
	spec.Callers.Workers = int(math.Ceil(spec.Callers.Rate * cycle))
	spec.Callers.Clients = min(spec.Callers.Clients, spec.Callers.Workers)
}

func drawFlaky(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Fails, Length: rng.drawFaultLength(spec, 10, 90), Share: rng.drawUniform(0.02, 0.8)}
	if rng.drawBool(0.5) {
		spec.Fault.Status = http.StatusInternalServerError
	}
	if rng.drawBool(0.25) {
		spec.Fault.Latency = model.Seconds(spec.Server.Latency.Seconds() * rng.drawLogUniform(2, 20)).Round(time.Millisecond)
	}
}

func drawHangs(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Hangs, Length: rng.drawFaultLength(spec, 5, 90), Share: rng.drawUniform(0.05, 0.6)}
	if rng.drawBool(0.2) {
		spec.Fault.Share = 1
	}
	if spec.Server.Timeout == 0 {
		spec.Server.Timeout = drawTimeout(rng, spec.Server)
	}
}

func drawBrokenEndpoint(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Fails, Length: rng.drawFaultLength(spec, 20, 90), Share: rng.drawUniform(0, 0.3), Broken: rng.drawLogUniform(0.02, 0.4)}
}

func drawOutage(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Fails, Length: rng.drawFaultLength(spec, 1, 90), Share: 1, RetryAfter: rng.drawRetryAfter(0.15)}
}

func drawRestart(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Fails, Length: rng.drawFaultLength(spec, 2, 30), Share: 1, RetryAfter: rng.drawRetryAfter(0.15)}
}

func drawStall(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Stalls, Length: rng.drawFaultLength(spec, 2, 30), RetryAfter: rng.drawRetryAfter(0.15)}
}

func drawSlowdown(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Slows, Length: rng.drawFaultLength(spec, 5, 60), Share: rng.drawUniform(0.3, 0.95)}
}

func drawShedding(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.Sheds, Length: rng.drawFaultLength(spec, 10, 90), Share: rng.drawUniform(0.4, 0.95), RetryAfter: rng.drawRetryAfter(0.15)}
}

func drawRateLimit(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{Kind: model.TokenBucket, Length: rng.drawFaultLength(spec, 10, 90), Share: rng.drawUniform(0.3, 1.2), RetryAfter: rng.drawRetryAfter(0.5)}
	spec.Fault.Burst = int(rng.drawLogUniform(1, max(spec.Callers.Rate, 2)))
	if rng.drawBool(0.7) {
		spec.Fault.Status = http.StatusTooManyRequests
	}
}

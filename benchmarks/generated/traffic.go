package generated

import (
	"math"
	"net/http"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
)

// Traffic varies the shape of the calls, which [Faults] holds constant.
var Traffic = Generator{Name: "traffic", stream: 0x7aff, kinds: []kind{
	{"batch", 0, drawBatch},
	{"groups", 0, drawGroups},
	{"failing tenant", 0.3, drawFailingTenant},
	{"mixed deadlines", 0.3, drawMixedDeadlines},
	{"Retry-After", 0.3, drawHighRateRetryAfter},
}}

// Generators lists every generator.
var Generators = []Generator{Faults, Traffic}

// drawBatch starts a batch at the beginning of an outage, beside a low rate of other calls.
func drawBatch(rng sampler, spec *model.Scenario) {
	spec.Callers = model.Callers{Rate: rng.drawLogUniform(0.5, 5), Clients: 1, BatchSize: int(rng.drawLogUniform(20, 1000))}
	spec.Fault = model.Fault{Kind: model.Fails, Length: rng.drawDuration(0.5, 15), Share: 1, RetryAfter: rng.drawRetryAfter(0.15)}
}

// drawGroups sends a group every 1 to 5 whole seconds, through an outage.
func drawGroups(rng sampler, spec *model.Scenario) {
	period := float64(1 + rng.IntN(5))
	spec.Callers.GroupSize = max(int(math.Round(spec.Callers.Rate*period)), 2)
	spec.Callers.Rate = float64(spec.Callers.GroupSize) / period
	drawOutage(rng, spec)
	spec.Fault.Length = max(spec.Fault.Length, model.Seconds(period)) // so that a group is measured
}

// drawFailingTenant rejects every call of one tenant. The other calls sometimes fail.
func drawFailingTenant(rng sampler, spec *model.Scenario) {
	spec.Fault = model.Fault{
		Kind: model.Fails, Length: rng.drawFaultLength(spec, 20, 90), Share: rng.drawUniform(0.01, 0.2),
		Broken: rng.drawUniform(0.1, 0.7), IsBrokenThrottled: true,
		Status: http.StatusTooManyRequests, RetryAfter: rng.drawRetryAfter(0.5),
	}
}

// drawMixedDeadlines gives a third of the calls a timeout near the median latency, a
// third a longer one, and a third none.
func drawMixedDeadlines(rng sampler, spec *model.Scenario) {
	latency := spec.Server.Latency.Seconds()
	spec.Callers.Timeouts = []time.Duration{rng.drawDuration(latency/4, 2*latency), spec.Server.Latency + rng.drawDuration(1, 10), 0}
	if rng.drawBool(0.5) {
		drawFlaky(rng, spec)
	} else {
		drawOutage(rng, spec)
	}
}

// drawHighRateRetryAfter is an outage with a Retry-After of up to 15s, at 200 calls a second or more.
func drawHighRateRetryAfter(rng sampler, spec *model.Scenario) {
	spec.Callers.Rate = rng.drawLogUniform(200, 1000)
	drawRestart(rng, spec)
	spec.Fault.RetryAfter = rng.drawDuration(1, 15).Round(time.Second)
}

package endpoints

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/retry/retry/retrysim/internal/cluster"
)

// generatedCallCount is the number of calls in every generated scenario.
const generatedCallCount = 4000

// A fault changes the behavior of some servers for part of a generated scenario.
type fault struct {
	name  string
	apply func(*cluster.Behavior, *rand.Rand)
}

var faults = []fault{
	{"healthy", func(*cluster.Behavior, *rand.Rand) {}},
	{"slow", func(b *cluster.Behavior, rng *rand.Rand) {
		b.Latency = scaleDuration(b.Latency, sampleLogUniform(rng, 1.2, 30))
	}},
	{"unresponsive", func(b *cluster.Behavior, _ *rand.Rand) { b.Latency = cluster.Forever }},
	{"flaky", func(b *cluster.Behavior, rng *rand.Rand) { b.ErrorRate = sampleLogUniform(rng, 0.05, 0.8) }},
	newFastError(http.StatusBadRequest),
	newFastError(http.StatusTooManyRequests),
	newFastError(http.StatusInternalServerError),
	newFastError(http.StatusServiceUnavailable),
}

func newFastError(status int) fault {
	return fault{fmt.Sprint("fast ", status), func(b *cluster.Behavior, _ *rand.Rand) {
		b.Latency, b.ErrorStatus, b.ErrorRate = b.Latency/100, status, 1
	}}
}

// GenerateScenario returns the scenario for a seed: 2 to 50 servers and 1 to 20
// clients. It may have heavy-tailed latency, a slow route, servers of unequal speed,
// latency that rises with load, random errors on every server, and one of the faults
// on up to half of the servers.
func GenerateScenario(seed uint64) cluster.Scenario {
	rng := rand.New(rand.NewPCG(seed, 0))
	// sampleOptional returns 0, except with the given probability.
	sampleOptional := func(probability, low, high float64) float64 {
		if rng.Float64() >= probability {
			return 0
		}
		return sampleLogUniform(rng, low, high)
	}
	scenario := cluster.Scenario{
		CallCount: generatedCallCount, Rate: sampleLogUniform(rng, 5, 500), ClientCount: int(sampleLogUniform(rng, 1, 21)),
		Method:         []string{http.MethodGet, http.MethodPost}[rng.IntN(2)],
		SlowRouteShare: sampleOptional(0.5, 0.01, 0.3), SlowRouteFactor: sampleLogUniform(rng, 5, 100),
		Servers: make([]cluster.Server, int(sampleLogUniform(rng, 2, 51))),
	}
	base := cluster.Behavior{
		Latency: scaleDuration(time.Second, sampleLogUniform(rng, 0.005, 1)), Sigma: sampleOptional(0.7, 0.2, 1.5),
		ErrorStatus: http.StatusInternalServerError, ErrorRate: sampleOptional(0.3, 0.01, 0.4),
	}
	if utilization := sampleOptional(0.6, 0.1, 0.5); utilization > 0 {
		meanCost := math.Exp(base.Sigma*base.Sigma/2) * (1 + scenario.SlowRouteShare*(scenario.SlowRouteFactor-1))
		meanActive := scenario.Rate * base.Latency.Seconds() * meanCost / float64(len(scenario.Servers))
		base.RampLimit = int(math.Ceil(meanActive / utilization))
	}

	duration := scaleDuration(time.Second, generatedCallCount/scenario.Rate)
	scenario.Cutoff = duration + 5*time.Minute
	speedSpread := sampleOptional(0.4, 0.1, 1)
	fault := faults[rng.IntN(len(faults))]
	faultyCount := 1 + rng.IntN(len(scenario.Servers)/2)
	start := scaleDuration(duration, rng.Float64()/2)
	end := start + scaleDuration(duration, 0.1+rng.Float64())
	for i := range scenario.Servers {
		server := &scenario.Servers[i]
		server.Behavior = base
		server.Latency = scaleDuration(base.Latency, math.Exp(speedSpread*(rng.Float64()-0.5)))
		if i < faultyCount {
			server.Phases = []cluster.Phase{{Start: start, End: end, Behavior: server.Behavior}}
			fault.apply(&server.Phases[0].Behavior, rng)
		}
	}
	scenario.Name = fmt.Sprintf("seed %d: %d of %d servers %s", seed, faultyCount, len(scenario.Servers), fault.name)
	return scenario
}

func sampleLogUniform(rng *rand.Rand, low, high float64) float64 {
	return low * math.Pow(high/low, rng.Float64())
}

func scaleDuration(d time.Duration, factor float64) time.Duration {
	return time.Duration(factor * float64(d))
}

package hedging

import (
	"fmt"
	"math"
	"math/rand/v2"
	"time"
)

// A Shape is a distribution of latencies.
type Shape struct {
	Name string
	draw func(*rand.Rand) time.Duration
}

const ms = time.Millisecond

var (
	// Baseline is the service that the fixed delays of the peers are tuned to.
	Baseline = stragglers(10*ms, 0.03)

	// Slowed is that service when everything has become slow.
	Slowed = logNormal(200*ms, 0.25)

	// Others are shapes that nothing is tuned to.
	Others = []Shape{
		stragglers(10*ms, 0.015),
		stragglers(10*ms, 0.1),
		stragglers(ms, 0.03),
		stragglers(time.Second, 0.03),
		logNormal(10*ms, 0.25),
		logNormal(10*ms, 1.5),
		{"Pareto from 5ms, index 1.1", func(rng *rand.Rand) time.Duration {
			return scaleDuration(5*ms, math.Pow(1-rng.Float64(), -1/1.1))
		}},
		{"exponential, mean 10ms", func(rng *rand.Rand) time.Duration { return scaleDuration(10*ms, rng.ExpFloat64()) }},
	}
)

func logNormal(median time.Duration, sigma float64) Shape {
	return Shape{fmt.Sprintf("around %v, sigma %v", median, sigma), func(rng *rand.Rand) time.Duration {
		return scaleDuration(median, math.Exp(sigma*rng.NormFloat64()))
	}}
}

// stragglers has a share of requests take 10 to 50 times as long as the rest.
func stragglers(median time.Duration, share float64) Shape {
	baseline := logNormal(median, 0.25)
	return Shape{fmt.Sprintf("around %v, %v%% stragglers", median, 100*share), func(rng *rand.Rand) time.Duration {
		if rng.Float64() < share {
			return scaleDuration(baseline.draw(rng), 10+40*rng.Float64())
		}
		return baseline.draw(rng)
	}}
}

func scaleDuration(d time.Duration, factor float64) time.Duration {
	return time.Duration(float64(d) * factor)
}

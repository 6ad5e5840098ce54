package overload

import (
	"fmt"
	"math"
	"math/rand/v2"
	"time"
)

const ms = time.Millisecond

// Queueing takes at least 8m20s.
var Queueing = Scenario{
	Name: "300 workers, a pool of 20", CallCount: 50_000, WorkerCount: 300, AttemptTimeout: 2 * time.Second,
	Server: Server{WorkerCount: 20, Latency: 200 * ms},
}

// Overloaded holds scenarios in which the demand exceeds the server's capacity.
var Overloaded = []Scenario{
	Queueing,
	{
		Name: "The same from 10 clients", CallCount: 20_000, WorkerCount: 300, ClientCount: 10, AttemptTimeout: 2 * time.Second,
		Server: Queueing.Server,
	},
	{
		Name: "The pool shrinks from 100 to 20", CallCount: 30_000, WorkerCount: 300, AttemptTimeout: 2 * time.Second,
		Server: Server{WorkerCount: 100, Latency: 200 * ms, Sigma: 0.3, ChangeAt: 30 * time.Second, LaterWorkerCount: 20},
	},
	{
		Name: "300 workers, 429 above 50", CallCount: 20_000, WorkerCount: 300,
		Server: Server{WorkerCount: 50, Latency: 200 * ms, Sigma: 0.3, RejectsWhenBusy: true},
	},
	{
		Name: "Twice the capacity, 1s deadlines", CallCount: 30_000, Rate: 400, CallTimeout: time.Second,
		Server: Server{WorkerCount: 20, Latency: 100 * ms},
	},
}

// Healthy holds scenarios in which any limit only adds latency.
var Healthy = []Scenario{
	newHealthyScenario("Heavy tail", Server{Latency: 50 * ms, Sigma: 1.5}),
	newHealthyScenario("5% of calls 50 times slower", Server{Latency: 40 * ms, Sigma: 0.2, SlowShare: 0.05}),
	newHealthyScenario("Latency rises tenfold for good", Server{Latency: 20 * ms, Sigma: 0.3, ChangeAt: 20 * time.Second, LaterLatency: 200 * ms}),
	newHealthyScenario("30% fail at any load", Server{Latency: 100 * ms, Sigma: 0.3, ErrorRate: 0.3}),
}

func newHealthyScenario(name string, server Server) Scenario {
	return Scenario{Name: name, CallCount: 30_000, Rate: 250, WarmUpCount: 10_000, Server: server}
}

// GenerateScenario returns a random scenario. Those with an odd seed are healthy.
func GenerateScenario(seed uint64) Scenario {
	rng := rand.New(rand.NewPCG(seed, 4))
	sampleLogUniform := func(low, high float64) float64 { return low * math.Pow(high/low, rng.Float64()) }
	sampleOrZero := func(probability, low, high float64) float64 {
		if rng.Float64() >= probability {
			return 0
		}
		return sampleLogUniform(low, high)
	}
	server := Server{
		Latency: time.Duration(sampleLogUniform(5, 2000) * float64(ms)), Sigma: sampleOrZero(0.8, 0.1, 1.2),
		SlowShare: sampleOrZero(0.2, 0.01, 0.1), ErrorRate: sampleOrZero(0.25, 0.02, 0.3),
	}
	concurrency, meanLatency := sampleLogUniform(10, 100), server.GetMeanLatency()
	s := Scenario{Name: fmt.Sprint("seed ", seed), CallCount: int(300 * concurrency), ClientCount: max(int(sampleOrZero(0.3, 2, concurrency/4)), 1)}
	if rng.IntN(3) == 0 {
		server.ChangeAt = 40 * meanLatency
	}

	if seed%2 == 1 {
		server.LaterLatency = time.Duration(sampleLogUniform(0.3, 3) * float64(server.Latency))
		s.Rate, s.WarmUpCount, s.Server = concurrency/meanLatency.Seconds(), s.CallCount/2, server
		return s
	}
	server.WorkerCount, server.LaterWorkerCount = int(concurrency), int(concurrency*sampleLogUniform(0.3, 2))
	server.RejectsWhenBusy = rng.IntN(3) == 0
	// The timeout lets almost every request finish at an idle server.
	timeout := time.Duration(float64(server.Latency) * math.Exp(3*server.Sigma) * sampleLogUniform(3, 10))
	if server.SlowShare > 0 {
		timeout += slowFactor * timeout / 3
	}
	if rng.IntN(2) == 0 {
		s.WorkerCount, s.AttemptTimeout = int(concurrency*sampleLogUniform(2, 20)), timeout
	} else {
		s.Rate, s.CallTimeout = sampleLogUniform(1.1, 2.5)*concurrency/meanLatency.Seconds(), timeout
	}
	s.Server = server
	return s
}

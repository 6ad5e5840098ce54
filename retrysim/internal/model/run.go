package model

import (
	"context"
	"flag"
	"math/rand/v2"
	"os"
	"testing"
	"testing/synctest"
)

// Run simulates the scenario with the clients that wrap makes. The seed fixes the
// arrivals and the server's random samples, but not the clients' own jitter. Several
// goroutines may call Run at once.
func (s Scenario) Run(t *testing.T, wrap Wrap, seed uint64) Result {
	t.Helper()
	runs := make([]*simulation, max(s.RunCount, 1))
	for i := range runs {
		synctest.Test(t, func(*testing.T) { runs[i] = s.simulate(wrap, seed, uint64(i)) })
	}
	return summarize(s, runs)
}

// RunInRealTime simulates one run in real time, for a client that can't run on a fake clock.
func (s Scenario) RunInRealTime(wrap Wrap, seed uint64) Result {
	return summarize(s, []*simulation{s.simulate(wrap, seed, 0)})
}

func (s Scenario) simulate(wrap Wrap, seed, number uint64) *simulation {
	serverRNG := rand.New(rand.NewPCG(seed, 2*number))
	callerRNG := rand.New(rand.NewPCG(seed, 2*number+1))
	ctx, stop := s.newContext()
	defer stop()
	sim := newSimulation(s, serverRNG, stop)
	newTrafficGenerator(sim, wrap, callerRNG).run(ctx)
	return sim
}

// newContext returns the context of a run's calls. One that can't end is cheaper to wait on.
func (s Scenario) newContext() (context.Context, context.CancelFunc) {
	if s.Bounded {
		return context.WithCancel(context.Background())
	}
	return context.Background(), func() {}
}

// Main parses the flags, runs a program that simulates scenarios, and exits. The fake
// clock is available only inside a test, so this makes one. Parsing first keeps
// the flags of package testing out of the program's help.
func Main(program func(*testing.T)) {
	if !flag.Parsed() {
		flag.Parse()
	}
	run := func(t *testing.T) {
		// As a subtest, the program has had its cleanups run by the time it returns.
		passed := t.Run("program", program)
		if passed {
			os.Exit(0) // before package testing prints PASS
		}
	}
	matchAll := func(string, string) (bool, error) { return true, nil }
	testing.Main(matchAll, []testing.InternalTest{{Name: "Main", F: run}}, nil, nil)
}

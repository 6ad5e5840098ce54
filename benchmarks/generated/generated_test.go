package generated

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/model"
)

// selectSeeds returns the first count seeds whose scenarios have at most maxRate calls a second.
func selectSeeds(count int, maxRate float64) (seeds []uint64) {
	for seed := uint64(1); len(seeds) < count; seed++ {
		if Faults.Generate(seed).Callers.Rate <= maxRate {
			seeds = append(seeds, seed)
		}
	}
	return seeds
}

// A small sample guards the budget's rule. The command generated runs thousands.
func TestFaults_DefaultClientLeadsPeers(t *testing.T) {
	const sample = 32
	seeds := selectSeeds(sample, 30)
	comparisons := make([]Comparison, sample)
	scenario.RunParallel(sample, func(i int) { comparisons[i] = Faults.Compare(t, seeds[i], new(Cache)) })

	// Jitter is random, and can tip a scenario from recovery to collapse, so each bound has a margin.
	ours := scenario.Ours.Name
	success := map[string]float64{}
	var attempts, gap float64
	regressionCount := 0
	for _, c := range comparisons {
		for client, result := range c.Results {
			success[client] += result.Success / sample
		}
		attempts += c.Ours().Attempts / sample
		gap += c.ComputePeerGap(ours) / sample
		if c.ComputeRegression(ours) > 20 {
			regressionCount++
		}
		if c.Scenario.Callers.Clients == 1 {
			assert.Less(t, c.ComputeRegression(ours), 15.0, "behind no retries on scenario %d: %s", c.Seed, Describe(c.Scenario))
		}
	}
	for _, other := range scenario.Clients[1:] {
		assert.Greater(t, success[ours], success[other.Name]+4, "mean success, against %s", other.Name)
	}
	assert.Less(t, gap, 3.0, "mean points behind the best peer of each scenario")
	assert.Less(t, attempts, 2.1)
	assert.LessOrEqual(t, regressionCount, 4, "scenarios far behind no retries")
}

func TestTraffic_DefaultClientIsNotBehindNoRetries(t *testing.T) {
	const maxCallCount = 10_000
	countByKind := map[string]int{}
	for seed := range uint64(1000) {
		spec := Traffic.Generate(seed)
		if countByKind[spec.Name] == 2 || spec.Callers.Rate*spec.Duration.Seconds() > maxCallCount {
			continue
		}
		countByKind[spec.Name]++
		result := spec.Run(t, scenario.Ours.New, seed)
		assert.Greater(t, result.Success, spec.Run(t, scenario.NoRetries.New, seed).Success-20, Describe(spec))
		if spec.Callers.BatchSize > 0 {
			assert.Greater(t, result.Success, 95.0, Describe(spec))
		}
	}
	assert.Len(t, countByKind, len(Traffic.kinds))
}

func TestFaults_PublishedSeedsAreStable(t *testing.T) {
	assert.Equal(t, "broken endpoint for 50s, 3% fail, 20% broken; 262.6/s, 239 clients; "+
		"latency 352ms, sigma 0.2, 32% take 1.7s, timeout 4.5s", Describe(Faults.Generate(1)))
	assert.Equal(t, "slowdown for 41s, accepts 0.74x; 0.6/s, 2 clients, closed loop of 2; "+
		"latency 816ms, sigma 0.2, capacity 2.04x", Describe(Faults.Generate(2000)))
}

func TestFaults_CoversEveryTrait(t *testing.T) {
	seen := map[string]bool{}
	for seed := range uint64(2000) {
		spec := Faults.Generate(seed)
		callers, server := spec.Callers, spec.Server
		require.True(t, callers.Rate >= 0.5 && callers.Rate <= 2000, Describe(spec))
		require.True(t, callers.Clients >= 1 && callers.Clients <= 300, Describe(spec))
		require.False(t, spec.Fault.Kind == model.Hangs && server.Timeout == 0, Describe(spec))
		for trait, has := range map[string]bool{
			"slow": callers.Rate < 1, "busy": callers.Rate > 1000,
			"one client": callers.Clients == 1, "fleet": callers.Clients > 200,
			"open": callers.Workers == 0, "closed": callers.Workers > 0,
			"heavy tail": server.Sigma > 1, "mixed": server.SlowShare > 0,
		} {
			if has {
				seen[fmt.Sprint(spec.Name, ", ", trait)] = true
			}
		}
	}
	assert.Len(t, seen, 8*len(Faults.kinds), "every kind comes with every trait")
}

func TestCache_SaveAndLoad(t *testing.T) {
	path := filepath.Join(t.TempDir(), "peers.json")
	expected := model.Result{Success: 50, Recovery: model.Never}
	cache, err := LoadCache(path)
	require.NoError(t, err)
	cache.getOrRun("1 peer", func() model.Result { return expected })
	require.NoError(t, cache.Save(path))

	cache, err = LoadCache(path)
	require.NoError(t, err)
	runAgain := func() model.Result { return model.Result{} }
	assert.Equal(t, expected, cache.getOrRun("1 peer", runAgain))
	assert.Zero(t, cache.getOrRun("2 peer", runAgain))
}

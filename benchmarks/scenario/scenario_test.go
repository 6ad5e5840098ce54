package scenario

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retrysim/internal/model"
)

func TestHeadline_DefaultClientReachesTargets(t *testing.T) {
	for _, row := range Headline {
		t.Run(row.Name, func(t *testing.T) {
			for seed := range uint64(2) {
				result := row.Run(t, Ours.New, seed+1)
				assert.Empty(t, row.Target.ListMisses(result), "seed %d: %.1f%% with %.2f attempts, recovery %v, finish %v",
					seed+1, result.Success, result.Attempts, result.Recovery, result.Finish)
			}
		})
	}
}

func TestDefaultClient_ReachesTargetsAtOtherRates(t *testing.T) {
	for rate, blipAttempts := range map[float64]float64{20: 3.5, 200: 2.2} {
		for _, row := range []Row{
			{model.Flaky(0.05), Target{Success: 99.9, Attempts: 1.1}},
			{model.Flaky(0.2), Target{Success: 99.9, Attempts: 1.4}},
			{model.Flaky(0.3), Target{Success: 97, Attempts: 1.6}},
			{model.Flaky(0.5), Target{Success: 97, Attempts: 2.3}},
			{model.Blip(2 * sec), Target{Success: 99, Attempts: blipAttempts}},
			{model.Blip(10 * sec), Target{Success: 97, Attempts: 2.5}},
			{model.Blip(2 * sec).WithFaultLatency(sec), Target{Success: 97, Attempts: 3}},
			{model.Outage(), Target{Success: 30, Attempts: 1.4}},
			{model.Overload(10 * sec), Target{Recovery: 15 * sec}},
			{model.Overload(10 * sec).WithRetryAfter(), Target{Recovery: 15 * sec}},
		} {
			t.Run(fmt.Sprint(row.Name, " at ", rate), func(t *testing.T) {
				assert.Empty(t, row.Target.ListMisses(row.WithRate(rate).Run(t, Ours.New, 1)))
			})
		}
	}
}

func TestDefaultClient_ServerRecoversAtAnyFleetSize(t *testing.T) {
	for _, clientCount := range []int{3, 10, 20, 40, 70, 150, 300} {
		for seed := range uint64(2) {
			result := model.Restart().WithClients(clientCount).Run(t, Ours.New, seed)
			assert.Empty(t, Target{Success: 90, Recovery: 15 * sec}.ListMisses(result), "%d clients, seed %d", clientCount, seed)
			assert.LessOrEqual(t, result.Peak, 4.0, "%d clients, seed %d", clientCount, seed)
		}
	}
}

func TestDefaultClient_BoundsLoadOfGroupsAfterOutage(t *testing.T) {
	for _, groupSize := range []int{10, 50, 100, 250} {
		for _, clientCount := range []int{1, 10} {
			spec := model.Blip(15 * sec).WithRate(50).WithGroups(groupSize).WithClients(clientCount)
			result := spec.Run(t, Ours.New, 1)
			assert.GreaterOrEqual(t, result.Success, 99.0, spec.Name)
			assert.LessOrEqual(t, result.Peak, 4.0, spec.Name)
		}
	}
}

// A groupRouter sends all the calls that start at one instant to the same random client.
type groupRouter struct {
	clients []http.RoundTripper
	seed    uint64
}

func (r groupRouter) RoundTrip(req *http.Request) (*http.Response, error) {
	rng := rand.New(rand.NewPCG(r.seed, uint64(time.Now().UnixNano())))
	return r.clients[rng.IntN(len(r.clients))].RoundTrip(req)
}

// Each client has its own backlog, and the clients' releases can coincide.
func TestDefaultClient_BoundsLoadOfFleetWithWholeGroups(t *testing.T) {
	for _, groupSize := range []int{20, 100} {
		for _, clientCount := range []int{3, 10, 40, 300} {
			t.Run(fmt.Sprintf("groups of %d, %d clients", groupSize, clientCount), func(t *testing.T) {
				t.Parallel()
				for seed := range uint64(2) {
					newFleet := func(base http.RoundTripper) http.RoundTripper {
						clients := make([]http.RoundTripper, clientCount)
						for i := range clients {
							clients[i] = Ours.New(base)
						}
						return groupRouter{clients, seed}
					}
					for outage, minSuccess := range map[time.Duration]float64{3 * sec: 99, 10 * sec: 99, 30 * sec: 35} {
						result := model.Blip(outage).WithGroups(groupSize).Run(t, newFleet, seed)
						assert.LessOrEqual(t, result.Peak, 4.0, "outage %v, seed %d", outage, seed)
						assert.GreaterOrEqual(t, result.Success, minSuccess, "outage %v, seed %d", outage, seed)
					}
				}
			})
		}
	}
}

// Workers that all wait for a token make no first attempts, which would earn tokens.
func TestDefaultClient_WorkerPoolKeepsThroughputWithRandomFailures(t *testing.T) {
	const jobsPerWorker = 200
	for failureShare, maxJobDuration := range map[float64]time.Duration{0.3: 400 * time.Millisecond, 0.5: 2500 * time.Millisecond} {
		for _, workerCount := range []int{1, 5, 20, 100} {
			spec := model.Workers(workerCount, workerCount*jobsPerWorker, 0, unavailable)
			spec.Server.Latency = 100 * time.Millisecond
			spec.Fault = model.Fault{Kind: model.Fails, Share: failureShare, Length: model.Never}
			result := spec.Run(t, Ours.New, 1)
			assert.Empty(t, Target{Success: 96, Finish: jobsPerWorker * maxJobDuration}.ListMisses(result),
				"failure share %v, %d workers", failureShare, workerCount)
		}
	}
}

func TestDefaultClient_CompletesBatches(t *testing.T) {
	small := model.Batch(200).Run(t, Ours.New, 1)
	assert.InDelta(t, 100, small.Success, 0)
	assert.LessOrEqual(t, small.Attempts, 3.2)
	assert.GreaterOrEqual(t, model.Batch(1000).Run(t, ExtendedLimit.New, 1).Success, 97.0)
}

// Without this, a model that is too easy would pass the tests above.
func TestPeers_RetriesWithNoBudgetPreventRecovery(t *testing.T) {
	assert.Equal(t, model.Never, model.Overload(10*sec).WithRate(20).Run(t, Retryablehttp.New, 1).Recovery)
	assert.Less(t, model.Restart().WithRate(20).Run(t, Retryablehttp.New, 1).Success, 15.0)
	assert.Less(t, model.Shedding().WithRate(20).Run(t, Retryablehttp.New, 1).Success, 15.0)
}

// A peer that was wired up wrongly would make no retries, and be easy to beat.
func TestPeers_AllRetry(t *testing.T) {
	for _, peer := range Peers {
		for _, spec := range []model.Scenario{model.Flaky(0.1), model.Hanging(0.1)} {
			assert.Greater(t, spec.WithRate(5).Run(t, peer.New, 1).Success, 98.0, "%s, %s", peer.Name, spec.Name)
		}
	}
}

// The figures are writes and milliseconds from the simulator of the article's authors.
func TestContention_MatchesPublishedModel(t *testing.T) {
	published := map[string]map[int][2]float64{
		"None":        {10: {51, 382}, 50: {690, 1138}, 100: {2426, 2031}, 190: {7997, 3531}},
		"Exponential": {10: {51, 3590}, 50: {623, 36033}, 100: {1846, 63309}, 190: {5150, 101380}},
		"Full jitter": {10: {39, 465}, 50: {332, 2914}, 100: {796, 4909}, 190: {1772, 7426}},
	}
	for _, b := range Backoffs {
		for clients, expected := range published[b.Name] {
			writes, done := Contention(b.Schedule, clients, Trials(clients))
			assert.InEpsilon(t, expected[0], writes, 0.1, "%s, %d clients", b.Name, clients)
			assert.InEpsilon(t, expected[1], done.Milliseconds(), 0.1, "%s, %d clients", b.Name, clients)
		}
	}
}

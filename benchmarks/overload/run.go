// Package overload compares concurrency limiters at a service with limited capacity.
package overload

import (
	"context"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A Scenario is the traffic and the server of one run. Every call is a PUT.
type Scenario struct {
	Name      string
	CallCount int
	// WorkerCount callers each start a call when their last one ends. If it is 0, calls
	// arrive at random, at Rate calls a second.
	WorkerCount int
	Rate        float64
	// ClientCount clients share the calls, and no state. The default is 1.
	ClientCount int
	// AttemptTimeout limits a request once it is sent, and CallTimeout a whole call. 0 is no limit.
	AttemptTimeout, CallTimeout time.Duration
	// WarmUpCount calls at the start are left out of the success rate and the latencies.
	WarmUpCount int

	Server Server
}

// A Result holds the measurements of one run.
type Result struct {
	SuccessPercent  float64
	AttemptsPerCall float64
	// Duration is the time at which the last call ended.
	Duration time.Duration
	// The latencies are of whole calls, with their queue time, whether or not they succeed.
	MeanLatency, P99Latency time.Duration
	// InFlight is the mean number of attempts in flight in each second.
	InFlight []float64
}

// Run simulates s on a fake clock, which starts at a time that the seed determines.
func (s Scenario) Run(t *testing.T, client Client, seed uint64) (result Result) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, 3)).Int64N(int64(24 * time.Hour))))
		result = s.RunAt(t.Context(), s.Server.newTransport(seed), "http://service.test/", client, seed)
	})
	return result
}

// RunAt sends the calls of s to target through base, in place of s.Server.
func (s Scenario) RunAt(ctx context.Context, base http.RoundTripper, target string, client Client, seed uint64) Result {
	meter := &attemptMeter{base: base, start: time.Now()}
	clients := make([]http.RoundTripper, max(s.ClientCount, 1))
	for i := range clients {
		clients[i] = client.New(meter, s.AttemptTimeout)
	}

	calls := make([]callResult, s.CallCount)
	var callers sync.WaitGroup
	var nextIndex atomic.Int64
	for worker := range s.WorkerCount {
		callers.Go(func() {
			for i := nextIndex.Add(1) - 1; i < int64(len(calls)); i = nextIndex.Add(1) - 1 {
				calls[i] = s.sendCall(ctx, clients[worker%len(clients)], target)
			}
		})
	}
	if s.WorkerCount == 0 {
		rng := rand.New(rand.NewPCG(seed, 1))
		for i := range calls {
			time.Sleep(time.Duration(rng.ExpFloat64() / s.Rate * float64(time.Second)))
			callers.Go(func() { calls[i] = s.sendCall(ctx, clients[i%len(clients)], target) })
		}
	}
	callers.Wait()

	result := summarizeCalls(calls[s.WarmUpCount:])
	result.Duration, result.InFlight = time.Since(meter.start), meter.inFlight
	result.AttemptsPerCall = float64(meter.attemptCount) / float64(len(calls))
	return result
}

// An attemptMeter measures the attempts that it passes to base.
type attemptMeter struct {
	base  http.RoundTripper
	start time.Time

	mu           sync.Mutex
	attemptCount int
	inFlight     []float64
}

func (m *attemptMeter) RoundTrip(req *http.Request) (*http.Response, error) {
	from := time.Since(m.start).Seconds()
	resp, err := m.base.RoundTrip(req)
	to := time.Since(m.start).Seconds()

	m.mu.Lock()
	defer m.mu.Unlock()
	m.attemptCount++
	m.inFlight = append(m.inFlight, make([]float64, max(int(to)+1-len(m.inFlight), 0))...)
	for second := int(from); second <= int(to); second++ {
		m.inFlight[second] += min(to, float64(second+1)) - max(from, float64(second))
	}
	return resp, err
}

type callResult struct {
	latency      time.Duration
	hasSucceeded bool
}

func (s Scenario) sendCall(ctx context.Context, client http.RoundTripper, target string) callResult {
	start := time.Now()
	if s.CallTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.CallTimeout)
		defer cancel()
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, target, nil)
	if err != nil {
		panic(err)
	}
	resp, err := client.RoundTrip(req)
	if err == nil {
		_ = resp.Body.Close()
	}
	return callResult{time.Since(start), err == nil && resp.StatusCode == http.StatusOK}
}

func summarizeCalls(calls []callResult) (result Result) {
	latencies := make([]time.Duration, len(calls))
	successCount := 0
	for i, call := range calls {
		latencies[i] = call.latency
		result.MeanLatency += call.latency / time.Duration(len(calls))
		if call.hasSucceeded {
			successCount++
		}
	}
	slices.Sort(latencies)
	result.SuccessPercent = 100 * float64(successCount) / float64(len(calls))
	result.P99Latency = latencies[len(calls)*99/100]
	return result
}

// Package retrysim shows what an HTTP client's retries do when a server fails, before
// you ship them. It simulates minutes of traffic in a fraction of a second, on the
// fake clock of [testing/synctest].
//
// Call [Play] from a test, with a function that builds your client:
//
//	func TestRetries_ServerRecovers(t *testing.T) {
//		wrap := func(base http.RoundTripper) http.RoundTripper {
//			return &retryhttp.Transport{Base: base, Policy: myPolicy}
//		}
//		result := retrysim.Play(t, "overload", wrap, retrysim.Options{Clients: 50})
//		if result.Recovery > 30*time.Second {
//			t.Error("the retries keep the server overloaded")
//		}
//	}
//
// The client is real, and may come from any library. The servers are models.
// Use the figures to compare policies, not to predict what your service will do.
//
// The command retrysim, in cmd/retrysim, runs the same scenarios for a schedule
// or a settings file.
package retrysim

import (
	"cmp"
	"net/http"
	"testing"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
	"github.com/retry/retry/retrysim/internal/suite"
)

// Options describe the traffic. The zero value is one client that makes 100
// calls a second.
type Options struct {
	// Rate is the calls in a second, from all the clients together. It can be
	// from 0.1 to 2,000. The default is 100.
	Rate float64
	// Clients is how many separate clients share the calls, as the processes of a
	// fleet do. It can be up to 1,000. The default is 1.
	Clients int
	// Latency is how long a response takes. It can be from 1ms to 10s. The
	// default is 20ms.
	Latency time.Duration
	// Seed fixes when calls arrive, and the server's failures. It doesn't fix a
	// client's own jitter, so results still vary a little.
	Seed uint64
}

// A Result is what the callers and the server saw. A call is one request from
// the program, with all the attempts that its client makes.
type Result struct {
	// Success is the share of the calls that succeeded, from 0 to 1.
	Success float64
	// Attempts is the mean number of attempts for each call.
	Attempts float64
	// MedianWait and P99Wait are how long calls took, however they ended.
	MedianWait, P99Wait time.Duration
	// FailureWait is the median time of the calls that failed, or 0 if none did.
	FailureWait time.Duration
	// Load is the attempts that reached the server in each second from the start
	// of the fault, as a multiple of the Rate.
	Load []float64
	// Recovery is how long first attempts went on failing after the fault
	// ended. It is [Never] if the server stayed down. It is 0 for "flaky" and
	// "rate limit", whose fault doesn't end.
	Recovery time.Duration
	// Finish is how long the batch of "rate limit" took. It is 0 for the other scenarios.
	Finish time.Duration
	// Storm is set if the simulation was stopped early, at 50 attempts for each call
	// that the scenario has. The other fields then cover only the calls that had
	// begun, and count those that were canceled as failures.
	Storm bool
}

// Never is the Recovery of a server that stayed down. It is longer than any other duration.
const Never = model.Never

// Scenarios returns the names that [Play] takes:
//
//   - "flaky": 30% of attempts get 503, at random.
//   - "blip": every attempt gets 503 for 10s.
//   - "outage": every attempt gets 503 for 60s.
//   - "overload": a server with 25% spare capacity stalls for 10s. Its queue fills,
//     attempts time out, and it still does their work.
//   - "restart": the same server returns 503 for 10s, and comes back with an empty queue.
//   - "rate limit": workers share a batch of jobs. The server allows the Rate,
//     and rejects the rest with 429 and Retry-After: 1.
func Scenarios() []string { return suite.ListNames() }

// Play simulates one of the [Scenarios]. It calls wrap to make each client, with a
// base that reaches the modelled server. Every request is a GET. An unknown
// scenario, or options past their limits, fail the test.
//
// Play makes its own synctest bubble, so don't call it inside one. Make the
// client's state, such as a budget or a breaker, inside wrap. The client must
// pass each request's context on to base, and give up when that context ends. A
// caller cancels its request after five minutes. The client must leave no
// goroutine running.
func Play(t *testing.T, scenario string, wrap func(base http.RoundTripper) http.RoundTripper, options Options) Result {
	t.Helper()
	spec, err := options.buildScenario(scenario)
	if err != nil {
		t.Fatal("retrysim:", err)
	}
	if wrap == nil {
		t.Fatal("retrysim: wrap is nil")
	}
	measured := spec.Run(t, wrap, options.Seed)

	result := Result{
		Success: measured.Success / 100, Attempts: measured.Attempts,
		MedianWait: measured.MedianWait, P99Wait: measured.P99Wait, FailureWait: measured.FailureWait,
		Load:     model.Load(measured.Timeline[model.WarmUp/time.Second:], spec.Callers.Rate),
		Recovery: measured.Recovery, Storm: measured.Storm,
	}
	if spec.Callers.Jobs > 0 {
		result.Finish = measured.Finish
	}
	return result
}

func (o Options) buildScenario(name string) (model.Scenario, error) {
	entry, err := suite.Find(name)
	if err != nil {
		return model.Scenario{}, err
	}
	size := suite.Size{
		Rate:    cmp.Or(o.Rate, suite.DefaultSize.Rate),
		Clients: cmp.Or(o.Clients, suite.DefaultSize.Clients),
		Latency: cmp.Or(o.Latency, suite.DefaultSize.Latency),
	}
	if err := size.Check(); err != nil {
		return model.Scenario{}, err
	}
	return entry.BuildScenario(size), nil
}

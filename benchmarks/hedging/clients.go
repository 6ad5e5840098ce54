package hedging

import (
	"net/http"

	"github.com/cristalhq/hedgedhttp"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"

	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
)

// fixedDelay is about the 95th percentile of Baseline.
const fixedDelay = 17 * ms

var (
	// None doesn't hedge.
	None = scenario.Client{Name: "no hedging", New: scenario.NoRetries.New}

	// Ours is the HTTP client with a Hedger.
	Ours = scenario.Client{Name: "retry", New: func(base http.RoundTripper) http.RoundTripper {
		return &retryhttp.Transport{Base: base, Hedge: 0.05}
	}}

	// Hedgedhttp must run in real time. Its pool of goroutines waits on a global
	// channel, which stops a fake clock.
	Hedgedhttp = scenario.Client{Name: "hedgedhttp, 17ms", New: func(base http.RoundTripper) http.RoundTripper {
		transport, err := hedgedhttp.NewRoundTripper(fixedDelay, 2, base)
		if err != nil {
			panic(err) // only for arguments out of range
		}
		return transport
	}}

	// Clients are those that run on either clock.
	Clients = []scenario.Client{
		None, Ours,
		{Name: "failsafe-go, 17ms", New: func(base http.RoundTripper) http.RoundTripper {
			return failsafehttp.NewRoundTripper(base, hedgepolicy.NewWithDelay[*http.Response](fixedDelay))
		}},
		{Name: "failsafe-go, p95", New: func(base http.RoundTripper) http.RoundTripper {
			return failsafehttp.NewRoundTripper(base, newAdaptiveFailsafe().Build())
		}},
		{Name: "failsafe-go, p95 and budget", New: func(base http.RoundTripper) http.RoundTripper {
			hedges := budget.NewBuilder().WithMaxRate(0.05).Build()
			return failsafehttp.NewRoundTripper(base, newAdaptiveFailsafe().WithBudget(hedges).Build())
		}},
	}
)

// newAdaptiveFailsafe has the quantile and the memory of a default Hedger.
func newAdaptiveFailsafe() hedgepolicy.Builder[*http.Response] {
	return hedgepolicy.NewBuilderWithDelayQuantile[*http.Response](0.95, 500, 20) //nolint:bodyclose // no response is made here
}

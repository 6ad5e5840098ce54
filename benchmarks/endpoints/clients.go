// Package endpoints compares ways to balance calls over several servers.
package endpoints

import (
	"net/http"
	"time"

	"resty.dev/v3"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim/internal/cluster"
)

// A Client is a named way to build a client for a scenario.
type Client struct {
	Name string
	New  cluster.ClientFactory
}

// The clients. All of them may resend a POST after 429 or 503, as the scenarios allow.
var (
	// Balancer is the default client with a Resolver.
	Balancer = Client{"Resolver", func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
		return newBalancedTransport(base, baseURLs)
	}}
	// LimitedBalancer also limits concurrency, and lets a call wait for most of a cutoff.
	LimitedBalancer = Client{"Resolver and LimitConcurrency", func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
		transport := newBalancedTransport(base, baseURLs)
		transport.LimitConcurrency, transport.Policy = true, retry.Policy{MaxElapsed: 9 * time.Minute}
		return transport
	}}
	// RoundRobin has the retries of Balancer, so only the choice of server differs.
	RoundRobin = Client{"Round robin", func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
		return &retryhttp.Transport{Base: cluster.NewRoundRobin(base, baseURLs), IsUnprocessed: isUnprocessed}
	}}
	// RestyRoundRobin is resty's RoundRobin.
	RestyRoundRobin = Client{"resty round robin", func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
		balancer, err := resty.NewRoundRobin(baseURLs...)
		return newRestyClient(base, balancer, err)
	}}
	// RestyWeighted is resty's WeightedRoundRobin, with its default limit of 5 failures
	// and recovery interval of 2 minutes.
	RestyWeighted = Client{"resty weighted", func(base http.RoundTripper, baseURLs []string) http.RoundTripper {
		var hosts []*resty.Host
		for _, baseURL := range baseURLs {
			hosts = append(hosts, &resty.Host{BaseURL: baseURL})
		}
		balancer, err := resty.NewWeightedRoundRobin(0, hosts...)
		return newRestyClient(base, balancer, err)
	}}
)

func newBalancedTransport(base http.RoundTripper, baseURLs []string) *retryhttp.Transport {
	return &retryhttp.Transport{Base: base, Resolver: retryhttp.NewStaticResolver(cluster.Host, baseURLs...), IsUnprocessed: isUnprocessed}
}

func isUnprocessed(resp *http.Response) bool {
	return resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode == http.StatusServiceUnavailable
}

// A restyClient adapts resty to http.RoundTripper.
type restyClient struct{ *resty.Client }

// newRestyClient returns a client with resty's default backoff, and the 10 attempts of retryhttp.
func newRestyClient(base http.RoundTripper, balancer resty.LoadBalancer, err error) restyClient {
	if err != nil {
		panic(err) // the simulation's base URLs are valid
	}
	isRetryable := func(resp *resty.Response, err error) bool {
		return err == nil && (isUnprocessed(resp.RawResponse) || resp.Request.Method == http.MethodGet && resty.RetryConditionStatus5XX(resp, err))
	}
	client := resty.NewWithClient(&http.Client{Transport: base}).SetLoadBalancer(balancer)
	return restyClient{client.SetRetryCount(9).SetRetryAllowNonIdempotent(true).AddRetryConditions(isRetryable)}
}

func (c restyClient) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := c.R().SetContext(req.Context()).Execute(req.Method, req.URL.RequestURI())
	if err != nil {
		return nil, err
	}
	return resp.RawResponse, nil
}

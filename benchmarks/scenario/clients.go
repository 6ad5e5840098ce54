package scenario

import (
	"errors"
	"net/http"
	"strconv"
	"time"

	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/cenkalti/backoff/v7"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// TimeLimit is the time limit of our default client.
const TimeLimit = 20 * time.Second

// A Client wraps a RoundTripper with a library's retries.
type Client struct {
	Name string
	New  func(base http.RoundTripper) http.RoundTripper
}

// The clients. Each is on its default settings, unless its comment says otherwise.
var (
	Ours = Client{"retry", func(base http.RoundTripper) http.RoundTripper { return &retryhttp.Transport{Base: base} }}

	// ExtendedLimit is ours with a MaxElapsed of two minutes.
	ExtendedLimit = Client{"retry, MaxElapsed 2m", func(base http.RoundTripper) http.RoundTripper {
		return &retryhttp.Transport{Base: base, Policy: retry.Policy{MaxElapsed: 2 * time.Minute}}
	}}

	// Throttled is ours with its Throttle turned on.
	Throttled = Client{"retry, Throttle", func(base http.RoundTripper) http.RoundTripper {
		return &retryhttp.Transport{Base: base, Throttle: true}
	}}

	NoRetries = Client{"no retries", func(base http.RoundTripper) http.RoundTripper { return base }}

	Retryablehttp = Client{"retryablehttp", func(base http.RoundTripper) http.RoundTripper {
		c := retryablehttp.NewClient()
		c.HTTPClient, c.Logger = &http.Client{Transport: base}, nil
		return &retryablehttp.RoundTripper{Client: c}
	}}

	// AWS is the standard retryer of aws-sdk-go-v2.
	AWS = Client{"AWS", func(base http.RoundTripper) http.RoundTripper { return newAWS(base, awsretry.NewStandard()) }}

	// AWSAdaptive is its adaptive mode. Run it in real time, since it doesn't finish on a fake clock.
	AWSAdaptive = Client{"AWS adaptive", func(base http.RoundTripper) http.RoundTripper {
		return newAWS(base, awsretry.NewAdaptiveMode())
	}}

	Failsafe = Client{"failsafe-go", func(base http.RoundTripper) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().Build())
	}}

	// FailsafeBudget is failsafe-go with its default budget turned on, and with
	// a backoff like our default's: 10 attempts within 20s, from 100ms up to 5s apart.
	FailsafeBudget = Client{"failsafe-go, budget", func(base http.RoundTripper) http.RoundTripper {
		policy := failsafehttp.NewRetryPolicyBuilder().
			WithBackoff(100*time.Millisecond, 5*time.Second).WithJitterFactor(0.2).
			WithMaxRetries(9).WithMaxDuration(TimeLimit).
			WithBudget(budget.New())
		return failsafehttp.NewRoundTripper(base, policy.Build())
	}}

	// Cenkalti has its 15 minutes reduced to our TimeLimit.
	Cenkalti = Client{"cenkalti, 20s", func(base http.RoundTripper) http.RoundTripper { return cenkalti{base} }}

	// Peers are the other libraries.
	Peers = []Client{Retryablehttp, AWS, Failsafe, FailsafeBudget, Cenkalti}

	// Clients are the columns of the tables.
	Clients = append([]Client{Ours, NoRetries}, Peers...)
)

// cenkalti has no HTTP client, so this is the one that its users would write.
type cenkalti struct{ base http.RoundTripper }

var errStatus = errors.New("bad status")

func (c cenkalti) RoundTrip(req *http.Request) (*http.Response, error) {
	return backoff.Retry(req.Context(), func() (*http.Response, error) {
		resp, err := c.base.RoundTrip(req)
		if err != nil || resp.StatusCode == http.StatusOK {
			return resp, err
		}
		_ = resp.Body.Close()
		if wait, err := strconv.Atoi(resp.Header.Get("Retry-After")); err == nil {
			return nil, backoff.RetryAfter(time.Duration(wait)*time.Second, errStatus)
		}
		return nil, errStatus
	}, backoff.WithMaxElapsedTime(TimeLimit))
}

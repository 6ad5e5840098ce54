package recipes

import (
	"bytes"
	"io"
	"net/http"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// newGitHubClient returns a client that waits a minute at GitHub's secondary rate limit,
// unless a header gives the delay.
func newGitHubClient() *http.Client {
	return &http.Client{Transport: &retryhttp.Transport{
		Policy:     retry.Policy{Schedule: retry.Exponential(2).Jitter(0.2).Limit(4)}, // no time limit
		RetryAfter: parseGitHubDelay,
	}}
}

func parseGitHubDelay(resp *http.Response) (time.Duration, bool) {
	delay, ok := retryhttp.DefaultRetryAfter(resp)
	if ok || resp.StatusCode != http.StatusForbidden && resp.StatusCode != http.StatusTooManyRequests {
		return delay, ok
	}
	body, _ := io.ReadAll(resp.Body) // a truncated body may still hold the message
	if bytes.Contains(body, []byte("secondary rate limit")) {
		return time.Minute, true
	}
	return 0, false
}

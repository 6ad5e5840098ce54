package recipes

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/retry/retry/retryhttp"
)

// newRetryDelayClient returns a client that obeys the retryDelay in the errors of Gemini
// and other Google APIs.
func newRetryDelayClient() *http.Client {
	return &http.Client{Transport: &retryhttp.Transport{RetryAfter: parseRetryDelay}}
}

func parseRetryDelay(resp *http.Response) (time.Duration, bool) {
	var body struct {
		Error struct{ Details []struct{ RetryDelay string } }
	}
	// A delay on another 4xx would mark a write as unprocessed, which it doesn't prove.
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= 500 {
		_ = json.NewDecoder(resp.Body).Decode(&body) // any other body has no details
	}
	for _, detail := range body.Error.Details {
		if delay, err := time.ParseDuration(detail.RetryDelay); err == nil && delay >= 0 {
			return delay, true
		}
	}
	return retryhttp.DefaultRetryAfter(resp)
}

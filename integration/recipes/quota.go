package recipes

import (
	"encoding/json"
	"net/http"

	"github.com/retry/retry/retryhttp"
)

// newQuotaClient returns a client that doesn't retry OpenAI's 429 for an exhausted quota.
func newQuotaClient() *http.Client {
	return &http.Client{Transport: &retryhttp.Transport{
		Retryable: func(resp *http.Response, err error) bool {
			return retryhttp.DefaultRetryable(resp, err) && (err != nil || !isQuotaExhausted(resp))
		},
	}}
}

func isQuotaExhausted(resp *http.Response) bool {
	var body struct{ Error struct{ Type string } }
	return resp.StatusCode == http.StatusTooManyRequests &&
		json.NewDecoder(resp.Body).Decode(&body) == nil &&
		body.Error.Type == "insufficient_quota"
}

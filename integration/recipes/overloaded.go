package recipes

import (
	"net/http"

	"github.com/retry/retry/retryhttp"
)

// newOverloadClient returns a client for an API that responds 529 only to a request
// that it did not process.
func newOverloadClient() *http.Client {
	return &http.Client{Transport: &retryhttp.Transport{
		IsUnprocessed: func(resp *http.Response) bool {
			return resp.StatusCode == 529 || retryhttp.DefaultIsUnprocessed(resp)
		},
	}}
}

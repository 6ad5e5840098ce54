//go:build integration

package recipes

import (
	"net/http"

	"golang.org/x/oauth2"

	"github.com/retry/retry/retryhttp"
)

// newOAuthClient returns a client that gets a token first, and then sends the
// request with retries.
func newOAuthClient(tokens oauth2.TokenSource) *http.Client {
	return &http.Client{Transport: &oauth2.Transport{
		Source: tokens,
		Base:   &retryhttp.Transport{},
	}}
}

package retryhttp_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// An authorizer sends a token with each attempt, and gets a new one after a 401.
type authorizer struct{ token atomic.Pointer[string] }

func (a *authorizer) RoundTrip(req *http.Request) (*http.Response, error) {
	token := *a.token.Load()
	fmt.Println("attempt", retryhttp.Attempt(req), "has the", token, "token")
	req = req.Clone(req.Context())
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := http.DefaultTransport.RoundTrip(req)
	if err == nil && resp.StatusCode == http.StatusUnauthorized {
		a.token.Store(new("fresh"))
	}
	return resp, err
}

// To refresh a token on 401, set it in Base, which sees each attempt.
func Example_tokenRefresh() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer fresh" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	defer server.Close()

	base := new(authorizer)
	base.token.Store(new("stale"))
	client := &http.Client{Transport: &retryhttp.Transport{
		Base:   base,
		Policy: retry.Policy{Schedule: retry.Exponential(2).FullJitter().Limit(2)},
		Retryable: func(resp *http.Response, err error) bool {
			return retryhttp.DefaultRetryable(resp, err) || err == nil && resp.StatusCode == http.StatusUnauthorized
		},
	}}

	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output:
	// attempt 1 has the stale token
	// attempt 2 has the fresh token
	// 200 OK
}

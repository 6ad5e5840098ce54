package retryhttp_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func Example() {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) < 3 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()

	client := retryhttp.NewClient()

	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status, "on attempt", retryhttp.Attempt(resp.Request))
	// Output: 200 OK on attempt 3
}

// A POST is retried only if it has a key by which the server can spot a repeat.
func Example_idempotencyKey() {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) < 3 {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	defer server.Close()

	client := retryhttp.NewClient()
	order := func(header http.Header) {
		req, err := http.NewRequestWithContext(context.Background(), http.MethodPost, server.URL, strings.NewReader("order"))
		if err != nil {
			log.Panic(err)
		}
		req.Header = header
		resp, err := client.Do(req)
		if err != nil {
			log.Panic(err)
		}
		defer resp.Body.Close()
		fmt.Println(resp.Status)
	}

	order(http.Header{})
	order(http.Header{"Idempotency-Key": {rand.Text()}})
	// Output:
	// 500 Internal Server Error
	// 200 OK
}

// When a connection drops in the middle of a body, Read fetches the rest.
func Example_truncatedBody() {
	const text = "the first half, and the second"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		if r.Header.Get("Range") == "" {
			w.Header().Set("Content-Length", fmt.Sprint(len(text)))
			_, _ = io.WriteString(w, text[:15]) // and no more
			return
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(text))
	}))
	defer server.Close()

	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := retryhttp.NewClient().Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	fmt.Printf("%q, %v\n", body, err)
	// Output: "the first half, and the second", <nil>
}

// Each setting of a go-retryablehttp client has a place here.
func Example_fromRetryablehttp() {
	statuses := []int{503, 409, 200}
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(statuses[requests.Add(1)-1])
	}))
	defer server.Close()

	client := &http.Client{Transport: &retryhttp.Transport{
		Base: http.DefaultTransport, // HTTPClient.Transport
		Policy: retry.Policy{
			// RetryWaitMin, RetryWaitMax and RetryMax
			Schedule: retry.Exponential(2).From(time.Millisecond).Cap(30 * time.Second).Jitter(0.2).Limit(4),
			// HTTPClient.Timeout
			AttemptTimeout: time.Minute,
			// Logger and the log hooks
			OnEvent: func(_ context.Context, e retry.Event) {
				if status, ok := errors.AsType[retryhttp.StatusError](e.Err); ok && e.Kind != retry.Retrying {
					fmt.Println(e.Kind, "after", status)
				}
			},
		},
		// CheckRetry
		Retryable: func(resp *http.Response, err error) bool {
			return retryhttp.DefaultRetryable(resp, err) || err == nil && resp.StatusCode == http.StatusConflict
		},
	}}

	req, err := http.NewRequestWithContext(context.Background(), http.MethodPut, server.URL, strings.NewReader("profile"))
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
	// retry started after PUT: status 503 Service Unavailable
	// retry started after PUT: status 409 Conflict
	// recovered after PUT: status 409 Conflict
	// 200 OK
}

// Some APIs put the Retry-After delay in the body.
func ExampleTransport_retryAfter() {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) == 1 {
			http.Error(w, `{"wait_ms": 250}`, http.StatusTooManyRequests)
		}
	}))
	defer server.Close()

	client := &http.Client{Transport: &retryhttp.Transport{
		RetryAfter: func(resp *http.Response) (time.Duration, bool) {
			var body struct {
				Milliseconds int `json:"wait_ms"`
			}
			if err := json.NewDecoder(resp.Body).Decode(&body); err != nil || body.Milliseconds == 0 {
				return retryhttp.DefaultRetryAfter(resp)
			}
			return time.Duration(body.Milliseconds) * time.Millisecond, true
		},
	}}

	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	if err != nil {
		log.Panic(err)
	}
	startTime := time.Now()
	resp, err := client.Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status, "after the delay:", time.Since(startTime) >= 250*time.Millisecond)
	// Output: 200 OK after the delay: true
}

package retryconfig_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/store/filestore"
)

const settingsFile = `
services:
  payments:
    schedule: {initial: 1ms, retries: 1}
    breaker:
      trip: Consecutive(4)
      store: local
`

// A command-line tool that is run three times against a service that is down.
// The file store carries the failures from one run to the next.
func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer server.Close()
	dir, err := os.MkdirTemp("", "breakers")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)

	for range 3 {
		status, err := runTool(context.Background(), server.URL, dir)
		fmt.Println(status, "rejected:", errors.Is(err, retry.ErrOpen))
	}
	// Output:
	// 503 rejected: false
	// 503 rejected: false
	// 0 rejected: true
}

func runTool(ctx context.Context, url, dir string) (int, error) {
	file, err := retryconfig.Load(strings.NewReader(settingsFile))
	if err != nil {
		return 0, err
	}
	registry, err := file.Build(retryconfig.Options{Stores: map[string]retry.Store{"local": filestore.New(dir)}})
	if err != nil {
		return 0, err
	}
	defer func() { _ = registry.Breaker("payments").Sync(ctx) }() // send the last counts

	client := &http.Client{Transport: &retryhttp.Transport{
		Policy:   registry.Policy("payments"),
		Breakers: registry.Breakers(),
		Key:      func(*http.Request) string { return "payments" },
	}}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

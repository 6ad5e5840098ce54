// This program uses the root module as an outsider would.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func main() {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	err := retry.Run(context.Background(), retry.Exponential(2).Limit(1), func(ctx context.Context) error {
		resp, err := retryhttp.NewClient().Transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil))
		if err != nil {
			return err
		}
		return resp.Body.Close()
	})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("ok")
}

package recipes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/retry/retry/retryhttp"
)

// submitAll posts every document, as fast as the API allows.
func submitAll(ctx context.Context, url string, documents [][]byte) error {
	client := &http.Client{Transport: &retryhttp.Transport{Throttle: true}} // one for all workers
	errs := make([]error, len(documents))
	indexes := make(chan int)
	var workers sync.WaitGroup
	for range 50 {
		workers.Go(func() {
			for i := range indexes {
				errs[i] = submitDocument(ctx, client, url, documents[i])
			}
		})
	}
	for i := range documents {
		indexes <- i
	}
	close(indexes)
	workers.Wait()
	return errors.Join(errs...)
}

func submitDocument(ctx context.Context, client *http.Client, url string, document []byte) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(document))
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= 300 {
		return fmt.Errorf("submit: status %d", resp.StatusCode)
	}
	return nil
}

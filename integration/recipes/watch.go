package recipes

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// watchClient makes one attempt for each request, since watchStream does the retrying.
var watchClient = &http.Client{Transport: &retryhttp.Transport{
	Policy:       retry.Policy{Schedule: retry.Steps(), AttemptTimeout: 30 * time.Second},
	StallTimeout: 2 * time.Minute, // longer than the server's heartbeat interval
}}

// watchStream passes each line of an event stream to handleLine. It reconnects until ctx
// ends or the server rejects the request.
func watchStream(ctx context.Context, url string, handleLine func(string)) error {
	schedule := retry.Exponential(2).Cap(time.Minute).Jitter(0.2) // no Limit
	return retry.Run(ctx, schedule, func(ctx context.Context) error {
		start := time.Now()
		lineCount, err := readStream(ctx, url, handleLine)
		if lineCount > 0 && time.Since(start) >= 10*time.Second {
			return retry.Progress(err)
		}
		return err
	})
}

// readStream reads one connection. Its error is never nil, since nil would end the loop.
func readStream(ctx context.Context, url string, handleLine func(string)) (lineCount int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, retry.Permanent(err)
	}
	resp, err := watchClient.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		err := fmt.Errorf("watch: status %d", resp.StatusCode)
		if !retryhttp.DefaultRetryable(resp, nil) {
			return 0, retry.Permanent(err)
		}
		// If ctx has a deadline, a delay above MaxRetryAfter would end the loop.
		delay, _ := retryhttp.DefaultRetryAfter(resp)
		return 0, retry.After(min(delay, time.Minute), err)
	}
	stream := bufio.NewReader(resp.Body)
	for ; ; lineCount++ {
		line, err := stream.ReadString('\n')
		if err != nil { // including io.EOF
			return lineCount, err
		}
		handleLine(line)
	}
}

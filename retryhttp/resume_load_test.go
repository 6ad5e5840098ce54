package retryhttp_test

import (
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retryhttp"
)

// A slowBody is a body that gives up to 100 bytes a second. It is truncated if it is
// being read at the given time.
type slowBody struct {
	io.ReadCloser
	truncateAt time.Time
}

func (b slowBody) Read(p []byte) (int, error) {
	start := time.Now()
	time.Sleep(time.Second)
	if start.Before(b.truncateAt) && !time.Now().Before(b.truncateAt) {
		return 0, errTruncated
	}
	return b.ReadCloser.Read(p[:min(len(p), 100)])
}

// downloadConcurrently makes n requests through base, one after each gap. It returns how many
// brought all of content.
func downloadConcurrently(t *testing.T, base http.RoundTripper, content []byte, n int, gap time.Duration) int {
	t.Helper()
	client := &http.Client{Transport: &retryhttp.Transport{Base: base}}
	var whole atomic.Int32
	var callers sync.WaitGroup
	for range n {
		callers.Go(func() {
			if sendRequest(client, newGetRequest(t.Context(), "http://service.test")) == (result{http.StatusOK, string(content), nil}) {
				whole.Add(1)
			}
		})
		time.Sleep(gap)
	}
	callers.Wait()
	return int(whole.Load())
}

func TestResume_ManyDownloadsTruncatedAtOnce(t *testing.T) {
	for _, c := range []struct {
		etag             string
		downloads        int
		truncateAt, down time.Duration
	}{
		{`"v1"`, 20, 90 * time.Second, 0},
		{`"v1"`, 300, 90 * time.Second, 0},
		{`"v1"`, 100, 10 * time.Second, 5 * time.Second},
		{`"v1"`, 300, 60 * time.Second, 10 * time.Second},
		{"", 300, 2 * time.Second, 0},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				content, truncateAt := newRandomBytes(1, 10_000), time.Now().Add(c.truncateAt)
				server := newTruncatingBase(content, c.etag, truncateFirstAt(-1), func(_ int, resp *http.Response) {
					resp.Body = slowBody{resp.Body, truncateAt}
				})
				base := roundTripperFunc(func(req *http.Request) (*http.Response, error) {
					time.Sleep(200 * time.Millisecond)
					if since := time.Since(truncateAt); since >= 0 && since < c.down {
						return nil, syscall.ECONNREFUSED
					}
					return server.RoundTrip(req)
				})
				assert.Equal(t, c.downloads, downloadConcurrently(t, base, content, c.downloads, time.Millisecond))
			})
		})
	}
}

func TestResume_BudgetLimitsRefetches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const downloads = 3000
		content := newRandomBytes(1, 1000)
		server := newTruncatingBase(content, "", func(int) int { return 500 }, nil)
		assert.Zero(t, downloadConcurrently(t, server, content, downloads, 10*time.Millisecond))
		assert.Less(t, float64(server.attemptCount.Load())/downloads, 1.5)
	})
}

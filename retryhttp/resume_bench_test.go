package retryhttp_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A repeatedBlock is an unbounded file, so that a large download needs no memory.
type repeatedBlock []byte

func (b repeatedBlock) ReadAt(p []byte, offset int64) (n int, err error) {
	for n < len(p) {
		n += copy(p[n:], b[(offset+int64(n))%int64(len(b)):])
	}
	return n, nil
}

// startFileServer serves size bytes on loopback. It truncates the response at its midpoint
// if the request has the header Truncate.
func startFileServer(b *testing.B, protocol string, size int, etag string) *httptest.Server {
	b.Helper()
	block := repeatedBlock(newRandomBytes(1, 1<<20))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		if etag != "" {
			w.Header().Set("Etag", etag)
		}
		if r.Header.Get("Truncate") != "" {
			w = &truncatingWriter{w, size / 2}
		}
		http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(block, 0, int64(size)))
	}))
	server.Config.ErrorLog, server.EnableHTTP2 = discardLogger, protocol == "HTTP2"
	if server.EnableHTTP2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	b.Cleanup(server.Close)
	return server
}

// compareDownloads times client and a bare one alternately, in a random order, so that both
// meet the same noise. It reports the median time of each, their ratio, and the heap in use.
// The consumer does nothing with the bytes, which is the worst case for the ratio.
func compareDownloads(b *testing.B, server *httptest.Server, size int, client *http.Client) {
	b.Helper()
	req, buffer := newGetRequest(b.Context(), server.URL), make([]byte, 32<<10)
	timeDownload := func(client *http.Client) float64 {
		start := time.Now()
		resp, err := client.Do(req)
		require.NoError(b, err)
		// The wrapper hides the ReadFrom of io.Discard, which has a smaller buffer.
		n, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, resp.Body, buffer)
		resp.Body.Close()
		elapsed := time.Since(start)
		require.NoError(b, err)
		require.Equal(b, int64(size), n)
		return float64(elapsed)
	}
	var times, bareTimes []float64
	rng := rand.New(rand.NewPCG(1, 1))
	for b.Loop() {
		if rng.IntN(2) == 0 {
			times, bareTimes = append(times, timeDownload(client)), append(bareTimes, timeDownload(server.Client()))
		} else {
			bareTimes, times = append(bareTimes, timeDownload(server.Client())), append(times, timeDownload(client))
		}
	}
	slices.Sort(times)
	slices.Sort(bareTimes)
	median, bareMedian := times[len(times)/2], bareTimes[len(bareTimes)/2]
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	b.ReportMetric(median, "ns/op")
	b.ReportMetric(bareMedian, "bare-ns/op")
	b.ReportMetric(median/bareMedian, "ours/bare")
	b.ReportMetric(float64(memory.HeapInuse)/(1<<20), "heap-MiB")
}

// BenchmarkDownload has the default StallTimeout, and no truncation.
func BenchmarkDownload(b *testing.B) {
	for _, protocol := range []string{"HTTP1", "HTTP2"} {
		for _, size := range []int{2 << 10, 100 << 10, 1 << 20, 32 << 20, 1 << 30} {
			b.Run(fmt.Sprintf("%s/%d KiB", protocol, size>>10), func(b *testing.B) {
				server := startFileServer(b, protocol, size, `"v1"`)
				compareDownloads(b, server, size, &http.Client{Transport: &retryhttp.Transport{Base: server.Client().Transport}})
			})
		}
	}
}

// BenchmarkResumedDownload has one truncation at the midpoint, and no delay or budget before
// the refetch. The bare client's download isn't truncated.
func BenchmarkResumedDownload(b *testing.B) {
	for _, size := range []int{100 << 10, 1 << 20, 8 << 20} {
		for _, proof := range []struct{ name, etag string }{{"range", `"v1"`}, {"hash", ""}} {
			b.Run(fmt.Sprintf("%d KiB/%s", size>>10, proof.name), func(b *testing.B) {
				server := startFileServer(b, "HTTP1", size, proof.etag)
				truncateFirst := roundTripperFunc(func(req *http.Request) (*http.Response, error) {
					if retryhttp.Attempt(req) == 1 {
						req = req.Clone(req.Context())
						req.Header.Set("Truncate", "yes")
					}
					return server.Client().Transport.RoundTrip(req)
				})
				transport := &retryhttp.Transport{Base: truncateFirst, DisableBudget: true, Policy: retry.Policy{Schedule: retry.Steps(0)}}
				compareDownloads(b, server, size, &http.Client{Transport: transport})
			})
		}
	}
}

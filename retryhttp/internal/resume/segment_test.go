package resume_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp/internal/resume"
)

func requireStallError(t *testing.T, err error) {
	t.Helper()
	require.ErrorContains(t, err, "StallTimeout")
	timeoutErr, ok := err.(net.Error) //nolint:errorlint // callers assert without unwrapping
	require.True(t, ok && timeoutErr.Timeout())
}

func TestStallTimeout_ResumesDownload(t *testing.T) {
	content := newRandomBytes(1, 10_000)
	for name, etag := range map[string]string{"by range": strongETag, "by hash": ""} {
		serve := func(n int, w http.ResponseWriter, r *http.Request) {
			if n <= 2 { // the refetch stalls too
				w = &interruptingWriter{w, 3000 * n, func() { <-r.Context().Done() }}
			}
			serveContent(w, r, content, etag)
		}
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, serve, func(t *testing.T, d *download) {
				d.config.TimeLimit = 20 * time.Second
				start := time.Now()
				d.requireBody(string(content))
				assert.Equal(t, 2*(time.Minute+time.Second), time.Since(start))
				requireStallError(t, d.resumeErrs[0])
			})
		})
	}
}

func TestStallTimeout_DoesNotUseFeedTimeLimit(t *testing.T) {
	runOverEachProtocol(t, func(n int, w http.ResponseWriter, r *http.Request) {
		if n > 1 {
			writeResponse(w, 200, digits)
			return
		}
		writeResponse(w, 200, "0123")
		<-r.Context().Done()
	}, func(_ *testing.T, d *download) {
		d.config.StallTimeout = time.Minute
		d.requireBody(digits)
	})
}

func TestStallTimeout_FailedResumptionIsTimeout(t *testing.T) {
	runOverEachProtocol(t, func(n int, w http.ResponseWriter, r *http.Request) {
		writeResponse(w, 200, "0123", "Content-Length", "10", "Etag", fmt.Sprintf(`"v%d"`, n))
		<-r.Context().Done()
	}, func(t *testing.T, d *download) {
		_, err := d.readBody()
		requireStallError(t, err)
		require.ErrorContains(t, err, `ETag "v2", expected "v1"`)
	})
}

func TestStallTimeout_Defaults(t *testing.T) {
	const pause = time.Hour
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(compressor, digits)
	require.NoError(t, compressor.Close())
	gzipLength := fmt.Sprint(compressed.Len())

	for name, c := range map[string]struct {
		configured, expected time.Duration
		status               int
		content              string
		headers              []string
	}{
		"length":            {0, time.Minute, 200, digits, []string{"Content-Length", "10"}},
		"error status":      {0, time.Minute, 503, digits, []string{"Content-Length", "10"}},
		"no length":         {0, pause, 200, digits, nil},
		"validator":         {0, pause, 200, digits, []string{"Etag", strongETag}},
		"range":             {0, time.Minute, 206, digits, []string{"Content-Range", "bytes 0-9/20"}},
		"negative":          {-1, pause, 200, digits, []string{"Content-Length", "10"}},
		"event stream":      {time.Second, time.Second, 200, digits, []string{"Content-Type", "text/event-stream"}},
		"compressed stream": {0, pause, 200, compressed.String(), []string{"Content-Encoding", "gzip"}},
		"compressed file": {
			0, time.Minute, 200, compressed.String(), []string{"Content-Encoding", "gzip", "Content-Length", gzipLength, "Etag", strongETag},
		},
	} {
		serve := func(_ int, w http.ResponseWriter, _ *http.Request) {
			writeResponse(w, c.status, c.content[:4], c.headers...)
			time.Sleep(pause)
			_, _ = io.WriteString(w, c.content[4:])
		}
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, serve, func(t *testing.T, d *download) {
				d.req.Method, d.config.StallTimeout = "POST", c.configured
				start := time.Now()
				_, err := d.readBody()
				assert.Equal(t, c.expected, time.Since(start))
				assert.Equal(t, []error{err}, d.endErrs)
				if c.expected == pause {
					require.NoError(t, err)
				} else {
					requireStallError(t, err)
				}
				time.Sleep(pause) // until the handler returns
			})
		})
	}
}

func TestStallTimeout_IgnoresSlowConsumerAndSteadyServer(t *testing.T) {
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		writeResponse(w, 200, "", "Content-Length", "10")
		for i := range digits {
			time.Sleep(59 * time.Second)
			_, _ = io.WriteString(w, digits[i:i+1])
			w.(http.Flusher).Flush()
		}
	}, func(t *testing.T, d *download) {
		resp := d.sendRequest()
		defer resp.Body.Close()
		_, err := io.CopyN(io.Discard, resp.Body, 5)
		require.NoError(t, err)
		time.Sleep(time.Hour)
		rest, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "56789", string(rest))
		assert.Empty(t, d.failures)
	})
}

func TestStallTimeout_ClosesBodyThatIgnoresContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, _ := io.Pipe()
		resp := &http.Response{StatusCode: http.StatusOK, ContentLength: 1, Body: reader}
		resume.Wrap(new(http.Request), resp, resume.Config{})
		_, err := io.ReadAll(resp.Body)
		requireStallError(t, err)
	})
}

func TestStallTimeout_ReadDoesNotAllocate(t *testing.T) {
	resp := &http.Response{StatusCode: http.StatusOK, ContentLength: 1 << 30, Body: io.NopCloser(zeroReader{})}
	resume.Wrap(new(http.Request), resp, resume.Config{Fetch: func(*http.Request, time.Duration) (*http.Response, error) { return nil, io.EOF }})
	buffer := make([]byte, 1000)
	assert.Zero(t, testing.AllocsPerRun(100, func() { _, _ = resp.Body.Read(buffer) }))
}

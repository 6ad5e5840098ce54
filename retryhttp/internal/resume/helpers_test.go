package resume_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/retryhttp/internal/resume"
)

func newRandomBytes(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// A handler serves request number n, counted from 1.
type handler func(n int, w http.ResponseWriter, r *http.Request)

// A download is one request to an in-memory server, with a record of the callbacks.
type download struct {
	t      *testing.T
	server *httptest.Server
	req    *http.Request
	config resume.Config

	requestCount atomic.Int32
	failures     []resume.Failure
	resumeErrs   []error
	endErrs      []error
}

// runOverEachProtocol runs test in a synctest bubble, over HTTP/1 and HTTP/2. Each
// failure is followed by a delay of one second, up to the ninth.
func runOverEachProtocol(t *testing.T, serve handler, test func(t *testing.T, d *download)) {
	t.Helper()
	for protocol, url := range map[string]string{"HTTP1": "http://example.com", "HTTP2": "https://example.com"} {
		t.Run(protocol, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, newDownload(t, url, serve)) })
		})
	}
}

func newDownload(t *testing.T, url string, serve handler) *download {
	t.Helper()
	d := &download{t: t}
	d.server = httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serve(int(d.requestCount.Add(1)), w, r)
	}))
	d.server.EnableHTTP2 = true
	d.req, _ = http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	d.config = resume.Config{
		Fetch: func(req *http.Request, _ time.Duration) (*http.Response, error) {
			return d.server.Client().Transport.RoundTrip(req)
		},
		Wait: func(ctx context.Context, failure resume.Failure) error {
			d.failures = append(d.failures, failure)
			new(clock.Sleeper).Sleep(ctx, time.Second, nil)
			return checkRetryLimit(ctx, failure)
		},
		OnResume: func(err error) { d.resumeErrs = append(d.resumeErrs, err) },
		OnEnd:    func(err error) { d.endErrs = append(d.endErrs, err) },
	}
	return d
}

func checkRetryLimit(_ context.Context, failure resume.Failure) error {
	if failure.Count > 9 {
		return errors.New("retry limit reached")
	}
	return nil
}

func (d *download) sendRequest() *http.Response {
	d.t.Helper()
	ctx, cancel := context.WithCancelCause(d.req.Context())
	resp, err := d.server.Client().Transport.RoundTrip(d.req.WithContext(ctx))
	require.NoError(d.t, err)
	d.config.Cancel = cancel
	resume.Wrap(d.req, resp, d.config)
	d.t.Cleanup(func() { resp.Body.Close() })
	return resp
}

func (d *download) readBody() (string, error) {
	d.t.Helper()
	resp := d.sendRequest()
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return string(data), err
}

func (d *download) requireBody(expected string) {
	d.t.Helper()
	actual, err := d.readBody()
	require.NoError(d.t, err)
	require.Equal(d.t, expected, actual)
	require.Equal(d.t, []error{nil}, d.endErrs)
}

// writeResponse sends a status, headers as name and value pairs, and body. The response
// has no length unless the headers give one.
func writeResponse(w http.ResponseWriter, status int, body string, headers ...string) {
	w.Header().Set("Content-Type", "text/plain")
	for i := 0; i < len(headers); i += 2 {
		w.Header().Set(headers[i], headers[i+1])
	}
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body)
	w.(http.Flusher).Flush()
}

// abortResponse truncates the response, once the client has read what was sent.
func abortResponse() {
	time.Sleep(time.Millisecond)
	panic(http.ErrAbortHandler)
}

// An interruptingWriter calls interrupt once it has written remaining bytes of the body.
type interruptingWriter struct {
	http.ResponseWriter
	remaining int
	interrupt func()
}

func (w *interruptingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.remaining)])
	w.remaining -= n
	if n < len(p) && err == nil {
		w.ResponseWriter.(http.Flusher).Flush()
		w.interrupt()
		return n, io.ErrShortWrite
	}
	return n, err
}

func serveContent(w http.ResponseWriter, r *http.Request, content []byte, etag string) {
	if etag != "" {
		w.Header().Set("Etag", etag)
	}
	http.ServeContent(w, r, "file.txt", time.Time{}, bytes.NewReader(content))
}

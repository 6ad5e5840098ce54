package resume

import (
	"io"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
)

const defaultStallTimeout = time.Minute

// resolveStallTimeout returns the limit for one Read of a body, or 0 for none.
func resolveStallTimeout(configured time.Duration, isFiniteBody bool) time.Duration {
	if configured == 0 && isFiniteBody {
		return defaultStallTimeout
	}
	return max(configured, 0)
}

// isFinite reports whether resp has a length, or is a stored resource that lost its length
// to compression. Any other body may be a stream, which can be idle for any time.
func isFinite(resp *http.Response) bool {
	isCompressed := resp.Uncompressed || resp.Header["Content-Encoding"] != nil
	return hasLength(resp) || isCompressed && hasValidator(resp.Header) && !isEventStream(resp.Header.Get("Content-Type"), false)
}

// hasLength reports whether the server sent the length of the body. If net/http has
// decompressed that and removed the length, only the framing of HTTP/1 still shows it.
func hasLength(resp *http.Response) bool {
	if !resp.Uncompressed {
		return resp.ContentLength > 0 || resp.StatusCode == http.StatusPartialContent
	}
	if compressed := findGzipBody(resp.Body); compressed != nil {
		return compressed.hasLength
	}
	return resp.ProtoMajor == 1 && !resp.Close && len(resp.TransferEncoding) == 0
}

// A stallReader calls interrupt if one Read of source is blocked for timeout.
type stallReader struct {
	source    io.Reader
	timeout   time.Duration
	interrupt func()

	timer       *time.Timer // runs only during a Read
	isStalled   bool
	blockedTime time.Duration // of the Read that failed
}

func (r *stallReader) Read(p []byte) (int, error) {
	if r.timer == nil {
		r.timer = time.AfterFunc(r.timeout, r.interrupt)
	} else {
		r.timer.Reset(r.timeout)
	}
	start := clock.Now()
	n, err := r.source.Read(p)
	if !r.timer.Stop() {
		r.isStalled, err = true, stallError{r.timeout}
	}
	if err != nil {
		r.blockedTime = clock.Now() - start
	}
	return n, err
}

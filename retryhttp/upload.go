package retryhttp

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/retryhttp/internal/replay"
)

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

const (
	// maxUnwatchedLength is net/http's write buffer. It sends an in-memory body that
	// fits there in one packet with the headers, unless the body is wrapped.
	maxUnwatchedLength = 4 << 10
	// maxWatchedRead makes progress visible: HTTP/2 would read 512 KiB at a time.
	maxWatchedRead = 32 << 10
	// rejectedBodyDelay covers the 50ms for which net/http waits for a request to be
	// written before it returns a response.
	rejectedBodyDelay = 250 * time.Millisecond
)

// setBody gives the request reader, which is from body.
func (a *attempt) setBody(body *replay.Body, reader io.ReadCloser) {
	req := &a.request
	req.Body = reader
	needsProgress := a.timer != nil && (req.ContentLength <= 0 || req.ContentLength > maxUnwatchedLength)
	switch {
	case !body.IsRepeatable():
		// net/http doesn't interrupt a blocked Read of an HTTP/1 body, but waits for it.
		watched := &watchedBody{ReadCloser: reader, attempt: a, expectsContinue: req.Header.Get("Expect") != ""}
		context.AfterFunc(a.ctx, func() { _ = watched.Close() })
		req.Body = watched
	case body.IsInMemory() && !needsProgress && !a.tracer.needsNewConn:
		// Wrapping makes net/http flush the headers first. That costs a packet, but
		// shows it that a skipped connection is closed while it can still take another.
		req.GetBody = body.OpenCopy
	default:
		req.Body = &watchedBody{ReadCloser: reader, attempt: a}
		req.GetBody = func() (io.ReadCloser, error) {
			reader, err := body.OpenCopy()
			if err != nil {
				return nil, err
			}
			return &watchedBody{ReadCloser: reader, attempt: a}, nil
		}
	}
}

// A watchedBody restarts AttemptTimeout while the body is sent, and records a failure
// of the caller's reader.
type watchedBody struct {
	io.ReadCloser
	attempt         *attempt
	expectsContinue bool
	isClosed        atomic.Bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	a := b.attempt
	if b.expectsContinue {
		// If a final response keeps the connection open, net/http sends the body even
		// without 100 Continue. The call needs time to pause it for a retry.
		b.expectsContinue = false
		if a.tracer.getState().hasResponse {
			new(clock.Sleeper).Sleep(a.ctx, rejectedBodyDelay, nil)
		}
	}
	if a.timer != nil {
		p = p[:min(len(p), maxWatchedRead)]
	}
	n, err := b.ReadCloser.Read(p)
	if n > 0 && a.timer != nil {
		a.restartTimer()
	}
	if err != nil && err != io.EOF && !b.isClosed.Load() {
		a.tracer.update(func(s *traceState) { s.bodyErr = err })
	}
	return n, err
}

func (b *watchedBody) Close() error {
	b.isClosed.Store(true)
	return b.ReadCloser.Close()
}

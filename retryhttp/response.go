package retryhttp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"
)

// close releases the response, if there is one.
func (r attemptResult) close() {
	if r.response != nil && !r.isBuffered {
		_ = r.response.Body.Close()
		r.cancel(nil)
	}
}

// isUpgrade reports whether the body of resp is the connection itself.
func isUpgrade(resp *http.Response) bool { return resp.StatusCode == http.StatusSwitchingProtocols }

// A prefixedBody returns a prefix that has already been read, and then the error that
// followed it, or else the rest.
type prefixedBody struct {
	prefix []byte
	err    error
	rest   io.ReadCloser
}

func (b *prefixedBody) Read(p []byte) (int, error) {
	switch {
	case len(b.prefix) > 0:
		n := copy(p, b.prefix)
		b.prefix = b.prefix[n:]
		return n, nil
	case b.err != nil:
		return 0, b.err
	default:
		return b.rest.Read(p)
	}
}

func (b *prefixedBody) Close() error { return b.rest.Close() }

// Unwrap lets package resume find a decompressor in the rest.
func (b *prefixedBody) Unwrap() io.ReadCloser { return b.rest }

const maxPeekBytes = 1 << 20

var errPeekLimit = errors.New("retryhttp: a predicate may read only the first 1 MiB of a body")

// peekBody lets a predicate read the body of resp, until restore is called.
func peekBody(resp *http.Response) (restore func()) {
	body := resp.Body
	p := &peekingBody{prefixedBody{rest: body}}
	if isUpgrade(resp) {
		p.peeked.rest = http.NoBody
	}
	resp.Body = p
	return func() {
		resp.Body = body
		if len(p.peeked.prefix) > 0 || p.peeked.err != nil && p.peeked.err != io.EOF { //nolint:errorlint // a truncation may wrap io.EOF
			resp.Body = &p.peeked
		}
	}
}

// A peekingBody is the body that a predicate sees. It keeps what is read.
type peekingBody struct{ peeked prefixedBody }

func (p *peekingBody) Read(buffer []byte) (int, error) {
	remaining := maxPeekBytes - len(p.peeked.prefix)
	switch {
	case p.peeked.err != nil:
		return 0, p.peeked.err
	case remaining == 0:
		return 0, errPeekLimit
	}
	n, err := p.peeked.rest.Read(buffer[:min(len(buffer), remaining)])
	p.peeked.prefix, p.peeked.err = append(p.peeked.prefix, buffer[:n]...), err
	return n, err
}

func (*peekingBody) Close() error { return nil }

// The limits on buffering the body of a response that is retried, and of a conflict.
const (
	maxRetainedBytes = 16 << 10
	retainTimeout    = 100 * time.Millisecond
	maxConflictBytes = maxPeekBytes
	conflictTimeout  = 5 * time.Second
)

var errBodyDiscarded = fmt.Errorf("retryhttp: the rest of the body was discarded to release its connection: %w", io.ErrUnexpectedEOF)

// bufferAndClose replaces the response with a copy that has up to limit bytes of its
// body in memory. If that isn't the whole body, reading it ends in errBodyDiscarded.
func (r *attemptResult) bufferAndClose(ctx context.Context, limit int, timeout time.Duration) {
	resp := r.response
	if r.isBuffered || resp.Body == http.NoBody {
		return
	}
	// Reading to the end writes resp.Trailer, perhaps after the timeout.
	buffered := *resp
	buffered.Trailer = resp.Trailer.Clone()
	body := &prefixedBody{err: errBodyDiscarded, rest: http.NoBody}
	if !isUpgrade(resp) {
		var isBlocked bool
		if body.prefix, isBlocked, body.err = readWithin(ctx, resp.Body, limit, timeout); isBlocked {
			// Close alone would start net/http's drain, which waits on a mutex that the
			// blocked Read holds. That stops the clock of a synctest bubble.
			r.cancel(nil)
		}
	}
	if body.err == io.EOF { //nolint:errorlint // a truncation may wrap io.EOF
		buffered.Trailer = resp.Trailer
	}
	r.close()
	buffered.Body = body
	r.response, r.isBuffered = &buffered, true
}

// readWithin reads up to limit bytes of body, and returns io.EOF if that is all. After
// timeout, or when ctx ends, it returns what it has, and a Read is still blocked.
func readWithin(ctx context.Context, body io.Reader, limit int, timeout time.Duration) (_ []byte, isBlocked bool, _ error) {
	var shared struct {
		sync.Mutex
		data []byte
	}
	done := make(chan error, 1)
	go func() {
		var data []byte
		var err error
		for err == nil && len(data) <= limit {
			data = slices.Grow(data, 256)
			var n int
			n, err = body.Read(data[len(data):min(cap(data), limit+1)])
			data = data[:len(data)+n]
			shared.Lock()
			shared.data = data[:min(len(data), limit)]
			shared.Unlock()
		}
		if len(data) > limit {
			err = errBodyDiscarded
		}
		done <- err
	}()

	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case err := <-done:
		return shared.data, false, err
	case <-timer.C:
	case <-ctx.Done():
	}
	shared.Lock()
	defer shared.Unlock()
	return shared.data, true, errBodyDiscarded
}

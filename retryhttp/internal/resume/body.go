// Package resume wraps the body of an HTTP response. It detects stalls, and
// resumes a truncated or stalled body with a function that fetches. The reader gets
// the bytes of exactly one version of the resource, or an error.
//
// A refetched response continues the body on one of two proofs:
//
//  1. It has the same strong ETag, and a Content-Range that covers the offset.
//  2. Its prefix has the same hash as the bytes already delivered.
//
// A resumed body ends in [io.EOF] only if a length or the framing proves its end.
package resume

import (
	"context"
	"fmt"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/deadline"
)

// A Config holds the settings and callbacks for one body. Every field is optional,
// except that Fetch needs Wait. Callbacks run inside Read, and OnEnd also inside Close.
type Config struct {
	// StallTimeout limits the time that one Read of a response is blocked with no bytes
	// arriving. 0 is one minute for a finite response (see isFinite), and no limit
	// otherwise. A negative value is no limit.
	StallTimeout time.Duration
	// Cancel cancels the context of the first response's request. It is called to
	// interrupt a Read, and when that response is no longer needed.
	Cancel context.CancelCauseFunc

	// Fetch sends a refetch. Its error, or an unexpected status, ends the body. If
	// Fetch is nil, the body is never resumed. timeout should limit each wait for response
	// headers, unless it is 0. Fetch may change the fields of req, but not its Header.
	Fetch func(req *http.Request, timeout time.Duration) (*http.Response, error)
	// Wait blocks until the refetch that follows a failure may start, or until ctx ends.
	// Its error is the reason to end the body instead.
	Wait func(ctx context.Context, failure Failure) error
	// TimeLimit is the latest that a refetch may start, counted from the first failure
	// since new bytes were delivered. For a possible feed it is counted from the call
	// of Wrap, without the time in Fetch. 0 is no limit, and a negative value allows no refetch.
	TimeLimit time.Duration

	// OnResume is called when the body continues after err.
	OnResume func(err error)
	// OnEnd is called once: with nil at io.EOF or an earlier Close, and otherwise with
	// the error that Read returns, or one that wraps [ErrDeadline].
	OnEnd func(err error)
}

// A Failure is a truncation or a stall.
type Failure struct {
	// Err is the error of the Read.
	Err error
	// Count numbers the failures from 1. With a strong ETag, it restarts whenever
	// new bytes have been delivered.
	Count int
	// IsAfterProgress reports that a refetch delivered new bytes and then failed. A
	// delay of 0 would then let a server that truncates every response cause a hot loop.
	IsAfterProgress bool
	// MaxWait is what remains of the time limit and of the request's deadline. It is
	// above 0, and is [clock.Forever] if there is neither.
	MaxWait time.Duration
}

// Wrap replaces the body of resp, which is the response to req. It leaves an empty
// body or an upgraded connection as it is, and reports its end at once.
func Wrap(req *http.Request, resp *http.Response, config Config) {
	b := &body{config: config, request: req, response: resp, isFinite: isFinite(resp)}
	b.current, b.first.end = &b.first, unknown
	b.first.open(resp, config.Cancel, resolveStallTimeout(config.StallTimeout, b.isFinite))
	if !hasContent(resp) {
		b.finish(io.EOF)
		return
	}
	if config.Fetch != nil {
		b.version, b.isResumable = parseVersion(req, resp)
	}
	if b.isResumable {
		b.first.end, b.first.isCloseDelimited = b.version.length, isCloseDelimited(resp)
		b.limitStart = clock.Now()
	}
	resp.Body = b
}

// A body delivers one version of a resource from a series of segments.
type body struct {
	config      Config
	request     *http.Request  // the caller's
	response    *http.Response // the caller's
	version     version
	isResumable bool
	isFinite    bool
	first       segment

	offset     int64        // the number of bytes delivered
	prefixHash maphash.Hash // of those bytes
	err        error        // the final result of Read

	needsRefetch  bool  // the current segment has no more bytes
	readErr       error // why it has none; nil if it was complete
	originalErr   error // the first failure at failureOffset
	failureOffset int64
	failureCount  int
	refetchCount  int
	isResuming    bool          // nothing has been delivered since originalErr
	limitStart    time.Duration // the clock reading from which TimeLimit counts

	// mu guards the fields below against Close, which may be called during a Read.
	mu           sync.Mutex
	current      *segment
	cancelResume context.CancelCauseFunc // interrupts the latest delay and refetch
	isClosed     bool
	hasEnded     bool
}

func (b *body) Read(p []byte) (int, error) {
	for len(p) > 0 && b.err == nil {
		if b.needsRefetch {
			b.resume()
			continue
		}
		if n := b.readSegment(p); n > 0 || !b.needsRefetch {
			return n, b.err
		}
	}
	return 0, b.err
}

func (b *body) Close() error {
	b.mu.Lock()
	current, cancelResume := b.current, b.cancelResume
	b.isClosed = true
	b.mu.Unlock()
	b.reportEnd(nil)
	if cancelResume != nil {
		defer cancelResume(http.ErrBodyReadAfterClose)
	}
	return current.Close()
}

// Unwrap returns the original body, unless a refetch may replace it.
func (b *body) Unwrap() io.ReadCloser {
	if b.isResumable {
		return nil
	}
	return b.first.body
}

// readSegment delivers the next bytes of the current segment.
//
//nolint:errorlint // a truncation may wrap io.EOF
func (b *body) readSegment(p []byte) int {
	s := b.current
	var n int
	var err error
	if s == &b.first {
		n, err = s.Read(p)
	} else {
		n, err = s.readWithinRange(p, b.offset, b.version.length)
	}
	b.offset += int64(n)
	if err == io.EOF && s.isCloseDelimited && b.offset < s.end {
		err = io.ErrUnexpectedEOF
	}
	if b.isResuming && (n > 0 || err == io.EOF) {
		b.isResuming = false
		if b.config.OnResume != nil {
			b.config.OnResume(b.originalErr)
		}
	}
	switch {
	case err == nil:
	case err == io.EOF && (!s.isPartial || b.offset == b.version.length):
		b.copyTrailer(s)
		b.finish(io.EOF)
	case err == io.EOF:
		b.needsRefetch, b.readErr = true, nil
	default:
		b.handleError(err)
	}
	if b.err == nil && b.isResumable && !b.exceedsFeedLimit() { // no refetch follows the last Read
		_, _ = b.prefixHash.Write(p[:n])
	}
	return n
}

// handleError ends the body if err rules out a refetch, and otherwise asks for one.
func (b *body) handleError(err error) {
	switch {
	case isMismatch(err):
		b.fail(err)
	case !b.isResumable || isContentError(err):
		b.finish(err)
	default:
		b.needsRefetch, b.readErr = true, err
	}
}

// copyTrailer gives the caller's response the trailer of a complete refetch.
func (b *body) copyTrailer(s *segment) {
	switch {
	case s == &b.first || s.isPartial:
	case b.response.Trailer == nil:
		b.response.Trailer = s.response.Trailer
	default:
		maps.Copy(b.response.Trailer, s.response.Trailer)
	}
}

// fail ends the body with the original error, and the cause of the failed resumption. If
// there was no refetch, the original error is unchanged, as it is without resumption.
func (b *body) fail(cause error) {
	if ctxErr := b.request.Context().Err(); ctxErr != nil {
		cause = ctxErr
	} else if b.refetchCount == 0 {
		b.finish(b.originalErr)
		return
	}
	b.finish(&resumeError{original: b.originalErr, offset: b.offset, cause: cause})
}

// finish makes err the result of every further Read, and releases the response.
func (b *body) finish(err error) {
	b.err = err
	if b.cancelResume != nil {
		defer b.cancelResume(nil)
	}
	if err == io.EOF { //nolint:errorlint // a truncation may wrap io.EOF
		b.current.cancelRequest()
		b.reportEnd(nil)
		return
	}
	b.current.abort()
	b.reportEnd(b.attributeDeadline(err))
}

// minDeadlineStall is how long a Read must be blocked for a deadline to end it as a stall.
// A download that is only too large for its deadline is blocked for less.
const minDeadlineStall = time.Second

// attributeDeadline replaces err if the server is why the request's deadline passed.
// Otherwise a Client.Timeout below the StallTimeout would hide every stall. A body that
// isn't finite may be an idle stream, which its caller ends with a deadline.
func (b *body) attributeDeadline(err error) error {
	switch {
	case !deadline.Passed(b.request.Context()):
		return err
	case b.isResuming && b.refetchCount > 0:
		return fmt.Errorf("%w while resuming at offset %d", ErrDeadline, b.offset)
	case b.current.stall.blockedTime >= minDeadlineStall && b.isFinite:
		return fmt.Errorf("%w after %v with no data", ErrDeadline, b.current.stall.blockedTime.Round(time.Millisecond))
	default:
		return err
	}
}

func (b *body) reportEnd(err error) {
	b.mu.Lock()
	isFirstReport := !b.hasEnded
	b.hasEnded = true
	if b.isClosed {
		err = nil
	}
	b.mu.Unlock()
	if isFirstReport && b.config.OnEnd != nil {
		b.config.OnEnd(err)
	}
}

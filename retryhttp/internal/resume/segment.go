package resume

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// hasContent is false for an empty body and for an upgraded connection.
func hasContent(resp *http.Response) bool {
	return resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols
}

// isCloseDelimited reports whether resp ends when its connection closes, so that a
// truncation looks like io.EOF.
func isCloseDelimited(resp *http.Response) bool {
	return resp.ProtoMajor == 1 && resp.Close && resp.ContentLength < 0 && len(resp.TransferEncoding) == 0
}

// A segment is the body of one response. Only Close and abort may be called during a Read.
type segment struct {
	response *http.Response
	body     io.ReadCloser
	cancel   context.CancelCauseFunc // cancels the request's context; may be nil

	// start and end are offsets in the caller's body. start is negative if the segment
	// begins before the caller's own range. end is exclusive, and may be unknown.
	start, end       int64
	isPartial        bool // it responds to a Range of ours, so its end needn't be the body's
	isCloseDelimited bool

	reader    io.Reader // body, or stall
	stall     stallReader
	isReading atomic.Bool
	isClosed  atomic.Bool
}

// open makes s read from resp, and abort it if no bytes arrive for stallTimeout, unless that is 0.
func (s *segment) open(resp *http.Response, cancel context.CancelCauseFunc, stallTimeout time.Duration) {
	s.response, s.body, s.reader, s.cancel = resp, resp.Body, resp.Body, cancel
	if stallTimeout == 0 {
		return
	}
	network := &s.reader
	if compressed := findGzipBody(resp.Body); compressed != nil {
		network = &compressed.source
	}
	s.stall = stallReader{source: *network, timeout: stallTimeout, interrupt: s.abort}
	*network = &s.stall
}

func (s *segment) Read(p []byte) (int, error) {
	s.isReading.Store(true)
	defer s.isReading.Store(false)
	n, err := s.reader.Read(p)
	if s.stall.isStalled { // a decompressor holds the error back until its output is read
		err = stallError{s.stall.timeout}
	}
	return n, err
}

// readWithinRange reads a refetched segment at offset, in a body of bodyLength bytes. It
// returns a mismatch error, and no bytes, if the segment doesn't end where it should.
func (s *segment) readWithinRange(p []byte, offset, bodyLength int64) (n int, err error) {
	if bodyLength != unknown && s.end > bodyLength { // it extends past the caller's own range
		n, err = s.Read(p[:min(int64(len(p)), bodyLength-offset)])
		if offset+int64(n) == bodyLength {
			return n, io.EOF
		}
	} else {
		n, err = s.Read(p)
	}
	position := offset + int64(n)
	if err == nil && position == s.end {
		// A caller that knows the length may never read again, so look for the end now.
		var excessCount int
		excessCount, err = io.ReadFull(s, make([]byte, 1))
		position += int64(excessCount)
	}
	switch {
	case s.end != unknown && position > s.end:
		return 0, newMismatchError("response continues past its expected end at offset %d", s.end)
	case err != io.EOF || position == s.end: //nolint:errorlint // a truncation may wrap io.EOF
		return n, err
	case s.end != unknown && !s.isCloseDelimited:
		return 0, newMismatchError("response ends at offset %d, expected %d", position, s.end)
	case s.end == unknown && s.isCloseDelimited && position == 0:
		return 0, io.ErrUnexpectedEOF // gzip takes an empty input for a complete stream
	default:
		return n, io.EOF
	}
}

// copyBytes copies the next count bytes to w.
func (s *segment) copyBytes(w io.Writer, count int64) error {
	_, err := io.CopyN(w, s, count)
	switch {
	case err != io.EOF: //nolint:errorlint // a truncation may wrap io.EOF
		return err
	case s.isCloseDelimited:
		return io.ErrUnexpectedEOF
	default:
		return newMismatchError("response ends before that offset")
	}
}

// Close closes the response. If no Read is blocked, net/http may reuse its connection.
func (s *segment) Close() error {
	if s.isReading.Load() {
		s.cancelRequest()
	}
	defer s.cancelRequest()
	if s.isClosed.Swap(true) {
		return nil
	}
	return s.body.Close()
}

// abort interrupts a Read, and releases the response. It cancels first because Close
// makes net/http drain an HTTP/1 body. That waits on a mutex which the Read holds, and
// so stops the clock of a synctest bubble.
func (s *segment) abort() {
	s.cancelRequest()
	_ = s.Close()
}

func (s *segment) cancelRequest() {
	if s.cancel != nil {
		s.cancel(nil)
	}
}

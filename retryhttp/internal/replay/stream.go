package replay

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
)

// minFillSize is the size of a buffered Read when less than that remains of the limit.
const minFillSize = 4 << 10

// A stream is a body that can be read only once. It has one reader at a time.
//
// Until a reader has been given more than limit bytes, the stream keeps what it reads.
// It then reads source on a goroutine, because net/http closes a body to interrupt a
// blocked Read, and source must stay open for the next reader. That reader gets the
// result of the blocked Read.
type stream struct {
	source io.ReadCloser
	limit  int64

	mu             sync.Mutex
	stateChanged   sync.Cond
	current        *streamReader // nil if no reader is open
	buffer         []byte
	sourceErr      error // follows buffer
	isFilling      bool  // a goroutine is reading source
	isPaused       bool
	isOverLimit    bool
	isFinished     bool // there will be no further reader
	isSourceClosed bool
}

func newStream(source io.ReadCloser, limit int64) *stream {
	s := &stream{source: source, limit: max(limit, 0)}
	s.stateChanged.L = &s.mu
	return s
}

func (s *stream) open() (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.checkReplayable(); err != nil {
		return nil, err
	}
	s.current, s.isPaused = &streamReader{stream: s}, false
	s.stateChanged.Broadcast()
	return s.current, nil
}

func (s *stream) pause() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.checkReplayable()
	s.isPaused = err == nil
	return err
}

func (s *stream) checkReplayable() error {
	if s.isOverLimit {
		return fmt.Errorf("the request has no GetBody, and more of its body was sent than the MaxBodyBuffer of %d bytes", s.limit)
	}
	return nil
}

func (s *stream) finish() {
	s.mu.Lock()
	s.isFinished, s.isPaused = true, false
	_ = s.unlockAndCloseIfUnused()
}

// unlockAndCloseIfUnused closes source if no reader, open or future, needs it.
func (s *stream) unlockAndCloseIfUnused() error {
	s.stateChanged.Broadcast()
	isUnused := s.current == nil && (s.isFinished || s.isOverLimit)
	if !isUnused || s.isSourceClosed {
		s.mu.Unlock()
		return nil
	}
	s.isSourceClosed, s.buffer = true, nil
	isFilling := s.isFilling
	s.mu.Unlock()
	if isFilling { // the Close of a server's request body waits for a blocked Read
		go s.source.Close()
		return nil
	}
	return s.source.Close()
}

// startFill appends the result of one Read of at most size bytes to the buffer.
func (s *stream) startFill(size int) {
	size = int(min(int64(size), max(s.limit-int64(len(s.buffer)), minFillSize)))
	buffer := slices.Grow(s.buffer, size)
	s.isFilling = true
	go func() {
		n, err := s.source.Read(buffer[len(buffer) : len(buffer)+size])
		s.mu.Lock()
		defer s.mu.Unlock()
		s.buffer, s.sourceErr, s.isFilling = buffer[:len(buffer)+n], err, false
		s.stateChanged.Broadcast()
	}()
}

// A streamReader is the body of one attempt.
type streamReader struct {
	stream *stream
	offset int // in the stream's buffer
}

func (r *streamReader) Read(p []byte) (int, error) {
	if n, isDone, err := r.readBuffered(p); isDone {
		return n, err
	}
	return r.stream.source.Read(p)
}

// readBuffered reports false if the stream has stopped buffering, and r has read the
// whole buffer.
func (r *streamReader) readBuffered(p []byte) (n int, isDone bool, err error) {
	s := r.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case s.current != r:
			return 0, true, http.ErrBodyReadAfterClose
		case len(p) == 0:
			return 0, true, nil
		case s.isPaused:
		case r.offset < len(s.buffer):
			n = copy(p, s.buffer[r.offset:])
			r.offset += n
			s.isOverLimit = s.isOverLimit || int64(r.offset) > s.limit
			return n, true, nil
		case s.sourceErr != nil:
			return 0, true, s.sourceErr
		case s.isFilling:
		case s.isOverLimit || s.isFinished:
			s.buffer = nil
			return 0, false, nil
		default:
			s.startFill(len(p))
		}
		s.stateChanged.Wait()
	}
}

func (r *streamReader) Close() error {
	s := r.stream
	s.mu.Lock()
	if s.current == r {
		s.current = nil
	}
	return s.unlockAndCloseIfUnused()
}

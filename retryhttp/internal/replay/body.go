// Package replay gives each attempt of an HTTP request a reader of the same bytes.
//
// A body is repeatable if the request has a GetBody, or if its exact type is
// *os.File, *bytes.Buffer, *bytes.Reader, *strings.Reader, or an *io.SectionReader
// over one of those. Any other body is a stream, which can be opened again only while
// all that was read from it is still in a bounded buffer.
package replay

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
)

// ErrChanged matches the error of a reader whose bytes differ from those of an
// earlier attempt. The reader fails before its last byte, so the server never
// receives a complete request.
var ErrChanged = errors.New("retryhttp: cannot resend request body")

func newChangedError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrChanged, fmt.Sprintf(format, args...))
}

// A Body is the body of one request. It is safe for concurrent use.
type Body struct {
	original      io.ReadCloser
	contentLength int64                         // 0 or less is unknown
	getBody       func() (io.ReadCloser, error) // the request's; may be nil
	openSnapshot  func() io.Reader              // set if original is in memory
	file          *sharedFile                   // set if original is a regular file, and getBody is nil
	stream        *stream                       // set if the body is not repeatable

	mu              sync.Mutex
	isOriginalTaken bool
	longestPrefix   prefix // the most that any reader has read
}

// New takes over the body of req, which must have one. bufferLimit is the number of
// bytes of a stream to keep for another attempt.
func New(req *http.Request, bufferLimit int64) *Body {
	b := &Body{original: req.Body, contentLength: req.ContentLength, getBody: req.GetBody, openSnapshot: takeSnapshot(req.Body)}
	if b.getBody != nil || b.openSnapshot != nil {
		return b
	}
	if b.file = newSharedFile(req.Body); b.file == nil {
		b.stream = newStream(req.Body, bufferLimit)
	}
	return b
}

// IsRepeatable reports whether the body can have several readers at once.
func (b *Body) IsRepeatable() bool { return b.stream == nil }

// IsInMemory reports whether the request's own body is a standard in-memory reader.
func (b *Body) IsInMemory() bool { return b.openSnapshot != nil }

// Open returns the reader for the next attempt. The first is the request's own body.
// Opening a stream closes its previous reader.
func (b *Body) Open() (io.ReadCloser, error) {
	switch {
	case b.stream != nil:
		return b.stream.open()
	case !b.takeOriginal():
		return b.OpenCopy()
	case b.IsInMemory(): // net/http sends it in fewer packets if it is not wrapped
		return b.original, nil
	case b.file != nil:
		return b.newRecorder(b.file.acquire(b.original)), nil
	default:
		return b.newRecorder(b.original), nil
	}
}

// OpenCopy returns an independent reader of a repeatable body. It serves as a GetBody.
func (b *Body) OpenCopy() (io.ReadCloser, error) {
	if b.file != nil {
		reader, err := b.file.open()
		if err != nil {
			return nil, err
		}
		return b.newVerifier(reader), nil
	}
	if b.getBody == nil {
		return io.NopCloser(b.openSnapshot()), nil
	}

	reader, err := b.getBody()
	if err != nil {
		return nil, fmt.Errorf("retryhttp: GetBody failed: %w", err)
	}
	if reader == nil {
		reader = http.NoBody
	}
	if b.IsInMemory() {
		_, _ = io.Copy(io.Discard, b.newRecorder(io.NopCloser(b.openSnapshot())))
	}
	openCopy := takeSnapshot(reader)
	if openCopy == nil {
		// GetBody may generate equivalent bytes, as by encrypting with a new nonce.
		_, isFile := reader.(*os.File)
		v := b.newVerifier(reader)
		v.ignoresChecksum = !isFile && !b.IsInMemory()
		return v, nil
	}
	// A copy in memory is verified before any of it is sent.
	if _, err := io.Copy(io.Discard, b.newVerifier(io.NopCloser(openCopy()))); err != nil {
		return nil, err
	}
	return reader, nil
}

// Pause returns an error if the body cannot be opened again. Otherwise it blocks the
// reader of a stream until Open or Close, so that this remains true.
func (b *Body) Pause() error {
	if b.stream == nil {
		return nil
	}
	return b.stream.pause()
}

// Close declares that there will be no further attempt. The request's own body is
// closed exactly once, and not while an open reader needs it.
func (b *Body) Close() {
	switch {
	case b.stream != nil:
		b.stream.finish()
	case b.file != nil:
		b.file.release()
	case b.takeOriginal():
		_ = b.original.Close()
	}
}

// takeOriginal reports true to its first caller only.
func (b *Body) takeOriginal() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	wasTaken := b.isOriginalTaken
	b.isOriginalTaken = true
	return !wasTaken
}

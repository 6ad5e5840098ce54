package replay

import (
	"hash/crc32"
	"io"
)

const unknownLength = -1

// A prefix describes the first bytes of a body.
type prefix struct {
	length   int64
	checksum uint32
	isWhole  bool // the body ends there
}

// A verifier compares a reader with the prefix that earlier readers have read, and
// extends that prefix when it reads further.
type verifier struct {
	io.ReadCloser
	body            *Body
	expectedPrefix  prefix
	expectedLength  int64 // of the whole body; may be unknownLength
	ignoresChecksum bool  // only lengths are compared
	read            prefix
	err             error // the result of every further Read
}

// newRecorder returns a verifier that expects nothing.
func (b *Body) newRecorder(reader io.ReadCloser) *verifier {
	return &verifier{ReadCloser: reader, body: b, expectedLength: unknownLength}
}

func (b *Body) newVerifier(reader io.ReadCloser) *verifier {
	b.mu.Lock()
	defer b.mu.Unlock()
	v := b.newRecorder(reader)
	v.expectedPrefix = b.longestPrefix
	switch {
	case b.longestPrefix.isWhole:
		v.expectedLength = b.longestPrefix.length
	case b.contentLength > 0:
		v.expectedLength = b.contentLength
	}
	return v
}

func (v *verifier) Read(p []byte) (int, error) {
	if v.err != nil {
		return 0, v.err
	}
	if remaining := v.expectedPrefix.length - v.read.length; remaining > 0 {
		p = p[:min(int64(len(p)), remaining)] // to compare the checksum at that offset
	}
	n, err := v.ReadCloser.Read(p)
	v.read.length += int64(n)
	v.read.checksum = crc32.Update(v.read.checksum, crc32.IEEETable, p[:n])

	// With a Content-Length, the last byte completes the request. So the end of the
	// body is verified before that byte is returned.
	excessCount := 0
	if err == nil && v.read.length == v.expectedLength {
		excessCount, err = io.ReadFull(v.ReadCloser, make([]byte, 1))
	}
	v.read.isWhole = err == io.EOF //nolint:errorlint // a Reader returns it unwrapped

	switch length := v.read.length + int64(excessCount); {
	case v.expectedLength != unknownLength && length > v.expectedLength:
		n, err = 0, newChangedError("its copy is longer than the expected %d bytes", v.expectedLength)
	case v.read.isWhole && length < max(v.expectedLength, v.expectedPrefix.length):
		n, err = 0, newChangedError("its copy ends after %d bytes, expected %d", length, max(v.expectedLength, v.expectedPrefix.length))
	case length == v.expectedPrefix.length && v.read.checksum != v.expectedPrefix.checksum && !v.ignoresChecksum:
		n, err = 0, newChangedError("its copy differs from an earlier attempt's in the first %d bytes", length)
	case err != nil && !v.read.isWhole && length == v.expectedLength:
		n = 0
	default:
		v.body.extendPrefix(v.read)
	}
	v.err = err
	return n, err
}

func (b *Body) extendPrefix(read prefix) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.longestPrefix.isWhole && read.length >= b.longestPrefix.length {
		b.longestPrefix = read
	}
}

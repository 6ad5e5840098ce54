package replay

import (
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A sharedFile is a regular file that several attempts read. It is closed when the
// Body and every reader have been closed.
type sharedFile struct {
	file           *os.File
	section        io.SectionReader // the bytes to send
	initialInfo    fs.FileInfo
	referenceCount atomic.Int32
	closeBody      func() error
}

// newSharedFile returns nil unless body is a regular file, or a section of one.
func newSharedFile(body io.ReadCloser) *sharedFile {
	f := new(sharedFile)
	switch reader := unwrapNopCloser(body).(type) {
	case *os.File:
		offset, err := reader.Seek(0, io.SeekCurrent)
		if err != nil {
			return nil
		}
		f.file, f.section = reader, *io.NewSectionReader(reader, offset, math.MaxInt64-offset)
	case *io.SectionReader:
		outer, _, _ := reader.Outer()
		f.file, _ = outer.(*os.File)
		f.section = *reader
	}
	info, err := f.file.Stat() // which fails for nil
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	f.initialInfo, f.closeBody = info, sync.OnceValue(body.Close)
	f.referenceCount.Store(1)
	return f
}

// open returns a reader that fails instead of ending if the file has changed.
func (f *sharedFile) open() (io.ReadCloser, error) {
	if err := f.checkUnchanged(); err != nil {
		return nil, err
	}
	return f.acquire(&checkedSection{f.section, f}), nil
}

func (f *sharedFile) checkUnchanged() error {
	info, err := f.file.Stat()
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", ErrChanged, err)
	case info.Size() != f.initialInfo.Size():
		return newChangedError("size of file %q changed from %d to %d bytes", info.Name(), f.initialInfo.Size(), info.Size())
	case !info.ModTime().Equal(f.initialInfo.ModTime()):
		return newChangedError("modification time of file %q changed to %s", info.Name(), info.ModTime().Format(time.RFC3339Nano))
	default:
		return nil
	}
}

// acquire returns reader with a Close that releases the file.
func (f *sharedFile) acquire(reader io.Reader) io.ReadCloser {
	f.referenceCount.Add(1)
	return &fileReader{Reader: reader, file: f}
}

func (f *sharedFile) release() {
	if f.referenceCount.Add(-1) == 0 {
		_ = f.closeBody()
	}
}

type fileReader struct {
	io.Reader
	file     *sharedFile
	isClosed atomic.Bool
}

func (r *fileReader) Close() error {
	if !r.isClosed.Swap(true) {
		r.file.release()
	}
	return nil
}

type checkedSection struct {
	section io.SectionReader
	file    *sharedFile
}

func (s *checkedSection) Read(p []byte) (int, error) {
	n, err := s.section.Read(p)
	if err == io.EOF { //nolint:errorlint // a Reader returns it unwrapped
		if changeErr := s.file.checkUnchanged(); changeErr != nil {
			return 0, changeErr
		}
	}
	return n, err
}

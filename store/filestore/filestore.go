// Package filestore shares breakers among the processes of one machine, and
// lets a cron job or a command-line tool keep its state between runs.
package filestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/gofrs/flock"
)

const (
	suffix      = ".breaker"
	maxFileSize = 64 << 10 // larger than any record
	// A few lock files that are never removed serve all records, since removing
	// a lock file races with processes that are about to lock it.
	lockCount = 16
)

// A Store is a [retry.Store] with a file for each breaker. Files are private to the
// user. Each is replaced atomically, so a process that is killed while writing leaves the
// old one. Expired files are removed about once an hour.
//
// A file has a line with its expiry in Unix milliseconds, and then the record.
type Store struct {
	// Prefix goes before each file's name, to separate applications. Special
	// characters are escaped.
	Prefix string

	dir string
}

// New returns a store in dir, which is created at the first write. It
// should be on a local file system.
func New(dir string) *Store { return &Store{dir: dir} }

// Get implements [retry.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := s.checkUsable(ctx); err != nil {
		return nil, err
	}
	return s.readRecord(s.getFileName(key))
}

// CompareAndSwap implements [retry.Store].
func (s *Store) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (swapped bool, err error) {
	if err := s.checkUsable(ctx); err != nil {
		return false, err
	}
	err = os.MkdirAll(s.dir, 0o700)
	if err != nil {
		return false, err
	}
	name := s.getFileName(key)
	err = s.runLocked(ctx, name, func(tempPath string) error {
		current, err := s.readRecord(name)
		if err != nil || !bytes.Equal(current, old) {
			return err
		}
		swapped = true
		return replaceFile(filepath.Join(s.dir, name), tempPath, fmt.Appendf(nil, "%d\n%s", time.Now().Add(ttl).UnixMilli(), record))
	})
	if err != nil {
		return false, err
	}
	s.sweepIfDue()
	return swapped, nil
}

func (s *Store) checkUsable(ctx context.Context) error {
	if s.dir == "" {
		return errors.New("filestore: the directory's name is empty")
	}
	return ctx.Err()
}

func (s *Store) getFileName(key string) string { return url.QueryEscape(s.Prefix+key) + suffix }

// readRecord returns the record in a file, or nil if it is missing or has expired. A
// file with no expiry is returned unchanged, for the breaker to report and replace.
func (s *Store) readRecord(name string) ([]byte, error) {
	f, err := os.Open(filepath.Join(s.dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize))
	if err != nil {
		return nil, err
	}
	line, record, found := bytes.Cut(data, []byte("\n"))
	expiry, err := strconv.ParseInt(string(line), 10, 64)
	switch {
	case err != nil || !found:
		return data, nil
	case expiry <= time.Now().UnixMilli():
		return nil, nil
	default:
		return record, nil
	}
}

// runLocked runs action with the lock for a file, and a temporary path that it may write to.
func (s *Store) runLocked(ctx context.Context, name string, action func(tempPath string) error) error {
	stripe := filepath.Join(s.dir, fmt.Sprintf(".retry-%x", crc32.ChecksumIEEE([]byte(name))%lockCount))
	// Each use opens its own descriptor, as flock doesn't exclude users of the same one.
	lock := flock.New(stripe+".lock", flock.SetPermissions(0o600))
	_, err := lock.TryLockContext(ctx, time.Millisecond)
	if err != nil {
		return fmt.Errorf("filestore: locking %s: %w", lock.Path(), err)
	}
	defer lock.Close()
	return action(stripe + ".tmp")
}

// replaceFile doesn't call fsync, which would slow calls. After a power failure
// the record may be corrupt, and the breaker then resets its state.
func replaceFile(path, tempPath string, data []byte) error {
	_ = os.Remove(tempPath) // left by a process that was killed
	f, err := os.OpenFile(tempPath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	err = errors.Join(err, f.Close())
	if err != nil {
		return err
	}
	return os.Rename(tempPath, path)
}

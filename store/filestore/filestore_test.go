package filestore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/store/filestore"
	"github.com/retry/retry/store/storetest"
)

func TestStore_Conformance(t *testing.T) {
	dir := t.TempDir()
	storetest.Run(t, func() retry.Store { return filestore.New(dir) })
}

func putRecord(t *testing.T, s *filestore.Store, key string, ttl time.Duration) {
	t.Helper()
	swapped, err := s.CompareAndSwap(t.Context(), key, nil, []byte("record"), ttl)
	require.NoError(t, err)
	require.True(t, swapped)
}

func TestStore_FilesArePrivateAndInsideDirectory(t *testing.T) {
	parent := t.TempDir()
	s := filestore.New(filepath.Join(parent, "new"))
	s.Prefix = "../"
	putRecord(t, s, `../a b\c`, time.Hour)
	paths, err := filepath.Glob(filepath.Join(parent, "*"))
	require.NoError(t, err)
	require.Len(t, paths, 1)
	inside, err := filepath.Glob(filepath.Join(parent, "new", "*"))
	require.NoError(t, err)
	require.NotEmpty(t, inside)
	for _, path := range append(paths, inside...) {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Zero(t, info.Mode().Perm()&0o077, path)
	}
}

func TestStore_RemovesExpiredFiles(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		s := filestore.New(dir)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "notes.txt"), []byte("1\nnot ours"), 0o600))
		putRecord(t, s, "old", time.Hour)
		putRecord(t, s, "live", 3*time.Hour)
		time.Sleep(2 * time.Hour)
		putRecord(t, s, "new", time.Hour)
	})
	assert.NoFileExists(t, filepath.Join(dir, "old.breaker"))
	assert.FileExists(t, filepath.Join(dir, "live.breaker"))
	assert.FileExists(t, filepath.Join(dir, "notes.txt"))
}

func TestStore_CorruptFileResetsStateAndEmitsEvent(t *testing.T) {
	for _, content := range []string{"", "\x00\x00\x00", "179", "9999999999999\n", string(make([]byte, 1<<20))} {
		dir, eventCount := t.TempDir(), 0
		hook := func(_ context.Context, e retry.Event) {
			if e.Kind == retry.StoreFailed {
				eventCount++
			}
		}
		syncBreaker := func() error {
			return (&retry.Breaker{Name: "db", Store: filestore.New(dir), OnEvent: hook}).Sync(t.Context())
		}
		require.NoError(t, syncBreaker())
		paths, err := filepath.Glob(filepath.Join(dir, "*.breaker"))
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(paths[0], []byte(content), 0o600))
		require.NoError(t, errors.Join(syncBreaker(), syncBreaker()))
		assert.Equal(t, 1, eventCount)
	}
}

func TestStore_RejectsEmptyDirectoryName(t *testing.T) {
	_, err := filestore.New("").Get(t.Context(), "a")
	require.ErrorContains(t, err, "name is empty")
}

func TestStore_WriteIsAtomicUnderKill(t *testing.T) {
	if dir := os.Getenv("RETRY_WRITER"); dir != "" {
		s := filestore.New(dir)
		for i := range 100_000 {
			old, _ := s.Get(t.Context(), "a")
			if swapped, _ := s.CompareAndSwap(t.Context(), "a", old, bytes.Repeat([]byte{byte(i)}, 8<<10), time.Hour); swapped {
				fmt.Print(".")
			}
		}
		return
	}
	dir := t.TempDir()
	for i := range 20 {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run="+t.Name())
		cmd.Env = append(os.Environ(), "RETRY_WRITER="+dir)
		writes, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		_, err = writes.Read(make([]byte, 1))
		require.NoError(t, err, "the store is still locked after the last kill")
		time.Sleep(time.Duration(i) * 100 * time.Microsecond)
		require.NoError(t, cmd.Process.Kill())
		require.Error(t, cmd.Wait())
		record, err := filestore.New(dir).Get(t.Context(), "a")
		require.NoError(t, err)
		require.Equal(t, 8<<10, bytes.Count(record, record[:1]))
	}
}

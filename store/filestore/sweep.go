package filestore

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	sweepInterval = time.Hour
	maxSweepWait  = 20 * time.Millisecond
)

// sweepIfDue removes expired files, about once an hour for the directory.
// It waits up to maxSweepWait, so that short-lived programs make progress too. A sweep
// that fails loses nothing, so its errors are dropped.
func (s *Store) sweepIfDue() {
	marker := filepath.Join(s.dir, ".retry-swept")
	if info, err := os.Stat(marker); err == nil && time.Since(info.ModTime()).Abs() < sweepInterval {
		return
	}
	err := os.WriteFile(marker, []byte("\n"), 0o600)
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	go func() {
		defer cancel()
		s.removeExpiredFiles(ctx)
	}()
	select {
	case <-ctx.Done():
	case <-time.After(maxSweepWait):
	}
}

func (s *Store) removeExpiredFiles(ctx context.Context) {
	entries, _ := os.ReadDir(s.dir)
	for _, i := range rand.Perm(len(entries)) { // after an interrupted sweep, the next one starts with other files
		entry := entries[i]
		name := entry.Name()
		if !strings.HasSuffix(name, suffix) || !entry.Type().IsRegular() || !s.isExpired(name) {
			continue
		}
		_ = s.runLocked(ctx, name, func(string) error {
			if !s.isExpired(name) {
				return nil
			}
			return os.Remove(filepath.Join(s.dir, name))
		})
	}
}

func (s *Store) isExpired(name string) bool {
	record, err := s.readRecord(name)
	return record == nil && err == nil
}

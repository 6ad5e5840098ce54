package docs_test

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// These tests check the differences that docs/migrating.md lists.

func TestMigration_PermanentErrorIsWrapped(t *testing.T) {
	err := retry.Run(t.Context(), retry.Policy{}, func(context.Context) error {
		_, err := os.Stat(filepath.Join(t.TempDir(), "missing"))
		return retry.Permanent(err)
	})
	assert.False(t, os.IsNotExist(err))
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestMigration_OnlyConstantGivesZeroDelay(t *testing.T) {
	getFirstDelay := func(s retry.Schedule) time.Duration {
		d, _ := s.Jitter(0).Delay(1)
		return d
	}
	fromFields, err := retry.Backoff{Initial: 0}.Schedule()
	require.NoError(t, err)
	assert.Equal(t, 100*time.Millisecond, getFirstDelay(fromFields))
	assert.Equal(t, 100*time.Millisecond, getFirstDelay(retry.Schedule{}))
	assert.Panics(t, func() { retry.Exponential(2).From(0) })
	assert.Zero(t, getFirstDelay(retry.Constant(0)))
}

func TestMigration_PollRetriesErrors(t *testing.T) {
	pollCount := 0
	_, err := retry.Poll(t.Context(), retry.Constant(0).Limit(2), func(context.Context) (bool, error) {
		pollCount++
		return false, io.EOF
	}, func(done bool) bool { return done })
	require.ErrorIs(t, err, retry.ErrExhausted)
	assert.Equal(t, 3, pollCount)
}

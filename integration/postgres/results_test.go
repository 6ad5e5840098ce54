//go:build integration && unix

package postgres

import (
	"context"
	"database/sql"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

const (
	rowCount       = 100_000
	seriesQuery    = "SELECT generate_series(1, 100000)"
	attemptTimeout = 300 * time.Millisecond
)

type cursor interface {
	Next() bool
	Err() error
}

func countRows(rows cursor) (count int, err error) {
	for rows.Next() {
		count++
	}
	return count, rows.Err()
}

// getResult runs op under AttemptTimeout or Hedge, and returns its result after the
// timeout has passed and the garbage collector has run.
func getResult[T any](ctx context.Context, t *testing.T, isHedged bool, op retry.Op[T]) T {
	t.Helper()
	if isHedged {
		op = retry.Hedge(retry.Steps(time.Minute), op, nil)
	} else {
		op = retry.With(retry.Policy{AttemptTimeout: attemptTimeout, MaxElapsed: time.Minute}, op)
	}
	result, err := op(ctx)
	require.NoError(t, err)
	runtime.GC()
	if !isHedged {
		time.Sleep(attemptTimeout)
	}
	runtime.GC()
	return result
}

func TestResult_OutlivesAttempt(t *testing.T) {
	server := startPostgres(t)
	pool := server.newPool(t, "postgres")
	db := stdlib.OpenDBFromPool(pool)
	defer func() { assert.NoError(t, db.Close()) }()
	_, err := pool.Exec(t.Context(), "CREATE TABLE commits (name text)")
	require.NoError(t, err)

	querySQL := func(ctx context.Context) (*sql.Rows, error) { return db.QueryContext(ctx, seriesQuery) }
	beginSQL := func(ctx context.Context) (*sql.Tx, error) { return db.BeginTx(ctx, nil) }
	queryPgx := func(ctx context.Context) (pgx.Rows, error) { return pool.Query(ctx, seriesQuery) }
	requireAllRows := func(t *testing.T, rows cursor) {
		count, err := countRows(rows)
		require.NoError(t, err)
		assert.Equal(t, rowCount, count)
	}
	countCommits := func(t *testing.T) (count int) {
		require.NoError(t, pool.QueryRow(t.Context(), "SELECT count(*) FROM commits WHERE name = $1", t.Name()).Scan(&count))
		return count
	}

	for name, isHedged := range map[string]bool{"AttemptTimeout": false, "Hedge": true} {
		t.Run(name+"/sql.Rows", func(t *testing.T) { requireAllRows(t, getResult(t.Context(), t, isHedged, querySQL)) })
		t.Run(name+"/pgx.Rows", func(t *testing.T) { requireAllRows(t, getResult(t.Context(), t, isHedged, queryPgx)) })
		t.Run(name+"/sql.Tx commits", func(t *testing.T) {
			tx := getResult(t.Context(), t, isHedged, beginSQL)
			_, err := tx.ExecContext(t.Context(), "INSERT INTO commits VALUES ($1)", t.Name())
			require.NoError(t, err)
			require.NoError(t, tx.Commit())
			assert.Equal(t, 1, countCommits(t))
		})
		t.Run(name+"/caller's cancel rolls back sql.Tx", func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			tx := getResult(ctx, t, isHedged, beginSQL)
			_, err := tx.ExecContext(t.Context(), "INSERT INTO commits VALUES ($1)", t.Name())
			require.NoError(t, err)
			cancel()
			require.Eventually(t, func() bool { return db.Stats().InUse == 0 }, time.Minute, time.Millisecond)
			require.Error(t, tx.Commit())
			assert.Zero(t, countCommits(t))
		})
	}

	t.Run("AttemptTimeout interrupts a slow query", func(t *testing.T) {
		policy := retry.Policy{AttemptTimeout: 50 * time.Millisecond, Schedule: retry.Steps(0)}
		_, err := retry.Do(t.Context(), policy, func(ctx context.Context) (*sql.Rows, error) {
			return db.QueryContext(ctx, "SELECT pg_sleep(60)")
		})
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
	t.Run("Hedge releases the connection of a losing pgx.Rows", func(t *testing.T) {
		testLosingRowsAreClosed(t, server.newPool(t, "postgres"))
	})
}

func testLosingRowsAreClosed(t *testing.T, pool *pgxpool.Pool) {
	var attemptCount atomic.Int32
	loserHasRows := make(chan struct{})
	rows, err := retry.Hedge(retry.Steps(0), func(ctx context.Context) (pgx.Rows, error) {
		rows, err := pool.Query(ctx, seriesQuery)
		if attemptCount.Add(1) == 1 {
			close(loserHasRows)
			<-ctx.Done()
		}
		<-loserHasRows
		return rows, err
	}, nil)(t.Context())
	require.NoError(t, err)
	rows.Close()
	assert.Eventually(t, func() bool { return pool.Stat().AcquiredConns() == 0 }, time.Minute, time.Millisecond)
}

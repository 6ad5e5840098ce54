//go:build integration && unix

package postgres

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestTransact_RealServer(t *testing.T) {
	server := startPostgres(t)
	for name, test := range map[string]func(*testing.T, *postgresServer, *pgxpool.Pool){
		"conflicts are retried, and every transaction commits once": testConflicts,
		"a deadlock is retried":                        testDeadlock,
		"a transaction survives a restart":             newRestartTest(fastShutdown, "57P01"),
		"a transaction survives a crash":               newRestartTest(immediateShutdown, ""),
		"a server that refuses sessions is waited for": testRefusedSessions,
		"a closed connection is retried":               testClosedConnection,
		"a commit with no response is not repeated":    testLostCommitResponse,
		"a definite error is not retried":              testDefiniteErrors,
	} {
		t.Run(name, func(t *testing.T) {
			pool := server.newPool(t, "postgres")
			_, err := pool.Exec(t.Context(), `DROP TABLE IF EXISTS counters;
				CREATE TABLE counters (id int PRIMARY KEY, n int NOT NULL);
				INSERT INTO counters VALUES (1, 0), (2, 0)`)
			require.NoError(t, err)
			test(t, server, pool)
		})
	}
}

func incrementCounter(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, "UPDATE counters SET n = n + 1 WHERE id = 1")
	return err
}

func readCounter(t *testing.T, pool *pgxpool.Pool) (n int) {
	t.Helper()
	require.NoError(t, pool.QueryRow(t.Context(), "SELECT n FROM counters WHERE id = 1").Scan(&n))
	return n
}

func getSQLState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// recordRetriedErrors returns the errors that a policy retries, for the rest of the test.
func recordRetriedErrors(t *testing.T, policy *retry.Policy) <-chan error {
	errs := make(chan error, 1000)
	policy.OnEvent = func(_ context.Context, e retry.Event) {
		if e.Kind == retry.Retrying {
			errs <- e.Err
		}
	}
	t.Cleanup(func() { policy.OnEvent = nil })
	return errs
}

func receiveError(t *testing.T, errs <-chan error) error {
	t.Helper()
	select {
	case err := <-errs:
		return err
	case <-time.After(time.Minute):
		require.FailNow(t, "no error received within 1m")
		return nil
	}
}

// startTransaction runs a transaction, and delivers its result.
func startTransaction(t *testing.T, pool *pgxpool.Pool, work func(context.Context, pgx.Tx) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- transact(t.Context(), pool, work) }()
	return result
}

// runInterleaved runs n transactions. Each runs its first statement, and no second statement
// starts until every first statement has run once.
func runInterleaved(t *testing.T, pool *pgxpool.Pool, n int, getStatements func(i int) (first, second string)) {
	var started sync.WaitGroup
	started.Add(n)
	var results []<-chan error
	for i := range n {
		first, second := getStatements(i)
		markStarted := sync.OnceFunc(started.Done)
		results = append(results, startTransaction(t, pool, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, first)
			markStarted()
			if err != nil {
				return err
			}
			started.Wait()
			_, err = tx.Exec(ctx, second)
			return err
		}))
	}
	for _, result := range results {
		require.NoError(t, receiveError(t, result))
	}
}

func testConflicts(t *testing.T, _ *postgresServer, pool *pgxpool.Pool) {
	conflicts, outages := recordRetriedErrors(t, &untilCommitted), recordRetriedErrors(t, &untilConnected)
	runInterleaved(t, pool, 8, func(int) (string, string) {
		return "SELECT n FROM counters", "UPDATE counters SET n = n + 1 WHERE id = 1"
	})
	assert.Equal(t, 8, readCounter(t, pool))
	assert.GreaterOrEqual(t, len(conflicts), 7)
	assert.Equal(t, "40001", getSQLState(receiveError(t, conflicts)))
	assert.Empty(t, outages)
}

func testDeadlock(t *testing.T, _ *postgresServer, pool *pgxpool.Pool) {
	conflicts := recordRetriedErrors(t, &untilCommitted)
	updates := []string{"UPDATE counters SET n = n + 1 WHERE id = 1", "UPDATE counters SET n = n + 1 WHERE id = 2"}
	runInterleaved(t, pool, 2, func(i int) (string, string) { return updates[i], updates[1-i] })
	assert.Equal(t, 2, readCounter(t, pool))
	assert.Equal(t, "40P01", getSQLState(receiveError(t, conflicts)))
}

// newRestartTest stops the server in the middle of a transaction.
func newRestartTest(signal syscall.Signal, expectedState string) func(*testing.T, *postgresServer, *pgxpool.Pool) {
	return func(t *testing.T, server *postgresServer, pool *pgxpool.Pool) {
		outages := recordRetriedErrors(t, &untilConnected)
		attempts := 0
		result := startTransaction(t, pool, func(ctx context.Context, tx pgx.Tx) error {
			attempts++
			err := incrementCounter(ctx, tx)
			if err == nil && attempts == 1 {
				_, err = tx.Exec(ctx, "SELECT pg_sleep(60)")
			}
			return err
		})
		observer := server.newPool(t, "postgres")
		require.Eventually(t, func() bool {
			return observer.QueryRow(t.Context(), "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'").Scan() == nil
		}, time.Minute, 10*time.Millisecond)

		server.stop(t, signal)
		assert.Equal(t, expectedState, getSQLState(receiveError(t, outages)))
		for !errors.Is(receiveError(t, outages), syscall.ECONNREFUSED) {
			t.Log("the server was still shutting down")
		}
		server.start(t)

		require.NoError(t, receiveError(t, result))
		assert.Equal(t, 2, attempts)
		assert.Equal(t, 1, readCounter(t, pool))
	}
}

func testRefusedSessions(t *testing.T, server *postgresServer, pool *pgxpool.Pool) {
	// The session that pool holds keeps the server in its shutdown.
	require.NoError(t, server.process.Process.Signal(smartShutdown))
	secondPool := server.newPool(t, "postgres")
	require.Eventually(t, func() bool {
		secondPool.Reset()
		return secondPool.Ping(t.Context()) != nil
	}, time.Minute, 10*time.Millisecond)

	outages := recordRetriedErrors(t, &untilConnected)
	result := startTransaction(t, secondPool, incrementCounter)
	assert.Equal(t, "57P03", getSQLState(receiveError(t, outages)))
	pool.Reset()
	server.stop(t, fastShutdown)
	server.start(t)

	require.NoError(t, receiveError(t, result))
	assert.Equal(t, 1, readCounter(t, secondPool))
}

func testClosedConnection(t *testing.T, _ *postgresServer, pool *pgxpool.Pool) {
	outages := recordRetriedErrors(t, &untilConnected)
	closers := []func(pgx.Tx) error{
		func(tx pgx.Tx) error { return tx.Conn().Close(t.Context()) },
		func(tx pgx.Tx) error { return tx.Conn().PgConn().Conn().Close() }, // the socket
	}
	err := transact(t.Context(), pool, func(ctx context.Context, tx pgx.Tx) error {
		if len(closers) > 0 {
			require.NoError(t, closers[0](tx))
			closers = closers[1:]
		}
		return incrementCounter(ctx, tx)
	})
	require.NoError(t, err)
	assert.Len(t, outages, 2)
	assert.Equal(t, 1, readCounter(t, pool))
}

func testLostCommitResponse(t *testing.T, _ *postgresServer, pool *pgxpool.Pool) {
	attempts := 0
	outer := retry.Constant(0).Limit(3)
	err := retry.Run(t.Context(), outer, func(ctx context.Context) error {
		return transact(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
			attempts++
			require.NoError(t, incrementCounter(ctx, tx))
			// The COMMIT can still be sent, but its response can't be read.
			return tx.Conn().PgConn().Conn().SetReadDeadline(time.Unix(1, 0))
		})
	})
	require.ErrorIs(t, err, errCommitUnknown)
	assert.Equal(t, 1, attempts)
	assert.Eventually(t, func() bool { return readCounter(t, pool) == 1 }, time.Minute, 10*time.Millisecond, "it did commit")
}

func testDefiniteErrors(t *testing.T, server *postgresServer, pool *pgxpool.Pool) {
	conflicts, outages := recordRetriedErrors(t, &untilCommitted), recordRetriedErrors(t, &untilConnected)
	for statement, expected := range map[string]string{
		"INSERT INTO counters VALUES (1, 0)": "23505",
		"SELEKT":                             "42601",
	} {
		err := transact(t.Context(), pool, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, statement)
			return err
		})
		assert.Equal(t, expected, getSQLState(err))
	}
	err := transact(t.Context(), pool, func(ctx context.Context, tx pgx.Tx) error {
		return tx.QueryRow(ctx, "SELECT FROM counters WHERE id = 3").Scan()
	})
	require.ErrorIs(t, err, pgx.ErrNoRows)
	err = transact(t.Context(), server.newPool(t, "missing"), incrementCounter)
	assert.Equal(t, "3D000", getSQLState(err))
	assert.Empty(t, conflicts)
	assert.Empty(t, outages)
}

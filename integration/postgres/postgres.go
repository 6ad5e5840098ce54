//go:build integration

package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retry/retry"
)

// isTransient reports whether PostgreSQL is out of reach for now.
func isTransient(err error) bool {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch pgErr.Code {
		case "57P01", "57P02", "57P03": // shutting down, crashed, starting up
			return true
		case "53300": // too many connections
			return true
		case "08000", "08001", "08003", "08006": // the connection failed
			return true
		}
		return false
	}
	_, network := errors.AsType[*net.OpError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	closed := errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	return network || lookup || closed || pgconn.Timeout(err)
}

// isConflict reports whether a transaction lost to another, and was rolled back.
func isConflict(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (pgErr.Code == "40001" || pgErr.Code == "40P01") // serialization failure, deadlock
}

var (
	untilConnected = retry.Policy{Name: "postgres", If: isTransient, MaxElapsed: time.Minute}
	untilCommitted = retry.Policy{
		Name:       "transaction",
		If:         isConflict,
		Schedule:   retry.Exponential(2).From(5 * time.Millisecond).Cap(time.Second).FullJitter(),
		MaxElapsed: 30 * time.Second,
	}
	errCommitUnknown = errors.New("the commit may or may not have happened")
)

// transact runs work in a transaction, and commits it at most once.
func transact(ctx context.Context, pool *pgxpool.Pool, work func(context.Context, pgx.Tx) error) error {
	attempt := func(ctx context.Context) error {
		tx, err := pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.Serializable})
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback(ctx) }() // does nothing after a commit
		if err := work(ctx, tx); err != nil {
			return err
		}
		err = tx.Commit(ctx)
		if isTransient(err) || errors.Is(err, context.Canceled) {
			return retry.Permanent(fmt.Errorf("%w: %w", errCommitUnknown, err))
		}
		return err
	}
	return retry.Run(ctx, untilConnected, func(ctx context.Context) error {
		return retry.Run(ctx, untilCommitted, attempt)
	})
}

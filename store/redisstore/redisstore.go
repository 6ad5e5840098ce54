// Package redisstore shares breakers through Redis or Valkey, on one node or a
// cluster. The client's user needs GET, SET and EVAL.
//
//	client := redis.NewClient(&redis.Options{Addr: "redis.internal:6379"})
//	payments := retry.Breaker{Name: "payments", Store: redisstore.New(client)}
//
// Each method returns when its context ends, and a write is sent at most once,
// whatever the client's ContextTimeoutEnabled, ReadTimeout and MaxRetries.
package redisstore

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
)

var _ retry.Store = (*Store)(nil)

// A Store is a [retry.Store] with a string key for each breaker.
type Store struct {
	// Prefix goes before each key, to separate applications. New sets it to "retry:".
	Prefix string

	client redis.UniversalClient
}

// New returns a store that uses client, and never closes it. The client should
// read from the primary, as a stale replica makes every swap conflict.
func New(client redis.UniversalClient) *Store { return &Store{Prefix: "retry:", client: client} }

// Get implements [retry.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	cmd := redis.NewStringCmd(ctx, "get", s.Prefix+key)
	err := s.processCommand(ctx, cmd)
	if errors.Is(err, redis.Nil) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return []byte(cmd.Val()), nil
}

const compareAndSwapScript = `
if (redis.call("GET", KEYS[1]) or "") ~= ARGV[1] then return 0 end
redis.call("SET", KEYS[1], ARGV[2], "PX", ARGV[3])
return 1`

// A noRetryCommand isn't resent by the client after a lost reply. A second swap
// would conflict with the first, and report that nothing was stored.
type noRetryCommand struct{ *redis.Cmd }

func (noRetryCommand) NoRetry() bool { return true }

// CompareAndSwap implements [retry.Store]. After an error, the swap may or may not
// be applied.
func (s *Store) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	// The command may outlive this call, so it gets copies of old and record.
	cmd := redis.NewCmd(ctx, "eval", compareAndSwapScript, 1, s.Prefix+key, string(old), string(record), max(ttl.Milliseconds(), 1))
	cmd.SetFirstKeyPos(3)
	err := s.processCommand(ctx, noRetryCommand{cmd})
	if err != nil {
		return false, err
	}
	return cmd.Bool()
}

// processCommand sends cmd, and waits for its reply or for the end of ctx. The
// result in cmd may be read only if the error is nil.
//
// While go-redis waits for a reply it ignores cancellation, and by default also
// the deadline. So it runs on another goroutine, which ends at the client's
// ReadTimeout. The client's pool bounds the number of such goroutines.
func (s *Store) processCommand(ctx context.Context, cmd redis.Cmder) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() { result <- s.client.Process(ctx, cmd) }()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

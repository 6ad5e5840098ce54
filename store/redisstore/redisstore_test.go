package redisstore_test

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/store/redisstore"
)

// The tests against a real server are in integration/stores.

// dialUnresponsiveServer returns a connection whose peer reads and never replies.
func dialUnresponsiveServer(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	go func() { _, _ = io.Copy(io.Discard, server) }()
	return client, nil
}

func TestStore_ReturnsWhenContextEnds(t *testing.T) {
	const timeout = 100 * time.Millisecond
	methods := map[string]func(context.Context, *redisstore.Store) error{
		"Get": func(ctx context.Context, store *redisstore.Store) error {
			_, err := store.Get(ctx, "key")
			return err
		},
		"CompareAndSwap": func(ctx context.Context, store *redisstore.Store) error {
			_, err := store.CompareAndSwap(ctx, "key", nil, []byte("record"), time.Hour)
			return err
		},
	}
	for name, callMethod := range methods {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0", Dialer: dialUnresponsiveServer})
				store := redisstore.New(client)
				start := time.Now()

				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				require.ErrorIs(t, callMethod(ctx, store), context.DeadlineExceeded)
				assert.Equal(t, timeout, time.Since(start))

				ctx, cancel = context.WithCancel(t.Context())
				time.AfterFunc(timeout, cancel)
				require.ErrorIs(t, callMethod(ctx, store), context.Canceled)
				assert.Equal(t, 2*timeout, time.Since(start))

				// synctest fails the test if an abandoned command's goroutine remains.
				time.Sleep(time.Minute)
				require.NoError(t, client.Close())
			})
		})
	}
}

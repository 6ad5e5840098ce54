//go:build integration && unix

package stores

import (
	"context"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/memcachestore"
	"github.com/retry/retry/store/redisstore"
)

func TestMemcached_UnresponsiveServerBoundsConnections(t *testing.T) {
	server := testserver.Memcached(t)
	var dials atomic.Int32
	client := memcache.NewFromSelector(memcachestore.Servers(server.Addr))
	client.Timeout = time.Hour // so that no connection times out
	client.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	store := memcachestore.New(client)
	server.Signal(syscall.SIGSTOP)

	var wg sync.WaitGroup
	for i := range 1000 {
		b := &retry.Breaker{Name: strconv.Itoa(i), Store: store}
		wg.Go(func() { assert.NoError(t, b.Guard(func(context.Context) error { return nil })(t.Context())) })
	}
	wg.Wait()
	assert.Positive(t, dials.Load())
	assert.LessOrEqual(t, dials.Load(), int32(70), "64, and a few before the server stopped")
}

func TestRedis_UnresponsiveServerEndsAtDeadline(t *testing.T) {
	server := testserver.Redis(t)
	client := redis.NewClient(&redis.Options{Addr: server.Addr, ReadTimeout: -1}) // the client itself never times out
	t.Cleanup(func() { _ = client.Close() })
	store := redisstore.New(client)
	_, err := store.Get(t.Context(), "key")
	require.NoError(t, err)

	server.Signal(syscall.SIGSTOP)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = store.Get(ctx, "key")
	require.ErrorIs(t, err, context.DeadlineExceeded)

	server.Signal(syscall.SIGCONT)
	swapped, err := store.CompareAndSwap(t.Context(), "key", nil, []byte("record"), time.Hour)
	require.NoError(t, err)
	assert.True(t, swapped)
}

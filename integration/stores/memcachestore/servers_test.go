//go:build integration

package memcachestore_test

import (
	"context"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/memcachestore"
)

func newStore(t *testing.T, client *memcache.Client) *memcachestore.Store {
	t.Helper()
	client.Timeout = 10 * memcache.DefaultTimeout
	t.Cleanup(func() { _ = client.Close() })
	return memcachestore.New(client)
}

func TestServers_SelectionIsIndependentOfOrder(t *testing.T) {
	sorted := []string{testserver.Memcached(t).Addr, testserver.Memcached(t).Addr}
	slices.Sort(sorted)
	writer := newStore(t, memcache.New(sorted...))
	forward := newStore(t, memcache.NewFromSelector(memcachestore.Servers(sorted[0], sorted[1])))
	backward := newStore(t, memcache.NewFromSelector(memcachestore.Servers(sorted[1], sorted[0])))
	for i := range 20 {
		key := strconv.Itoa(i)
		swapped, err := writer.CompareAndSwap(t.Context(), key, nil, []byte(key), time.Hour)
		require.True(t, swapped, err)
		for _, reader := range []*memcachestore.Store{forward, backward} {
			record, err := reader.Get(t.Context(), key)
			require.NoError(t, err)
			assert.Equal(t, key, string(record))
		}
	}
}

func TestServers_ResolveNameForEachDial(t *testing.T) {
	var resolvesTo atomic.Pointer[testserver.Server]
	client := memcache.NewFromSelector(memcachestore.Servers("cache.test:11211"))
	client.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		assert.Equal(t, "cache.test:11211", address, "the name reaches each dial unresolved")
		server := resolvesTo.Load()
		if server == nil {
			return nil, &net.DNSError{Err: "no such host", Name: address}
		}
		return new(net.Dialer).DialContext(ctx, network, server.Addr)
	}
	store := newStore(t, client)
	for range 2 {
		_, err := store.Get(t.Context(), "a")
		require.Error(t, err)
		resolvesTo.Store(testserver.Memcached(t))
		_, err = store.Get(t.Context(), "a")
		require.NoError(t, err)
		require.NoError(t, client.Ping())
		resolvesTo.Swap(nil).Kill()
	}
}

func TestServers_AcceptSocketPathAndRejectEmptyList(t *testing.T) {
	addr, err := memcachestore.Servers("/run/memcached.sock").PickServer("a")
	require.NoError(t, err)
	assert.Equal(t, "unix", addr.Network())
	_, err = memcachestore.Servers().PickServer("a")
	require.ErrorIs(t, err, memcache.ErrNoServers)
}

//go:build integration

package memcachestore_test

import (
	"strings"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/memcachestore"
	"github.com/retry/retry/store/storetest"
)

func openStore(t *testing.T, server *testserver.Server, prefix string) *memcachestore.Store {
	t.Helper()
	client := memcache.New(server.Addr)
	client.Timeout = 10 * memcache.DefaultTimeout
	t.Cleanup(func() { _ = client.Close() })
	s := memcachestore.New(client)
	s.Prefix = prefix
	return s
}

func TestStore_Conformance(t *testing.T) {
	server := testserver.Memcached(t)
	storetest.Run(t, func() retry.Store { return openStore(t, server, "my app\r\nflush_all\r\n") })
}

func TestStore_RejectsOversizedPrefix(t *testing.T) {
	_, err := openStore(t, testserver.Memcached(t), strings.Repeat("p", 250)).Get(t.Context(), "a")
	require.ErrorIs(t, err, memcache.ErrMalformedKey)
	require.ErrorContains(t, err, "ppp")
}

func TestStore_FailsOnServerWithoutCAS(t *testing.T) {
	b := &retry.Breaker{Name: "db", Store: openStore(t, testserver.Memcached(t, "-C"), "")}
	require.NoError(t, b.Sync(t.Context()))
	b.Reset()
	require.Error(t, b.Sync(t.Context()))
}

//go:build integration

package redisstore_test

import (
	"net"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/redisstore"
	"github.com/retry/retry/store/storetest"
)

// newClient returns a client for one node, or for a cluster if there are more.
func newClient(t *testing.T, addrs ...string) redis.UniversalClient {
	t.Helper()
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestStore_Conformance(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	storetest.Run(t, func() retry.Store { return redisstore.New(newClient(t, server.Addr)) })
}

func TestStore_ConformanceOnCluster(t *testing.T) {
	t.Parallel()
	var addrs []string
	var nodes []redis.UniversalClient
	for i, slots := range [][2]int{{0, 5460}, {5461, 10922}, {10923, 16383}} {
		bus := testserver.FreePort(t)
		server := testserver.Redis(t, "--cluster-enabled", "yes", "--cluster-port", bus)
		addrs, nodes = append(addrs, server.Addr), append(nodes, newClient(t, server.Addr))
		require.NoError(t, nodes[i].ClusterAddSlotsRange(t.Context(), slots[0], slots[1]).Err())
		host, port, err := net.SplitHostPort(server.Addr)
		require.NoError(t, err)
		for _, earlier := range nodes[:i] {
			require.NoError(t, earlier.Do(t.Context(), "CLUSTER", "MEET", host, port, bus).Err())
		}
	}
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, node := range nodes {
			assert.Contains(c, node.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		}
	}, time.Minute, 50*time.Millisecond)
	storetest.Run(t, func() retry.Store { return redisstore.New(newClient(t, addrs...)) })
}

func TestStore_KeyHasPrefixAndExpiry(t *testing.T) {
	client := newClient(t, testserver.Redis(t).Addr)
	s := redisstore.New(client)
	s.Prefix = "shop:"
	require.NoError(t, (&retry.Breaker{Name: "db", Store: s}).Sync(t.Context()))
	keys := client.Keys(t.Context(), "shop:db-*").Val()
	require.Len(t, keys, 1)
	assert.InDelta(t, 14*24, client.TTL(t.Context(), keys[0]).Val().Hours(), 1)
}

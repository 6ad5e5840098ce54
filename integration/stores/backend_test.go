//go:build integration && unix

package stores

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/gofrs/flock"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
	"github.com/retry/retry/store/filestore"
	"github.com/retry/retry/store/memcachestore"
	"github.com/retry/retry/store/redisstore"
)

func openStore(kind, addr string) retry.Store {
	switch kind {
	case "redis":
		return redisstore.New(redis.NewClient(&redis.Options{Addr: addr}))
	case "memcached":
		return memcachestore.New(memcache.NewFromSelector(memcachestore.Servers(addr)))
	case "lossy file":
		return &lossyStore{Store: filestore.New(addr)}
	default:
		return filestore.New(addr)
	}
}

// A backend is a store, with the faults that a test can inject. Each returns a function that undoes it.
type backend struct {
	settings
	faults map[string]func() (restore func())
}

func runOnEachStore(t *testing.T, test func(*testing.T, backend)) {
	t.Helper()
	for kind, startServer := range map[string]func(testing.TB, ...string) *testserver.Server{
		"file": nil, "redis": testserver.Redis, "memcached": testserver.Memcached,
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			b := backend{Kind: kind, Name: "db", Trip: retry.Consecutive(5), Cooldown: time.Hour}
			if startServer == nil {
				b.Addr = filepath.Join(t.TempDir(), "store")
				b.faults = listFileFaults(t, b.Addr)
			} else {
				server := startServer(t)
				b.Addr, b.faults = server.Addr, listServerFaults(server)
			}
			test(t, b)
		})
	}
}

func listServerFaults(s *testserver.Server) map[string]func() func() {
	return map[string]func() func(){
		"killed":       func() func() { s.Kill(); return s.Restart },
		"unresponsive": func() func() { s.Signal(syscall.SIGSTOP); return func() { s.Signal(syscall.SIGCONT) } },
	}
}

func listFileFaults(t *testing.T, dir string) map[string]func() func() {
	t.Helper()
	return map[string]func() func(){
		"killed": func() func() {
			require.Eventually(t, func() bool { return os.RemoveAll(dir) == nil && os.WriteFile(dir, nil, 0o600) == nil }, time.Minute, time.Millisecond)
			return func() { require.NoError(t, os.Remove(dir)) }
		},
		"unresponsive": func() func() {
			var locks []*flock.Flock
			for i := range 16 {
				locks = append(locks, flock.New(filepath.Join(dir, fmt.Sprintf(".retry-%x.lock", i))))
				require.NoError(t, locks[i].Lock())
			}
			return func() {
				for _, lock := range locks {
					require.NoError(t, lock.Close())
				}
			}
		},
	}
}

// addLossyProxy returns s with a proxy to the store that drops the reply to every third write.
func addLossyProxy(t *testing.T, s settings) (_ settings, writes *atomic.Int32) {
	t.Helper()
	if s.Kind == "file" {
		s.Kind = "lossy file"
		return s, nil
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	writes = new(atomic.Int32)
	go func(addr string) {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go relayConnection(t.Context(), client, addr, writes)
		}
	}(s.Addr)
	s.Addr = listener.Addr().String()
	return s, writes
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

var errLost = errors.New("the reply was lost")

func relayConnection(ctx context.Context, client net.Conn, addr string, writes *atomic.Int32) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return
	}
	var drop atomic.Bool
	go func() {
		defer server.Close()
		_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
			drop.Store(bytes.Contains(p, []byte("retry/1 ")) && writes.Add(1)%3 == 0)
			return server.Write(p)
		}), client)
	}()
	_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
		if drop.Load() {
			return 0, errLost
		}
		return client.Write(p)
	}), server)
}

type lossyStore struct {
	retry.Store
	writes atomic.Int32
}

func (s *lossyStore) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	swapped, err := s.Store.CompareAndSwap(ctx, key, old, record, ttl)
	if s.writes.Add(1)%3 == 0 {
		return false, errLost
	}
	return swapped, err
}

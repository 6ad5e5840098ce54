// Package memcachestore shares breakers through memcached:
//
//	client := memcache.NewFromSelector(memcachestore.Servers("cache.internal:11211"))
//	payments := retry.Breaker{Name: "payments", Store: memcachestore.New(client)}
//
// The server must not be started with -C, which disables compare-and-swap.
package memcachestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retry/retry"
)

var _ retry.Store = (*Store)(nil)

// A Store is a [retry.Store] with an item for each breaker. The client takes no
// context, so its own Timeout bounds each request.
type Store struct {
	// Prefix goes before each key, to separate applications. New sets it to
	// "retry:". Special characters are escaped, and the result may be up to 177 bytes.
	Prefix string

	client *memcache.Client
}

// New returns a store that uses client, and never closes it. Make the client with
// [Servers].
func New(client *memcache.Client) *Store { return &Store{Prefix: "retry:", client: client} }

// Get implements [retry.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	item, found, err := s.getItem(ctx, key)
	if !found {
		return nil, err
	}
	return append([]byte{}, item.Value...), nil
}

// CompareAndSwap implements [retry.Store].
func (s *Store) CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (bool, error) {
	item, found, err := s.getItem(ctx, key)
	if err != nil || !bytes.Equal(item.Value, old) {
		return false, err
	}
	writeItem := s.client.Add
	if found {
		writeItem = s.client.CompareAndSwap
	}
	item.Value, item.Expiration = record, computeExpiration(ttl)
	err = writeItem(item)
	if errors.Is(err, memcache.ErrCASConflict) || errors.Is(err, memcache.ErrNotStored) || errors.Is(err, memcache.ErrCacheMiss) {
		return false, nil
	}
	return err == nil, err
}

// getItem returns the stored item, or else an empty one with the right key.
func (s *Store) getItem(ctx context.Context, key string) (item *memcache.Item, found bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	key = url.PathEscape(s.Prefix + key)
	item, err = s.client.Get(key)
	switch {
	case errors.Is(err, memcache.ErrCacheMiss):
		return &memcache.Item{Key: key}, false, nil
	case err != nil:
		return nil, false, fmt.Errorf("memcachestore: key %s: %w", key, err)
	}
	return item, true, nil
}

// computeExpiration converts ttl for memcached, which counts in seconds and may expire
// an item up to a second early. It reads more than 30 days as a date.
func computeExpiration(ttl time.Duration) int32 {
	seconds := int64(math.Ceil(ttl.Seconds())) + 1
	if seconds > 30*24*60*60 {
		seconds += time.Now().Unix()
	}
	return int32(min(seconds, math.MaxInt32))
}

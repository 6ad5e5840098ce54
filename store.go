package retry

import (
	"context"
	"time"

	"github.com/retry/retry/internal/localbreaker"
	"github.com/retry/retry/internal/sharedstate"
)

// A Store lets breakers of the same Name share their counts, state, cooldown and
// probes among processes. The modules under store/ have one each for files,
// memcached and Redis. To write another, implement these two methods and test them
// with package storetest.
//
// An instance trusts its own successes over another's failures. One whose calls
// succeed stays closed when another opens, unless that was by [Breaker.OpenFor].
//
// Counts go to the store in batches, about once a second. An instance's first call, a
// change of state and a probe are sent at once. No call waits on the store for more than
// 100ms at a time. Without its store, a breaker works locally and syncs later.
//
// A key is up to 73 bytes of a-z, 0-9, '_' and '-'. A record is opaque, and is
// 1 byte to 8 KiB. Both methods must be safe for concurrent use.
type Store interface {
	// Get returns the record under key, or nil if there is none or it has expired.
	Get(ctx context.Context, key string) ([]byte, error)
	// CompareAndSwap stores record under key if what is there now equals old, and
	// reports whether it did. A nil old stands for no record. The record expires after
	// ttl. The swap must be atomic among all users of the store. If a reply is lost,
	// it must return an error, and not send the write again.
	CompareAndSwap(ctx context.Context, key string, old, record []byte, ttl time.Duration) (swapped bool, err error)
}

// Sync syncs the state with the Store now. It returns nil if there is no Store.
//
// A program that makes several calls and then exits should end with Sync.
// Otherwise its last second of counts isn't shared.
func (b *Breaker) Sync(ctx context.Context) error {
	link := b.loadSettings().link
	if link == nil {
		return nil
	}
	if err := getContextError(ctx); err != nil {
		return err
	}
	isDone, err := link.Sync(ctx)
	if !isDone {
		return getContextError(ctx)
	}
	return err
}

// updateLink returns the breaker's link to store, which is nil if store is. It keeps
// the link that the breaker has, if that is to the same store.
func (b *Breaker) updateLink(c *localbreaker.Core, store Store) *sharedstate.Link {
	if old := b.settings.Load(); old != nil && old.link != nil {
		if old.link.UsesStore(store) {
			old.link.Reconfigure(c)
			return old.link
		}
		old.link.Leave()
	}
	if store == nil {
		return nil
	}
	return sharedstate.Join(&b.local, c, b.Name, store, func(ctx context.Context, err error) {
		b.notifyHook(ctx, Event{Kind: StoreFailed, Err: err})
	})
}

package sharedstate

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/retry/retry/internal/circuit"
)

// errConflict means that a sync is incomplete, and should be retried.
var errConflict = errors.New("the record kept changing between read and write")

// maxClockSkew is how far ahead a record's clock may be before a new instance
// corrects for it.
const maxClockSkew = time.Second

// A recordClient reads and writes the record for one instance, one sync at a time.
type recordClient struct {
	store  Store
	key    string
	token  uint16 // identifies the instance's reservations
	config *circuit.Config

	clock     func() circuit.Time // the process's monotonic clock
	offset    time.Duration       // from clock to the shared clock; it never decreases
	hasOffset bool

	base        circuit.State // the part of the local state that the store has
	lastSeen    circuit.State // the stored state at the last sync
	lastWriteID uint32        // of the latest write that was applied
	unconfirmed *write        // sent, and not known to have been applied
}

// A batch is the input of a sync.
type batch struct {
	config      circuit.Config
	local       circuit.State
	isPublished bool // false for a sync that ignores the next three fields

	precedence   circuit.Precedence
	mustOverrule bool
	reservation  reservation

	decodeErr error // set by the sync, if it replaces a corrupt record
}

// A snapshot is the result of a sync.
type snapshot struct {
	shared      circuit.State // the stored state
	base        circuit.State // the part of the local state that shared includes
	reservation reservation
	writerCount int
}

// A write is one compare-and-swap of the record.
type write struct {
	old, data []byte
	ttl       time.Duration
	id        uint32
	seq       uint64
	local     circuit.State
	hasFailed bool // with an error, rather than a conflict
}

// syncRecord merges b into the record. It retries after a conflict, and while the
// semaphore is full. After an error, the next sync includes the changes of this one.
func (rc *recordClient) syncRecord(b *batch) (result snapshot, err error) {
	const maxConflicts, maxDelay = 16, 200 * time.Millisecond
	ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
	defer cancel()
	rc.reconfigure(&b.config)
	delay, conflicts := time.Millisecond, 0
	for {
		result, err = rc.attemptWithSemaphore(ctx, b)
		if errors.Is(err, errConflict) {
			conflicts++
		} else if !errors.Is(err, errTooManySyncs) {
			return result, err
		}
		if conflicts == maxConflicts {
			return result, err
		}
		select {
		case <-time.After(rand.N(delay)):
			delay = min(2*delay, maxDelay)
		case <-ctx.Done():
			return result, err
		}
	}
}

func (rc *recordClient) reconfigure(c *circuit.Config) {
	rc.config, rc.base, rc.lastSeen = c, rc.base.CloneForConfig(c), rc.lastSeen.CloneForConfig(c)
	if rc.unconfirmed != nil {
		rc.unconfirmed.local = rc.unconfirmed.local.CloneForConfig(c)
	}
}

// attemptWithSemaphore calls attemptSync within the concurrency limit. It converts a
// panic of the store to an error, since no caller can recover it on this goroutine.
func (rc *recordClient) attemptWithSemaphore(ctx context.Context, b *batch) (result snapshot, err error) {
	permit, err := acquireSemaphore(rc.store)
	if err != nil {
		return result, err
	}
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
		permit.release(err == nil)
	}()
	return rc.attemptSync(ctx, b)
}

// attemptSync reads the record once, and writes it if b changes it.
func (rc *recordClient) attemptSync(ctx context.Context, b *batch) (snapshot, error) {
	data, err := rc.store.Get(ctx, rc.key)
	if err != nil {
		return snapshot{}, fmt.Errorf("reading the record: %w", err)
	}
	var r Record
	if data != nil {
		if r, err = Decode(data); errors.Is(err, ErrNewerVersion) {
			return snapshot{}, err
		}
		b.decodeErr = cmp.Or(b.decodeErr, err)
	}
	mustWrite := rc.synchronizeClock(&r)
	if err := rc.resolveUnconfirmedWrite(ctx, data, &r); err != nil {
		return snapshot{}, err
	}
	now := rc.clock() + rc.offset
	result, isChanged := rc.mergeBatch(&r, b, now)
	if isChanged || mustWrite {
		if err := rc.writeRecord(ctx, data, &r, &result, now); err != nil {
			return snapshot{}, err
		}
	}
	rc.base, rc.lastSeen, result.writerCount = result.base.Clone(), result.shared.Clone(), len(r.Writes)
	return result, nil
}

// mergeBatch returns the state of r with b applied, and whether it must be written.
func (rc *recordClient) mergeBatch(r *Record, b *batch, now circuit.Time) (result snapshot, isChanged bool) {
	config := *rc.config
	s, reserved := r.loadState(&config)
	s.AdvanceWithLocal(&config, now, &rc.base, &b.local)
	rc.lastSeen.AdvanceWithLocal(&config, now, &rc.base, &b.local)
	if r.Seq == 0 || s.Epoch < rc.lastSeen.Epoch {
		// The store has lost the record. Restore it, with what others have added since.
		restored, initial := rc.lastSeen.Clone(), circuit.New(&config)
		restored.Merge(&config, now, &initial, &s, circuit.LaterWins)
		s, isChanged = restored, true
	}
	if !b.isPublished {
		return snapshot{shared: s, base: rc.base, reservation: reserved}, isChanged
	}

	if !s.IsClosed() && !s.IsManual && b.reservation.expires > max(now, s.Until) && b.reservation.canReplace(reserved, now) {
		reserved, isChanged = b.reservation, true
	}
	if now < reserved.expires && !reserved.isHeldBy(rc.token) {
		config.MaxLeases = 0
	}
	isChanged = s.Merge(&config, now, &rc.base, &b.local, b.precedence) || isChanged
	if b.mustOverrule && !s.IsClosed() && !s.IsManual {
		overruleOpening(&s, now)
		isChanged = true
	}
	if s.Epoch != r.Epoch || now >= reserved.expires {
		reserved = reservation{}
	}
	// An instance that finds the record open may have nothing to write. It registers
	// itself anyway, or the only writer would never know that it has to yield.
	mustRegister := s.IsInCooldown(now) && !s.IsManual && len(r.Writes) == 1 && r.Writes[0] != rc.lastWriteID
	return snapshot{shared: s, base: b.local, reservation: reserved}, isChanged || mustRegister
}

// synchronizeClock sets the offset from r, and clears r if it has expired. It reports
// whether r.Lead has changed.
func (rc *recordClient) synchronizeClock(r *Record) (mustWrite bool) {
	localTime := rc.clock()
	if !rc.hasOffset {
		rc.hasOffset, rc.offset = true, r.Lead
		// A faster clock wrote the record. Store the difference, or each short-lived
		// process would start at r.Clock, and no cooldown would end.
		if r.Clock-localTime-r.Lead > maxClockSkew {
			r.Lead, mustWrite = r.Clock-localTime, true
		}
	}
	rc.offset = max(rc.offset, r.Clock-localTime)
	if r.Expires <= localTime+rc.offset {
		*r = Record{}
	}
	return mustWrite
}

// resolveUnconfirmedWrite determines whether the unconfirmed write was applied, so
// that its counts are neither lost nor sent twice.
func (rc *recordClient) resolveUnconfirmedWrite(ctx context.Context, data []byte, r *Record) error {
	w := rc.unconfirmed
	if w == nil {
		return nil
	}
	if bytes.Equal(data, w.old) {
		// It may still be applied. Resending the same bytes is idempotent.
		err := rc.compareAndSwap(ctx, w)
		if err != nil {
			return err
		}
		rc.base = w.local
		return errConflict
	}
	// If later writes have evicted it from r.Writes, a lost batch is better than a
	// duplicated one. A transition is safe to resend.
	isEvictedFromWrites := len(r.Writes) == maxWrites && r.Seq >= w.seq+maxWrites && !slices.Contains(r.Writes, rc.lastWriteID)
	if slices.Contains(r.Writes, w.id) || w.hasFailed && isEvictedFromWrites && w.local.Epoch == rc.base.Epoch {
		rc.base, rc.lastWriteID = w.local, w.id
	}
	rc.unconfirmed = nil
	return nil
}

func (rc *recordClient) writeRecord(ctx context.Context, old []byte, r *Record, result *snapshot, now circuit.Time) error {
	w := &write{old: old, id: rand.Uint32(), seq: r.Seq + 1, local: result.base.Clone()}
	r.storeState(&result.shared, result.reservation)
	others := slices.DeleteFunc(r.Writes, func(id uint32) bool { return id == rc.lastWriteID })
	r.Seq, r.Writes = w.seq, append([]uint32{w.id}, others[:min(len(others), maxWrites-1)]...)
	r.Clock, r.Expires = now, circuit.Add(max(now, r.Until), rc.config.ForgetAfter)
	w.ttl = r.Expires - now
	data, err := r.Encode()
	if err != nil {
		return err
	}
	w.data = data
	return rc.compareAndSwap(ctx, w)
}

// compareAndSwap sends w. Even a conflict leaves it unconfirmed, since the conflict
// may be with an earlier transmission of w.
func (rc *recordClient) compareAndSwap(ctx context.Context, w *write) error {
	rc.unconfirmed = w
	swapped, err := rc.store.CompareAndSwap(ctx, rc.key, w.old, w.data, w.ttl)
	switch {
	case err != nil && (w.hasFailed || ctx.Err() != nil):
		w.hasFailed = true
		return fmt.Errorf("writing the record: %w", err)
	case err != nil:
		// Read again now, while the record still lists the write.
		w.hasFailed = true
		return errConflict
	case !swapped:
		return errConflict
	}
	rc.unconfirmed, rc.lastWriteID = nil, w.id
	return nil
}

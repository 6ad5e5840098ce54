package resume

import (
	"cmp"
	"compress/flate"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A body with no length and no validator may be a feed, whose earlier bytes never
// come again. These limit the attempt to refetch them.
const (
	maxFeedPrefix        = 4 << 20
	defaultFeedTimeLimit = 20 * time.Second // if Config.TimeLimit is 0
)

func (b *body) exceedsFeedLimit() bool { return b.version.mayBeFeed && b.offset > maxFeedPrefix }

// resume makes one attempt to replace the current segment, which has no more bytes.
// It ends the body if no further attempt may follow.
func (b *body) resume() {
	b.current.abort()
	ctx := b.newResumeContext()
	if b.readErr != nil { // the rest of a short 206 is requested at once
		if ctx.Err() != nil && !b.isResuming {
			b.finish(b.readErr) // the caller has interrupted an ordinary Read
			return
		}
		if err := b.waitToRefetch(ctx, b.recordFailure()); err != nil {
			b.fail(err)
			return
		}
	}

	err := b.refetch(ctx)
	if err == nil {
		err = b.skipDelivered(ctx)
		if err != nil && ctx.Err() == nil {
			b.handleError(err)
			return
		}
	}
	switch {
	case ctx.Err() != nil:
		b.fail(context.Cause(ctx))
	case err != nil:
		b.fail(err)
	default:
		b.needsRefetch = false
	}
}

// newResumeContext returns a context for one delay and refetch, which Close cancels.
func (b *body) newResumeContext() context.Context {
	ctx, cancel := context.WithCancelCause(b.request.Context())
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cancelResume != nil {
		b.cancelResume(nil)
	}
	b.cancelResume = cancel
	if b.isClosed {
		cancel(http.ErrBodyReadAfterClose)
	}
	return ctx
}

// recordFailure counts readErr, and restarts the limits if the body has made progress.
func (b *body) recordFailure() Failure {
	hasProgress := b.offset > b.failureOffset
	if hasProgress || b.originalErr == nil {
		b.originalErr, b.failureOffset, b.isResuming = b.readErr, b.offset, true
		if b.version.hasStrongETag {
			b.failureCount = 0
		}
		if !b.version.mayBeFeed {
			b.limitStart = clock.Now()
		} else if stall, ok := errors.AsType[stallError](b.readErr); ok {
			b.limitStart += stall.timeout // or a long StallTimeout would rule out every refetch
		}
	}
	b.failureCount++
	return Failure{Err: b.readErr, Count: b.failureCount, IsAfterProgress: hasProgress && b.refetchCount > 0}
}

// waitToRefetch blocks until the next refetch may start, or returns the reason to make none.
func (b *body) waitToRefetch(ctx context.Context, failure Failure) error {
	failure.MaxWait = b.computeRemainingTime()
	if deadline, ok := ctx.Deadline(); ok {
		failure.MaxWait = min(failure.MaxWait, time.Until(deadline))
	}
	switch {
	case b.exceedsFeedLimit():
		return fmt.Errorf("response has no length and no validator, and more than %d bytes were read", maxFeedPrefix)
	case failure.MaxWait <= 0:
		return errTimeLimit
	default:
		return b.config.Wait(ctx, failure)
	}
}

func (b *body) computeRemainingTime() time.Duration {
	limit := b.config.TimeLimit
	if limit == 0 && b.version.mayBeFeed {
		limit = defaultFeedTimeLimit
	}
	if limit == 0 {
		return clock.Forever
	}
	return max(limit, 0) - (clock.Now() - b.limitStart)
}

// isContentError reports whether err rejects the bytes themselves, so that a refetch
// can't help.
func isContentError(err error) bool {
	_, isCorrupt := errors.AsType[flate.CorruptInputError](err)
	_, isTooLarge := errors.AsType[*http.MaxBytesError](err)
	return isCorrupt || isTooLarge || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader)
}

// refetch makes current a segment that covers the offset. It requests the rest of the
// body if it can. If the response to that proves nothing, it repeats the caller's request.
func (b *body) refetch(ctx context.Context) error {
	if b.version.supportsRange {
		s, err := b.fetchSegment(ctx, b.version.newRangeHeader(b.request.Header, b.offset))
		if err != nil {
			return err
		}
		isProven, err := b.version.locateRange(s, b.offset)
		if isProven || err != nil {
			return err
		}
	}
	s, err := b.fetchSegment(ctx, b.request.Header)
	if err != nil {
		return err
	}
	return b.version.locateRepeat(s)
}

// fetchSegment sends the caller's request with header, and makes its response current.
func (b *body) fetchSegment(ctx context.Context, header http.Header) (*segment, error) {
	b.current.abort()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	req := b.request.WithContext(ctx)
	req.Header = header
	b.refetchCount++
	timeout, start := b.first.stall.timeout, clock.Now()
	if b.version.mayBeFeed {
		timeout = min(cmp.Or(timeout, clock.Forever), max(b.computeRemainingTime(), 1))
	}
	resp, err := b.config.Fetch(req, timeout) //nolint:bodyclose // the segment closes it
	if b.version.mayBeFeed {
		b.limitStart += clock.Now() - start // Fetch has its own limits, and may wait in a queue
	}
	if err != nil {
		cancel(nil)
		return nil, err
	}
	s := &segment{isCloseDelimited: isCloseDelimited(resp)}
	s.open(resp, cancel, max(b.first.stall.timeout, resolveStallTimeout(b.config.StallTimeout, isFinite(resp))))
	b.mu.Lock()
	defer b.mu.Unlock()
	b.current = s
	if b.isClosed {
		return nil, http.ErrBodyReadAfterClose
	}
	return s, nil
}

// skipDelivered reads the current segment up to the offset. If the segment holds all
// the delivered bytes, their hash must match.
func (b *body) skipDelivered(ctx context.Context) error {
	s := b.current
	defer context.AfterFunc(ctx, s.abort)()
	if b.version.mayBeFeed {
		cancel := b.cancelResume
		defer time.AfterFunc(b.computeRemainingTime(), func() { cancel(errTimeLimit) }).Stop()
	}
	if s.start > 0 {
		return s.copyBytes(io.Discard, b.offset-s.start)
	}
	if err := s.copyBytes(io.Discard, -s.start); err != nil {
		return err
	}
	var hash maphash.Hash
	hash.SetSeed(b.prefixHash.Seed())
	if err := s.copyBytes(&hash, b.offset); err != nil {
		return err
	}
	if hash.Sum64() != b.prefixHash.Sum64() {
		return newMismatchError("response differs from the %d bytes already read", b.offset)
	}
	return nil
}

package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// newConstantOp returns an op that gives value and err at once.
func newConstantOp(value int, err error) retry.Op[int] {
	return func(context.Context) (int, error) { return value, err }
}

// newUnreachableOp returns an op that fails the test if it is called.
func newUnreachableOp(t *testing.T) retry.Op[int] {
	return func(context.Context) (int, error) {
		t.Error("an op was called that should not have been")
		return 0, nil
	}
}

// newRejectedOp returns an op behind a breaker that is open for the cooldown.
func newRejectedOp(t *testing.T, cooldown time.Duration) retry.Op[int] {
	b := &retry.Breaker{Trip: retry.Consecutive(1), Cooldown: retry.Constant(cooldown)}
	callBreakerTimes(b, 1, errBoom)
	return retry.Guard(b, newUnreachableOp(t))
}

func TestFailover_OrderAndErrors(t *testing.T) {
	runInBubble(t, "the first success is returned", func(t *testing.T) {
		n, err := retry.Failover(newConstantOp(1, errBoom), newRejectedOp(t, sec), newConstantOp(3, nil), newUnreachableOp(t))(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 3, n)
	})
	runInBubble(t, "it stops at Permanent", func(t *testing.T) {
		n, err := retry.Failover(newConstantOp(1, errBoom), newConstantOp(2, retry.Permanent(io.EOF)), newUnreachableOp(t))(t.Context())
		assert.True(t, retry.IsPermanent(err))
		assert.Equal(t, 2, n)
	})
	runInBubble(t, "if all are rejected, it is the rejection with the shortest cooldown", func(t *testing.T) {
		_, err := retry.Failover(newRejectedOp(t, 9*sec), newRejectedOp(t, 2*sec), newRejectedOp(t, 5*sec))(t.Context())
		var open *retry.OpenError
		require.ErrorAs(t, err, &open)
		assert.Equal(t, 2*sec, open.RetryAfter())
	})
	runInBubble(t, "real failures are all kept, and rejections left out", func(t *testing.T) {
		n, err := retry.Failover(newConstantOp(1, errBoom), newConstantOp(2, io.EOF), newRejectedOp(t, sec))(t.Context())
		require.EqualError(t, err, "failover op 1: boom; failover op 2: EOF")
		require.ErrorIs(t, err, errBoom)
		require.ErrorIs(t, err, io.EOF)
		require.NotErrorIs(t, err, retry.ErrOpen)
		assert.Equal(t, 2, n)
	})
	runInBubble(t, "a loop that failed and was then rejected really failed", func(t *testing.T) {
		b := &retry.Breaker{Trip: retry.Consecutive(1)}
		loop := retry.With(retry.Steps(ms), retry.Guard(b, newConstantOp(1, errBoom)))
		_, err := retry.Failover(loop, newRejectedOp(t, sec))(t.Context())
		require.ErrorIs(t, err, errBoom)
		require.NotErrorIs(t, err, retry.ErrOpen)
	})
	runInBubble(t, "it stops when the context ends", func(t *testing.T) {
		_, err := retry.Failover(newOpFromSpecs(attemptSpec{2 * sec, errBoom}), newUnreachableOp(t))(newTimeoutContext(t, sec))
		require.ErrorIs(t, err, errBoom)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = retry.Failover(newUnreachableOp(t))(newTimeoutContext(t, 0))
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
	runInBubble(t, "the readers that it drops are closed", func(t *testing.T) {
		op, streams := newStreamOp(attemptSpec{0, errBoom}, attemptSpec{0, errBoom}, attemptSpec{0, nil})
		_, err := retry.Failover(op, op, op)(t.Context())
		require.NoError(t, err)
		for i, expected := range []int32{1, 1, 0} {
			assert.Equal(t, expected, streams[i].closes.Load())
		}
	})
}

func TestFailover_PanicsOnMissingOps(t *testing.T) {
	assert.Contains(t, capturePanic(func() { retry.Failover[int]() }), "at least one op")
	assert.Contains(t, capturePanic(func() { retry.Failover(newConstantOp(1, nil), nil) }), "must be a function")
}

// A callRecorder makes replicas that record when they are called, and then hang.
type callRecorder struct {
	mu    sync.Mutex
	order string
}

func (r *callRecorder) newReplica(name string) retry.Op[int] {
	return func(ctx context.Context) (int, error) {
		r.mu.Lock()
		r.order += name
		r.mu.Unlock()
		<-ctx.Done()
		return 0, ctx.Err()
	}
}

func (r *callRecorder) recordOrder(t *testing.T, op retry.Op[int]) string {
	t.Helper()
	_, err := op(newTimeoutContext(t, time.Minute))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.order
}

func TestFailover_ShiftsUnderHedge(t *testing.T) {
	fiveAttempts := retry.Constant(sec).Limit(4)
	runInBubble(t, "each hedged attempt starts one op later, and wraps around", func(t *testing.T) {
		var r callRecorder
		op := retry.Failover(r.newReplica("a"), r.newReplica("b"), r.newReplica("c"))
		assert.Equal(t, "abcab", r.recordOrder(t, retry.Hedge(fiveAttempts, op, nil)))
	})
	runInBubble(t, "hedged attempts reach every op of nested Failovers", func(t *testing.T) {
		var r callRecorder
		op := retry.Failover(retry.Failover(r.newReplica("a"), r.newReplica("b")), retry.Failover(r.newReplica("x"), r.newReplica("y")))
		assert.Equal(t, "axbya", r.recordOrder(t, retry.Hedge(fiveAttempts, op, nil)))
	})
	runInBubble(t, "a hedged attempt that starts at the last op continues with the first", func(t *testing.T) {
		op := retry.Failover(newOpFromSpecs(attemptSpec{time.Minute, nil}, attemptSpec{ms, nil}), newConstantOp(0, errBoom))
		n, err := retry.Hedge(retry.Steps(sec), op, nil)(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 2, n)
		time.Sleep(time.Minute)
	})
	runInBubble(t, "no call fails with a failing, a slow and a healthy replica", func(t *testing.T) {
		newDelayedReplica := func(latency time.Duration, err error) retry.Op[int] {
			return retry.Guard(new(retry.Breaker), func(ctx context.Context) (int, error) {
				select {
				case <-time.After(latency):
					return 0, err
				case <-ctx.Done():
					return 0, ctx.Err()
				}
			})
		}
		replicas := retry.Failover(newDelayedReplica(ms, errors.New("refused")), newDelayedReplica(time.Minute, nil), newDelayedReplica(10*ms, nil))
		op := retry.Hedge(retry.Steps(50*ms, 50*ms), replicas, nil)
		for range 300 {
			_, err := op(newTimeoutContext(t, sec))
			require.NoError(t, err)
		}
	})
}

func TestFallback_ReceivesTheError(t *testing.T) {
	op := retry.Fallback(newFakeOp(nil, errBoom).op, func(_ context.Context, err error) (int, error) {
		assert.Same(t, errBoom, err)
		return -1, nil
	})
	for _, expected := range []int{1, -1} {
		n, err := op(t.Context())
		require.NoError(t, err)
		assert.Equal(t, expected, n)
	}
}

func TestFailover_NextAttemptStartsAfterTheOpThatTimedOut(t *testing.T) {
	p := retry.Policy{Schedule: retry.Constant(0).Limit(3), AttemptTimeout: sec}
	runInBubble(t, "past ops that fail at once", func(t *testing.T) {
		var r callRecorder
		n, err := retry.Do(t.Context(), p, retry.Failover(newConstantOp(1, errBoom), r.newReplica("a"), r.newReplica("b"), newConstantOp(4, nil)))
		require.NoError(t, err)
		assert.Equal(t, 4, n)
		assert.Equal(t, "ab", r.order)
	})
	runInBubble(t, "nested, wrapped, and built for each attempt", func(t *testing.T) {
		var r callRecorder
		_, err := retry.Do(t.Context(), p, func(ctx context.Context) (int, error) {
			n, err := retry.Failover(retry.Failover(r.newReplica("a"), r.newReplica("b")), r.newReplica("c"))(ctx)
			return n, fmt.Errorf("reading: %w", err)
		})
		requireGaveUp(t, err, retry.ErrExhausted, 4)
		assert.Equal(t, "acbc", r.order)
	})
}

package retry_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestPacer_DelaysAndLimits(t *testing.T) {
	doubling := retry.Exponential(2).From(sec).Cap(8 * sec).Limit(5)
	for name, c := range map[string]struct {
		work     time.Duration
		expected []time.Duration
	}{
		"its own waits don't count as idle time": {0, toDurations(0, 1, 2, 4, 8, 8)},
		"time at work counts toward the delay":   {3 * sec, toDurations(0, 0, 0, 1, 5, 5)},
	} {
		runInBubble(t, name, func(t *testing.T) {
			p := retry.Pacer{Schedule: doubling}
			var actual []time.Duration
			for n, d := range p.Delays() {
				actual = append(actual, d)
				assert.Equal(t, len(actual), n)
				time.Sleep(d + c.work)
			}
			assert.Equal(t, c.expected, actual)
			assert.Equal(t, 6, p.Count())
			require.ErrorIs(t, p.Wait(t.Context()), retry.ErrExhausted)
			p.Reset()
			time.Sleep(sec)
			d, ok := p.Next()
			assert.True(t, ok)
			assert.Zero(t, d)
		})
	}
	runInBubble(t, "steps don't queue", func(t *testing.T) {
		p, start := retry.Pacer{Schedule: retry.Constant(sec)}, time.Now()
		var wg sync.WaitGroup
		for range 50 {
			wg.Go(func() { assert.NoError(t, p.Wait(t.Context())) })
		}
		wg.Wait()
		assert.Equal(t, sec, time.Since(start))
		assert.Equal(t, 50, p.Count())
	})
	runInBubble(t, "a finished context ends the wait and takes no step", func(t *testing.T) {
		p, ctx := retry.Pacer{Schedule: retry.Constant(time.Hour)}, newTimeoutContext(t, sec)
		require.NoError(t, p.Wait(ctx))
		require.ErrorIs(t, p.Wait(ctx), context.DeadlineExceeded)
		require.ErrorIs(t, p.Wait(ctx), context.DeadlineExceeded)
		assert.Equal(t, 2, p.Count())
	})
}

package retry_test

import (
	"bytes"
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestEvents_SequenceAndLog(t *testing.T) {
	runInBubble(t, "of a run", func(t *testing.T) {
		var j eventRecorder
		p := retry.Policy{Name: "db", Schedule: retry.Steps(sec), OnEvent: j.hook}
		_, _ = retry.Do(t.Context(), p, newFakeOp(nil).op)
		_, _ = retry.Do(t.Context(), p, newFakeOp(errBoom, nil).op)
		_, err := retry.Do(t.Context(), p, newFakeOp(errBoom).op)
		retrying := retry.Event{Kind: retry.Retrying, Name: "db", Attempt: 1, Delay: sec, Err: errBoom}
		started := retry.Event{Kind: retry.RetryStarted, Name: "db", Attempt: 1, Delay: sec, Elapsed: sec, Err: errBoom}
		assert.Equal(t, []retry.Event{
			retrying, started, {Kind: retry.Recovered, Name: "db", Attempt: 2, Elapsed: sec, Err: errBoom},
			retrying, started, {Kind: retry.GaveUp, Name: "db", Attempt: 2, Elapsed: sec, Err: err},
		}, j.events)
	})
	runInBubble(t, "in a log", func(t *testing.T) {
		var out bytes.Buffer
		hook := retry.Log(slog.New(slog.NewTextHandler(&out, nil)))
		b := &retry.Breaker{Name: "db", Trip: retry.Consecutive(1), Cooldown: retry.Steps(sec), OnEvent: hook}
		_, _ = retry.Do(t.Context(), retry.Policy{Name: "a\nb", Schedule: retry.Steps(ms), OnEvent: hook}, retry.Guard(b, newFakeOp(errBoom).op))
		assert.Contains(t, out.String(), `level=WARN msg="retry: state changed" name=db from=closed to=open delay=1s error=boom`)
		assert.Contains(t, out.String(), `level=INFO msg="retry: retrying" name="a\nb" attempt=1 elapsed=1ms delay=1ms error=boom`)
		assert.Contains(t, out.String(), `level=WARN msg="retry: gave up"`)
		assert.NotContains(t, out.String(), "rejected")
	})
}

func TestRetryStarted_CountsOnlyRetriesThatAreSent(t *testing.T) {
	for name, p := range map[string]retry.Policy{
		"a budget":  {Budget: new(retry.Budget)},
		"a breaker": {Breaker: &retry.Breaker{Trip: retry.Consecutive(20)}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			var attempts, firstAttempts atomic.Int32
			var calls sync.WaitGroup
			p.OnEvent = events.hook
			for range 500 {
				ctx := newTimeoutContext(t, 2*sec)
				calls.Go(func() {
					countFirst := sync.OnceFunc(func() { firstAttempts.Add(1) })
					_ = retry.Run(ctx, p, func(context.Context) error { countFirst(); attempts.Add(1); return errBoom })
				})
				time.Sleep(5 * ms)
			}
			calls.Wait()
			sent := int(attempts.Load() - firstAttempts.Load())
			assert.Len(t, events.filterByKind(retry.RetryStarted), sent)
			assert.Greater(t, len(events.filterByKind(retry.Retrying)), sent)
		})
	}
}

func TestRetryStarted_IsNotRepeatedWhileAGuardRejects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		rejection := newRejection(sec)
		work := newFakeOp(errBoom, rejection, rejection, rejection, errBoom, nil)
		_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Constant(sec), OnEvent: events.hook}, work.op)
		require.NoError(t, err)
		assert.Len(t, events.filterByKind(retry.RetryStarted), 2)
	})
}

func TestLog_WarnsOnlyOfUnexpectedErrors(t *testing.T) {
	open := new(retry.Breaker)
	open.SetMode(retry.ForceOpen)
	for name, c := range map[string]struct {
		policy     retry.Policy
		isCanceled bool
		warnings   int
	}{
		"exhausted":      {warnings: 1},
		"declined by If": {policy: retry.Policy{If: func(error) bool { return false }}},
		"canceled":       {isCanceled: true},
		"rejected":       {policy: retry.Policy{Breaker: open}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var out bytes.Buffer
			c.policy.OnEvent = retry.Log(slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelDebug})))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_ = retry.Run(ctx, c.policy, func(context.Context) error {
				if c.isCanceled {
					cancel()
				}
				return errBoom
			})
			assert.Contains(t, out.String(), "retry: gave up")
			assert.Equal(t, c.warnings, strings.Count(out.String(), "level=WARN"))
		})
	}
}

package recipes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

var errUnavailable = errors.New("down")

// A fakeMessage records its outcome.
type fakeMessage struct {
	number  int
	outcome string
	delay   time.Duration
}

func (d *fakeMessage) DeliveryCount() int     { return d.number }
func (d *fakeMessage) Ack() error             { return d.recordOutcome("ack", 0) }
func (d *fakeMessage) DeadLetter(error) error { return d.recordOutcome("dead letter", 0) }

func (d *fakeMessage) Redeliver(after time.Duration) error {
	return d.recordOutcome("redeliver", after)
}

func (d *fakeMessage) recordOutcome(outcome string, delay time.Duration) error {
	d.outcome, d.delay = outcome, delay
	return nil
}

func TestConsumeMessage_Outcomes(t *testing.T) {
	for name, test := range map[string]struct {
		number   int
		err      error
		outcome  string
		minDelay time.Duration
	}{
		"a success":          {1, nil, "ack", 0},
		"a third failure":    {3, errUnavailable, "redeliver", 12 * time.Second},
		"a ninth failure":    {9, errUnavailable, "dead letter", 0},
		"a permanent error":  {1, retry.Permanent(errUnavailable), "dead letter", 0},
		"an open breaker":    {1, retry.ErrOpen, "redeliver", 800 * time.Millisecond},
		"a long Retry-After": {1, retry.After(5*time.Minute, errUnavailable), "redeliver", 5 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			m := &fakeMessage{number: test.number}
			require.NoError(t, consumeMessage(t.Context(), new(retry.Breaker), m, func(context.Context) error { return test.err }))
			assert.Equal(t, test.outcome, m.outcome)
			assert.GreaterOrEqual(t, m.delay, test.minDelay)
		})
	}
}

func TestConsumeMessage_OpenBreakerOnlyDelays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var breaker retry.Breaker
		failMessage := func(context.Context) error { return errUnavailable }
		for range 100 {
			require.NoError(t, consumeMessage(t.Context(), &breaker, &fakeMessage{number: 1}, failMessage))
		}
		m := &fakeMessage{number: 9}
		require.NoError(t, consumeMessage(t.Context(), &breaker, m, failMessage))
		assert.Equal(t, "redeliver", m.outcome)
	})
}

func TestConsumeMessage_ShutdownRedelivers(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	m := &fakeMessage{number: 9}
	require.NoError(t, consumeMessage(ctx, new(retry.Breaker), m, context.Cause))
	assert.Equal(t, "redeliver", m.outcome)
}

func TestSendAll_ProgressRestartsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		items := []rune("more items than the schedule has retries")
		var stored []rune
		callCount := 0
		unprocessed, err := sendAll(t.Context(), items, func(_ context.Context, batch []rune) ([]rune, error) {
			callCount++
			if callCount%3 == 0 {
				return nil, errUnavailable
			}
			stored = append(stored, batch[0])
			return batch[1:], nil
		})
		require.NoError(t, err)
		assert.Empty(t, unprocessed)
		assert.Equal(t, items, stored)
	})
}

func TestSendAll_ReturnsUnprocessedItems(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unprocessed, err := sendAll(t.Context(), []int{1, 2, 3}, func(context.Context, []int) ([]int, error) { return []int{2}, nil })
		require.ErrorIs(t, err, retry.ErrExhausted)
		assert.Equal(t, []int{2}, unprocessed)
	})
}

func TestReplicaSet_AvoidsUnhealthyHosts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		callCount := map[string]int{}
		r := &replicaSet{getValue: func(ctx context.Context, host, key string) ([]byte, error) {
			callCount[host]++
			switch host {
			case "down":
				return nil, errUnavailable
			case "hung":
				<-ctx.Done()
				return nil, ctx.Err()
			default:
				return []byte(key), nil
			}
		}}
		r.hosts.SetEndpoints("down", "hung", "up")
		for i := range 300 {
			value, err := r.readValue(t.Context(), fmt.Sprint(i))
			require.NoError(t, err)
			require.Equal(t, fmt.Sprint(i), string(value))
		}
		assert.Less(t, callCount["down"], 20)
		assert.Less(t, callCount["hung"], 20)
	})
}

func TestReplicaSet_MissingKeyIsNotRetried(t *testing.T) {
	callCount := 0
	r := &replicaSet{getValue: func(context.Context, string, string) ([]byte, error) {
		callCount++
		return nil, fs.ErrNotExist
	}}
	r.hosts.SetEndpoints("a", "b")
	for range 50 {
		_, err := r.readValue(t.Context(), "key")
		require.ErrorIs(t, err, fs.ErrNotExist)
	}
	assert.Equal(t, 50, callCount)
}

func TestRunNumbered_StartsAtOne(t *testing.T) {
	var numbers []int
	err := runNumbered(t.Context(), retry.Policy{Schedule: retry.Constant(0).Limit(2)}, func(_ context.Context, attempt int) error {
		numbers = append(numbers, attempt)
		return errUnavailable
	})
	require.ErrorIs(t, err, errUnavailable)
	assert.Equal(t, []int{1, 2, 3}, numbers)
}

func TestRunWithQuota_DelaysOnlyQuotaErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := []error{errUnavailable, errQuota, errQuota, errUnavailable, nil}
		var times []time.Time
		require.NoError(t, runWithQuota(t.Context(), func(context.Context) error {
			times = append(times, time.Now())
			return results[len(times)-1]
		}))
		for i, expected := range []float64{0.1, 10.5, 21, 0.8} {
			assert.InEpsilon(t, expected, times[i+1].Sub(times[i]).Seconds(), 0.21)
		}
	})
}

func TestWaitUntilReady_StopsWhenReadyOrOnError(t *testing.T) {
	for _, expected := range []error{nil, errUnavailable} {
		synctest.Test(t, func(t *testing.T) {
			pollCount := 0
			err := waitUntilReady(t.Context(), func(context.Context) (string, error) {
				pollCount++
				if pollCount < 100 {
					return "pending", nil
				}
				return "ready", expected
			})
			assert.Equal(t, expected, err)
			assert.Equal(t, 100, pollCount)
		})
	}
}

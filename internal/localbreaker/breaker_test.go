package localbreaker_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/circuit"
	"github.com/retry/retry/internal/localbreaker"
)

var errBoom = errors.New("boom")

// newBreaker returns a breaker that opens for a second after two failures in window.
func newBreaker(ctx context.Context, window circuit.Window, onChange localbreaker.OnChange) *localbreaker.Breaker {
	b := new(localbreaker.Breaker)
	b.Update(ctx, func(c *localbreaker.Core) {
		c.Configure(circuit.Config{
			Rules: []circuit.Rule{{MinFailures: 2, Window: window}}, Probes: 1, MaxLeases: 1, ProbeTimeout: time.Minute,
			Cooldown: func(int) time.Duration { return time.Second },
		}, onChange)
	})
	return b
}

func reportOutcomes(t *testing.T, b *localbreaker.Breaker, outcomes ...localbreaker.Outcome) {
	t.Helper()
	for _, outcome := range outcomes {
		ticket, rejection := b.Admit(t.Context())
		require.Nil(t, rejection)
		b.Report(t.Context(), ticket, outcome, errBoom, 0)
	}
}

func readCounts(t *testing.T, b *localbreaker.Breaker) (total circuit.Count) {
	t.Helper()
	b.Update(t.Context(), func(c *localbreaker.Core) { total = c.Circuit.Counters[0].Total() })
	return total
}

func TestBreaker_FastPathTakesNoLock(t *testing.T) {
	for _, window := range []circuit.Window{{}, {Span: time.Hour, Fixed: true}, {Last: 10}} {
		b := newBreaker(t.Context(), window, nil)
		reportOutcomes(t, b, localbreaker.Success)
		// These would deadlock if they took it.
		b.Update(t.Context(), func(*localbreaker.Core) { reportOutcomes(t, b, localbreaker.Success, localbreaker.Success) })
		assert.Equal(t, window != circuit.Window{}, readCounts(t, b).Calls == 3)

		b.Update(t.Context(), func(c *localbreaker.Core) { c.Circuit.OpenFor(c.Now(), time.Hour) })
		b.Update(t.Context(), func(*localbreaker.Core) {
			_, rejection := b.Admit(t.Context())
			assert.Equal(t, localbreaker.Manual, rejection.Reason)
		})
	}
}

func TestBreaker_RejectionHasReason(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(t.Context(), circuit.Window{}, nil)
		getRejection := func() *localbreaker.Rejection {
			_, r := b.Admit(t.Context())
			return r
		}
		reportOutcomes(t, b, localbreaker.Failure, localbreaker.Failure)
		assert.Equal(t, &localbreaker.Rejection{Reason: localbreaker.Tripped, Until: time.Now().Add(time.Second), Cause: errBoom}, getRejection())
		time.Sleep(time.Second)
		probe, _ := b.Admit(t.Context())
		assert.Equal(t, &localbreaker.Rejection{Reason: localbreaker.Probing, Cause: errBoom}, getRejection())
		b.Report(t.Context(), probe, localbreaker.Failure, errBoom, 0)
		assert.Equal(t, localbreaker.ProbeFailed, getRejection().Reason)
		b.Update(t.Context(), func(c *localbreaker.Core) { c.SetMode(localbreaker.ForceOpen) })
		assert.Equal(t, &localbreaker.Rejection{Reason: localbreaker.Forced}, getRejection())
	})
}

func TestBreaker_TransitionInvalidatesTicket(t *testing.T) {
	for name, change := range map[string]func(*localbreaker.Core){
		"of mode":  func(c *localbreaker.Core) { c.SetMode(localbreaker.ObserveOnly) },
		"by Reset": (*localbreaker.Core).Reset,
		"of state": func(c *localbreaker.Core) { c.Circuit.OpenFor(c.Now(), 0) },
	} {
		b := newBreaker(t.Context(), circuit.Window{}, nil)
		ticket, _ := b.Admit(t.Context())
		require.True(t, b.IsCurrent(ticket))
		b.Update(t.Context(), change)
		assert.False(t, b.IsCurrent(ticket), name)
		b.Report(t.Context(), ticket, localbreaker.Failure, errBoom, 0)
		assert.Zero(t, readCounts(t, b), name)
	}
}

func TestBreaker_DeliversEventsInOrderFromHook(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events []string
		names := map[localbreaker.State]string{localbreaker.Closed: "closed", localbreaker.Open: "open"}
		var b *localbreaker.Breaker
		b = newBreaker(t.Context(), circuit.Window{}, func(ctx context.Context, from, to localbreaker.State, cooldown time.Duration, cause error) {
			b.Update(ctx, (*localbreaker.Core).Reset)
			events = append(events, fmt.Sprint(names[from], " to ", names[to], " ", cooldown, " ", cause))
		})
		b.Apply(t.Context(), func(c *localbreaker.Core) { c.Post(func() { events = append(events, "posted") }) })
		require.Empty(t, events)
		reportOutcomes(t, b, localbreaker.Failure, localbreaker.Failure)
		assert.Equal(t, []string{"posted", "closed to open 1s boom", "open to closed 0s <nil>"}, events)
	})
}

package retryclient_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

type fakeSend struct {
	latency time.Duration
	outcome retryclient.Outcome
}

// runHedged makes one hedged call whose nth send has the value n, from 1.
func (c *testClient) runHedged(t *testing.T, discarded chan<- int, sends ...fakeSend) (winner int, err error) {
	t.Helper()
	call := c.newCall(t, retryclient.Idempotent)
	require.True(t, call.CanHedge())
	send := func(context.Context) (int, retryclient.Outcome) {
		n := call.NextAttempt()
		time.Sleep(sends[n-1].latency)
		return n, sends[n-1].outcome
	}
	err = call.Run(t.Context(), func(ctx context.Context) (o retryclient.Outcome) {
		winner, o = call.Hedge(ctx, send, func(n int) { discarded <- n })
		return o
	})
	return winner, err
}

func TestHedge_ReturnsOneResultAndDiscardsTheOther(t *testing.T) {
	var (
		lost       = newFailure(retryclient.NoResponse)
		conflict   = retryclient.Outcome{Err: errService, Delivery: retryclient.Declined, Conflict: true}
		conclusive = retryclient.Outcome{Err: errService, Delivery: retryclient.Declined, Conclusive: true}
	)
	for name, c := range map[string]struct {
		first, second retryclient.Outcome
		winner, wins  int
		isUnknown     bool
	}{
		"the hedged attempt succeeds":     {winner: 2, wins: 1},
		"a conflict waits for the first":  {second: conflict, winner: 1},
		"a conclusive error wins":         {second: conclusive, winner: 2, wins: 1, isUnknown: true},
		"a response outranks no response": {first: lost, second: conflict, winner: 2, isUnknown: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := newTestClient(retryclient.Config{Policy: retry.Policy{Schedule: retry.Steps(), Client: retry.ClientPolicy{Hedge: 1}}})
				discarded := make(chan int, 1)
				_, err := client.runHedged(t, discarded, fakeSend{latency: time.Millisecond})
				require.NoError(t, err)

				winner, err := client.runHedged(t, discarded, fakeSend{time.Second, c.first}, fakeSend{time.Millisecond, c.second})
				assert.Equal(t, c.winner, winner)
				assert.Equal(t, 3-c.winner, <-discarded)
				if c.isUnknown {
					require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
				} else {
					require.NoError(t, err)
				}
				assert.Equal(t, 1, client.countEvents(retry.Hedged))
				assert.Equal(t, c.wins, client.countEvents(retry.HedgeWon))
			})
		})
	}
}

func TestCanHedge_NeedsAShareAndAnIdempotentRequest(t *testing.T) {
	client := newTestClient(retryclient.Config{Hedge: 0.05})
	assert.True(t, client.newCall(t, retryclient.ReadOnly).CanHedge())
	assert.False(t, client.newCall(t, retryclient.NotIdempotent).CanHedge())
	client.Policy.Client.Hedge = -1
	assert.False(t, client.newCall(t, retryclient.ReadOnly).CanHedge())
}

func TestHedge_SendsOnceUnlessCanHedge(t *testing.T) {
	for name, c := range map[string]struct {
		config      retryclient.Config
		idempotency retryclient.Idempotency
	}{
		"not idempotent":         {retryclient.Config{Hedge: 1}, retryclient.NotIdempotent},
		"not enabled":            {retryclient.Config{}, retryclient.ReadOnly},
		"disabled by the policy": {retryclient.Config{Hedge: 1, Policy: retry.Policy{Client: retry.ClientPolicy{Hedge: -1}}}, retryclient.ReadOnly},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := newTestClient(c.config)
				for i := range 200 {
					latency := time.Millisecond
					if i%50 == 49 {
						latency = time.Second
					}
					call := client.newCall(t, c.idempotency)
					require.NoError(t, call.Run(t.Context(), func(ctx context.Context) retryclient.Outcome {
						_, o := call.Hedge(ctx, func(context.Context) (int, retryclient.Outcome) {
							time.Sleep(latency)
							return call.NextAttempt(), retryclient.Outcome{}
						}, nil)
						return o
					}))
					require.Equal(t, 1, call.AttemptCount())
				}
				assert.Zero(t, client.countEvents(retry.Hedged))
			})
		})
	}
}

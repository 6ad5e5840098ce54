package clock_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/clock"
)

func TestSleeper_EndsAtTheEarliestOfDurationContextAndWake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sleeper clock.Sleeper
		start := clock.Now()
		wake := make(chan struct{})

		assert.False(t, sleeper.Sleep(t.Context(), time.Second, wake))
		assert.Equal(t, time.Second, clock.Now()-start)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.False(t, sleeper.Sleep(ctx, clock.Forever, nil))
		assert.Equal(t, 2*time.Second, clock.Now()-start)

		time.AfterFunc(time.Second, func() { close(wake) })
		assert.True(t, sleeper.Sleep(t.Context(), time.Hour, wake))
		assert.Equal(t, 3*time.Second, clock.Now()-start)
	})
}

package retry_test

import (
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// A listError shows its members only through Is and As, as some libraries' do.
type listError struct{ member error }

func (l listError) Error() string { return l.member.Error() }

func (l listError) Is(target error) bool { return errors.Is(l.member, target) }

func (l listError) As(target any) bool { return errors.As(l.member, target) }

func TestPermanent_StopsEveryLoop(t *testing.T) {
	permanent := retry.Permanent(errBoom)
	for name, marked := range map[string]error{
		"bare":                   permanent,
		"wrapped":                fmt.Errorf("saving: %w", permanent),
		"joined":                 errors.Join(errBoom, permanent),
		"in a list":              listError{permanent},
		"in a Retry-After delay": retry.After(sec, retry.Progress(permanent)),
	} {
		runInBubble(t, name, func(t *testing.T) {
			for _, s := range []retry.Schedule{{}, retry.Steps(), retry.Constant(sec)} {
				work := newFakeOp(marked)
				_, err := retry.Do(t.Context(), s, retry.With(s, work.op))
				assert.Equal(t, marked, err)
				assert.Len(t, work.calls, 1)
			}
		})
	}
}

func TestMarks_KeepTheErrorAndNil(t *testing.T) {
	markRetryAfter := func(err error) error { return retry.After(sec, err) }
	for _, mark := range []func(error) error{retry.Permanent, retry.Progress, markRetryAfter} {
		require.NoError(t, mark(nil))
		require.EqualError(t, mark(errBoom), "boom")
		require.ErrorIs(t, mark(errBoom), errBoom)
	}
}

type throttledError time.Duration

func (e throttledError) RetryAfter() time.Duration { return time.Duration(e) }

func TestAfter_SetsTheMinimumDelay(t *testing.T) {
	for name, c := range map[string]struct {
		err    error
		lo, hi time.Duration
	}{
		"lengthens the wait":  {retry.After(10*sec, errBoom), 10 * sec, 11 * sec},
		"never shortens it":   {retry.After(ms, errBoom), sec, sec},
		"negative":            {retry.After(-sec, errBoom), sec, sec},
		"of any type":         {fmt.Errorf("x: %w", throttledError(10*sec)), 10 * sec, 11 * sec},
		"the longest of many": {errors.Join(throttledError(2*sec), throttledError(10*sec)), 10 * sec, 11 * sec},
	} {
		runInBubble(t, name, func(t *testing.T) {
			waits := map[time.Duration]bool{}
			for range 20 {
				work := newFakeOp(c.err)
				_, err := retry.Do(t.Context(), retry.Steps(sec), work.op)
				requireGaveUp(t, err, retry.ErrExhausted, 2)
				assert.True(t, c.lo <= work.elapsed() && work.elapsed() <= c.hi, work.elapsed())
				waits[work.elapsed()] = true
			}
			assert.Equal(t, c.lo < c.hi, len(waits) > 1, "spread")
		})
	}
	runInBubble(t, "too long a Retry-After delay stops every loop at once", func(t *testing.T) {
		work := newFakeOp(retry.After(30*time.Minute, errBoom))
		_, err := retry.Do(t.Context(), retry.Schedule{}, retry.With(retry.Schedule{}, work.op))
		requireGaveUp(t, err, retry.ErrExhausted, 1)
		require.ErrorContains(t, err, "asked to wait 30m0s, more than MaxRetryAfter of 2m0s")
		assert.Equal(t, toDurations(0), work.calls)
	})
	runInBubble(t, "the random part is clamped to MaxElapsed", func(t *testing.T) {
		_, err := retry.Do(t.Context(), retry.Policy{MaxElapsed: 10 * sec}, newFakeOp(retry.After(10*sec, errBoom), nil).op)
		require.NoError(t, err)
	})
}

func TestProgress_RestartsScheduleAndMaxElapsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		work := newFakeOp(errBoom, errBoom, retry.Progress(errBoom), errBoom)
		_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Steps(sec, 2*sec), MaxElapsed: 3 * sec}, work.op)
		requireGaveUp(t, err, retry.ErrExhausted, 5)
		assert.Equal(t, toDurations(0, 1, 3, 4, 6), work.calls)
	})
}

func TestErrBudget_IsOrdinaryToAnOuterLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := retry.Do(t.Context(), retry.Constant(sec).Limit(2), newFakeOp(retry.ErrBudget).op)
		requireGaveUp(t, err, retry.ErrExhausted, 3)
	})
}

func TestProgress_AffectsOnlyTheNearestLoop(t *testing.T) {
	progress := retry.Progress(errBoom)
	for name, inner := range map[string]retry.Policy{
		"gives up":             {Schedule: retry.Steps()},
		"declines":             {If: func(error) bool { return false }},
		"runs out of its time": {Schedule: retry.Constant(time.Hour), MaxElapsed: sec},
	} {
		for _, err := range []error{progress, fmt.Errorf("watching: %w", progress), errors.Join(io.EOF, progress), listError{progress}} {
			runInBubble(t, "an inner loop that "+name, func(t *testing.T) {
				_, err := retry.Do(newTimeoutContext(t, time.Minute), retry.Constant(sec).Limit(2), retry.With(inner, newFakeOp(err).op))
				requireGaveUp(t, err, retry.ErrExhausted, 3)
				require.ErrorIs(t, err, errBoom)
			})
		}
	}
	runInBubble(t, "an op may mark an inner loop's error as its own progress", func(t *testing.T) {
		_, inner := retry.Do(t.Context(), retry.Steps(), newFakeOp(progress).op)
		_, err := retry.Do(t.Context(), retry.Steps(sec), newFakeOp(errBoom, retry.Progress(inner), errBoom).op)
		requireGaveUp(t, err, retry.ErrExhausted, 3)
	})
}

func TestProgress_NeverCausesABusyLoop(t *testing.T) {
	slow := retry.Exponential(2).From(sec)
	for _, s := range []retry.Schedule{
		retry.Steps(0).Then(slow), retry.Steps(0, 0, sec), retry.Constant(0).Limit(50).Then(slow),
		retry.Func(func(n int) time.Duration { return time.Duration(n-1) * sec }),
	} {
		for takes, expected := range map[time.Duration][]time.Duration{
			0: toDurations(0, 1, 2), 250 * ms: toDurations(0, 1, 2), time.Minute: toDurations(0, 60, 120),
		} {
			runInBubble(t, fmt.Sprint(s, " with attempts of ", takes), func(t *testing.T) {
				work := newFakeOp(retry.Progress(errBoom), retry.Progress(errBoom), nil)
				work.takes = takes
				_, err := retry.Do(t.Context(), s, work.op)
				require.NoError(t, err)
				assert.Equal(t, expected, work.calls)
			})
			runInBubble(t, fmt.Sprint("a Pacer on ", s, " with iterations of ", takes), func(t *testing.T) {
				pacer, work := retry.Pacer{Schedule: s}, newFakeOp(nil)
				work.takes = takes
				for range 3 {
					require.NoError(t, pacer.Wait(t.Context()))
					_, _ = work.op(t.Context())
					pacer.Reset()
				}
				assert.Equal(t, expected, work.calls)
			})
		}
	}
}

func TestJoinedError_IsARejectionOnlyIfEveryMemberIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		open := newRejection(time.Hour)
		for _, mixed := range []error{
			errors.Join(errBoom, open), errors.Join(open, errBoom), fmt.Errorf("both: %w, %w", open, errBoom),
			errors.Join(errors.Join(open, open), fmt.Errorf("saving: %w", errBoom)),
		} {
			work := newFakeOp(mixed)
			_, err := retry.Do(t.Context(), retry.Steps(sec, sec), work.op)
			requireGaveUp(t, err, retry.ErrExhausted, 3)
			assert.Equal(t, toDurations(0, 1, 2), work.calls)
		}
		for _, rejected := range []error{errors.Join(open, retry.ErrOpen), fmt.Errorf("saving: %w", open), listError{open}} {
			_, err := retry.Do(t.Context(), retry.Steps(sec, sec), newFakeOp(rejected).op)
			requireGaveUp(t, err, retry.ErrOpen, 0)
		}
	})
}

func TestIsPermanent_FindsWrappedMarks(t *testing.T) {
	permanent := retry.Permanent(errBoom)
	for _, err := range []error{permanent, fmt.Errorf("saving: %w", permanent), errors.Join(io.EOF, permanent), &retry.Error{Last: permanent}} {
		assert.True(t, retry.IsPermanent(err), err)
	}
	for _, err := range []error{nil, errBoom, retry.ErrOpen, retry.After(sec, errBoom)} {
		assert.False(t, retry.IsPermanent(err), err)
	}
}

// An apiError is a library's error, which has a RetryAfter method for every status.
type apiError struct{ wait time.Duration }

func (e apiError) Error() string { return "api error" }

func (e apiError) RetryAfter() time.Duration { return e.wait }

func TestRetryAfterMethod_ZeroIsNotThrottling(t *testing.T) {
	for name, c := range map[string]struct {
		err       error
		rejection bool
	}{
		"a method with no wait": {apiError{}, false},
		"a method with a wait":  {apiError{sec}, true},
		"After with no wait":    {retry.After(0, apiError{}), true},
	} {
		runInBubble(t, name, func(t *testing.T) {
			throttle := new(retry.Throttle)
			_, err := retry.Do(t.Context(), retry.Policy{Schedule: retry.Steps(), Throttle: throttle}, newFakeOp(c.err).op)
			require.Error(t, err)
			_, limiting := throttle.Rate()
			assert.Equal(t, c.rejection, limiting)
		})
	}
	runInBubble(t, "declined by If, it costs the budget nothing", func(t *testing.T) {
		p := retry.Policy{Schedule: retry.Steps(ms), Budget: new(retry.Budget), If: func(err error) bool { return errors.Is(err, errBoom) }}
		for range 100 {
			work := newFakeOp(errBoom, apiError{})
			_, err := retry.Do(t.Context(), p, work.op)
			require.Equal(t, apiError{}, err)
			require.Equal(t, ms, work.elapsed())
		}
	})
}

func TestProgress_ZeroDelaysStayZero(t *testing.T) {
	for _, s := range []retry.Schedule{retry.Constant(0), retry.Linear(0), retry.Steps(0, 0)} {
		runInBubble(t, s.String(), func(t *testing.T) {
			work := newFakeOp(retry.Progress(errBoom), retry.Progress(errBoom), nil)
			_, err := retry.Do(t.Context(), s, work.op)
			require.NoError(t, err)
			assert.Equal(t, toDurations(0, 0, 0), work.calls)
		})
	}
}

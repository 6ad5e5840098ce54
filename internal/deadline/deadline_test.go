package deadline_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/deadline"
)

// A fakeContext has a deadline and an error that needn't agree.
type fakeContext struct {
	context.Context //nolint:containedctx // it is a context

	deadline time.Time
	err      error
}

func (c fakeContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c fakeContext) Err() error                  { return c.err }

func TestPassed_ReadsDeadlineAndError(t *testing.T) {
	past, future := time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	for name, c := range map[string]struct {
		ctx                 fakeContext
		hasPassed, hasEnded bool
	}{
		"no deadline":                 {},
		"future deadline":             {ctx: fakeContext{deadline: future}},
		"canceled":                    {ctx: fakeContext{deadline: future, err: context.Canceled}, hasEnded: true},
		"past deadline, no error yet": {fakeContext{deadline: past}, true, true},
		"timed out with no deadline":  {fakeContext{err: context.DeadlineExceeded}, true, true},
	} {
		assert.Equal(t, c.hasPassed, deadline.Passed(c.ctx), name)
		assert.Equal(t, c.hasEnded, deadline.Ended(c.ctx), name)
	}
}

func TestIsTimeout_FindsWrappedTimeouts(t *testing.T) {
	for _, err := range []error{
		context.DeadlineExceeded,
		os.ErrDeadlineExceeded,
		&net.DNSError{IsTimeout: true},
		&net.DNSError{UnwrapErr: context.DeadlineExceeded}, // its own Timeout method returns false
	} {
		assert.True(t, deadline.IsTimeout(fmt.Errorf("read: %w", err)), "%#v", err)
	}
	for _, err := range []error{nil, io.EOF, context.Canceled, &net.DNSError{IsNotFound: true}} {
		assert.False(t, deadline.IsTimeout(err), "%#v", err)
	}
}

package resultctx

import (
	"context"
	"io"
	"reflect"
	"sync"
	"time"
)

// An attemptContext is the context that an op receives. Unlike a standard context,
// it has a timeout that can be stopped, and its parent does not keep it reachable.
//
// Only the op, the result and derived contexts refer to an attemptContext. The
// parent and the timer refer to its state.
type attemptContext struct{ *state }

// A state is a standard cancelable context, so package context attaches children
// to it without a goroutine, even through context.WithValue.
type state struct {
	context.Context // a child of trigger
	cancelContext   context.CancelFunc
	trigger         trigger

	linkOnce     sync.Once
	mu           sync.Mutex
	isDoneCalled bool
	link         *parentLink    // nil until Done is called, and if the parent cannot end
	pipe         *io.PipeReader // the result, until it is polled
	timer        *time.Timer
}

func newAttemptContext(parent context.Context) *attemptContext {
	s := &state{trigger: trigger{Context: parent}}
	s.Context, s.cancelContext = context.WithCancel(&s.trigger)
	return &attemptContext{s}
}

// Done links the context to its parent. Until Done is called, nothing can be
// waiting for the parent to end.
func (c *attemptContext) Done() <-chan struct{} {
	c.linkOnce.Do(func() {
		if c.Err() != nil {
			return
		}
		canParentEnd := c.trigger.Context.Done() != nil
		c.mu.Lock()
		defer c.mu.Unlock()
		if canParentEnd && c.Context.Err() == nil {
			c.link = linkToParent(c)
		}
		c.isDoneCalled = true
		c.startPipePolling()
	})
	return c.Context.Done()
}

// Err checks the parent, because the link is absent or notifies asynchronously.
func (c *attemptContext) Err() error {
	if err := c.trigger.Context.Err(); err != nil {
		c.cancelWithError(err)
	}
	return c.Context.Err()
}

// bindToResult cancels c if result cannot use it. Otherwise, if result is a reader,
// it arranges to release c after Close, which frees the derived contexts and
// context.AfterFunc callbacks that the op never stopped. result must be settable.
func (c *attemptContext) bindToResult(result reflect.Value) {
	if isEmpty(result) && !isHandle(result) || isPlainData(unwrapInterface(result).Type()) {
		c.cancel()
		return
	}
	reader, slot := findReader(result)
	if reader == nil || replaceReader(slot, wrapReader(reader, c)) {
		return
	}

	// The reader has a concrete type, so Close cannot be intercepted.
	c.mu.Lock()
	defer c.mu.Unlock()
	if pipe, ok := reader.(*io.PipeReader); ok {
		// A callback that refers to the pipe's writer keeps its reader reachable.
		c.pipe = pipe
		c.startPipePolling()
	} else if address := getStructAddress(reader); address != nil && c.link != nil {
		c.link.weakenAfterCollection(address)
	}
}

// startPipePolling does nothing until there is a pipe and Done has been called. A producer
// goroutine may call Done before or after the op returns. c.mu must be held.
func (c *attemptContext) startPipePolling() {
	if c.pipe != nil && c.isDoneCalled {
		go c.cancelAfterPipeCloses(c.pipe)
		c.pipe = nil
	}
}

// cancelAfterPipeCloses polls pipe with empty reads, which consume no data. Each
// blocks until the next Write or Close.
func (c *attemptContext) cancelAfterPipeCloses(pipe *io.PipeReader) {
	defer c.cancel()
	for interval := time.Millisecond; ; interval = min(2*interval, time.Second) {
		if _, err := pipe.Read(nil); err != nil {
			return
		}
		select {
		case <-time.After(interval):
		case <-c.Done():
			return
		}
	}
}

// expireAfter starts the timeout. It may be called once.
func (s *state) expireAfter(timeout time.Duration) (stop func() bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(timeout, func() { s.cancelWithError(context.DeadlineExceeded) })
	return s.timer.Stop
}

func (s *state) cancel() { s.cancelWithError(context.Canceled) }

// cancelWithError ends the context and its children with err, unless it has ended.
func (s *state) cancelWithError(err error) {
	s.trigger.fire(err)
	s.cancelContext()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer != nil {
		s.timer.Stop()
	}
	if s.link != nil {
		s.link.remove()
	}
}

// A trigger is a context that ends its one child with any error, whereas a
// CancelFunc can only give context.Canceled. It has the values and the deadline of
// the context that it embeds, but does not end with it.
type trigger struct {
	context.Context
	once        sync.Once
	err         error
	cancelChild func()
}

// neverClosed is not nil, because package context ignores a parent whose Done is nil.
var neverClosed = make(chan struct{})

func (t *trigger) Done() <-chan struct{} { return neverClosed }

// Err is called only by cancelChild.
func (t *trigger) Err() error { return t.err }

// AfterFunc is how package context registers the child.
func (t *trigger) AfterFunc(cancelChild func()) (stop func() bool) {
	t.cancelChild = cancelChild
	return func() bool { return false }
}

func (t *trigger) fire(err error) {
	t.once.Do(func() {
		t.err = err
		t.cancelChild()
	})
}

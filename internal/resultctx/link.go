package resultctx

import (
	"context"
	"io"
	"runtime"
	"runtime/pprof"
	"sync/atomic"
	"time"
	"unsafe"
	"weak"
)

// A parentLink propagates the end of a parent context to an attemptContext, and
// removes itself from the parent once nothing can observe that:
//
//  1. While the attemptContext is reachable, the link refers to its state strongly.
//     Every child that is not canceled keeps the attemptContext reachable.
//  2. After that, a goroutine may still hold the Done channel, which refers to
//     nothing else. The link refers to the channel weakly.
//  3. When the channel is unreachable too, the link is removed.
type parentLink struct {
	parent        context.Context
	stop          func() bool
	strongState   atomic.Pointer[state]
	weakRefs      atomic.Pointer[weakRefs] // set in stage 2
	readerCleanup atomic.Pointer[runtime.Cleanup]
	isInBubble    bool
	allowsCleanup bool
}

type weakRefs struct {
	state    weak.Pointer[state]
	done     weak.Pointer[byte]     // a channel value is a pointer to a heap object
	sentinel weak.Pointer[[16]byte] // nil after the next garbage collection
}

func linkToParent(ctx *attemptContext) *parentLink {
	l := &parentLink{parent: ctx.trigger.Context, isInBubble: isInBubble()}
	l.strongState.Store(ctx.state)
	l.stop = context.AfterFunc(l.parent, l.propagate)
	// Cleanups run outside a synctest bubble, where using one of its channels is fatal.
	l.allowsCleanup = !l.isInBubble || isStandardContext(l.parent)
	if l.allowsCleanup {
		runtime.AddCleanup(ctx, (*parentLink).weaken, l)
	}
	return l
}

// weakenAfterCollection moves the link to stage 2 once the reader at address is
// unreachable, even if children of the context remain.
func (l *parentLink) weakenAfterCollection(address *byte) {
	if l.allowsCleanup {
		l.readerCleanup.Store(new(runtime.AddCleanup(address, (*parentLink).weaken, l)))
	}
}

// weaken moves the link to stage 2.
func (l *parentLink) weaken() {
	s := l.strongState.Load()
	if s == nil {
		return
	}
	done := s.Done()
	address := *(**byte)(unsafe.Pointer(&done))
	l.weakRefs.Store(&weakRefs{weak.Make(s), weak.Make(address), weak.Make(new([16]byte))})
	l.strongState.Store(nil)
	runtime.AddCleanup(address, (*parentLink).remove, l)
}

func (l *parentLink) remove() {
	l.stop()
	l.strongState.Store(nil)
	if cleanup := l.readerCleanup.Load(); cleanup != nil {
		cleanup.Stop() // the reader may be long-lived
	}
}

// propagate ends what is left of the context. It runs when the parent has ended.
func (l *parentLink) propagate() {
	if l.isInBubble && !isInBubble() {
		return // the parent outlived the bubble
	}
	if s := l.strongState.Load(); s != nil {
		s.cancelWithError(l.parent.Err())
		return
	}
	refs := l.weakRefs.Load()
	if refs == nil {
		return
	}
	s, address := refs.state.Value(), refs.done.Value()
	if address == nil {
		return
	}
	if refs.sentinel.Value() == nil {
		refreshLeakProfile()
	}
	if s != nil {
		s.cancelWithError(l.parent.Err())
		return
	}
	done := *(*chan struct{})(unsafe.Pointer(&address))
	select {
	case <-done: // the context was canceled before it was collected
	default:
		close(done)
	}
}

// refreshLeakProfile repeats goroutine leak detection if the program has run it and
// found leaks. It reports a goroutine that waits on a weakly held channel, and waking
// a reported goroutine is fatal. The caller now holds the channel, so repeating the
// detection withdraws the report.
func refreshLeakProfile() {
	if profile := pprof.Lookup("goroutineleak"); profile != nil && profile.Count() > 0 {
		_ = profile.WriteTo(io.Discard, 0)
	}
}

// isInBubble reports whether this goroutine is in a synctest bubble, where
// time.Now has no monotonic reading.
func isInBubble() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the monotonic reading
}

// isStandardContext reports whether package context implements the cancellation of
// ctx. For any other context, context.AfterFunc may use a goroutine and a channel.
func isStandardContext(ctx context.Context) bool {
	probe := &afterFuncProbe{Context: ctx}
	context.AfterFunc(probe, func() {})()
	return !probe.wasCalled
}

// Package context calls an afterFuncProbe's AfterFunc only if it finds no standard
// context to register with.
type afterFuncProbe struct {
	context.Context
	wasCalled bool
}

func (p *afterFuncProbe) AfterFunc(func()) (stop func() bool) {
	p.wasCalled = true
	return func() bool { return true }
}

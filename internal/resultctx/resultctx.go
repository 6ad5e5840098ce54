// Package resultctx gives an attempt a context that its result can go on using.
//
// The context of a successful attempt is not canceled when the op returns. It ends
// with the parent context, or when the result is a reader and is closed. The
// garbage collector releases it like any other value, even if the parent never ends.
//
// A result that is plain data cannot use a context, so it gets an ordinary one,
// which is canceled when the op returns. See isPlainData.
//
// A result is a reader if it is an io.ReadCloser, or has one in a field named
// Body, as *http.Response does.
package resultctx

import (
	"context"
	"io"
	"reflect"
	"time"
)

// Begin returns the context for an op whose result is a T. Follow it with [Keep],
// or call cancel.
func Begin[T any](parent context.Context) (_ context.Context, cancel context.CancelFunc) {
	if isPlainData(reflect.TypeFor[T]()) {
		return context.WithCancel(parent)
	}
	ctx := newAttemptContext(parent)
	return ctx, ctx.cancel
}

// Keep takes the results of [Begin] and the op's result. It cancels ctx if value
// cannot use it. If value is a reader, closing the returned value cancels ctx.
func Keep[T any](ctx context.Context, cancel context.CancelFunc, value T) T {
	attempt, ok := ctx.(*attemptContext)
	if !ok {
		cancel()
		return value
	}
	result := value // a copy, so that only this path allocates
	attempt.bindToResult(reflect.ValueOf(&result).Elem())
	return result
}

// Within calls op with a context that expires after timeout, unless op has
// succeeded by then. A failure cancels the context, except that a reader beside
// the error stays readable until it is closed or released, or the timeout expires.
//
// The context's Deadline reports the timeout only if T is plain data. A deadline
// cannot be withdrawn: gRPC would send it to the server, and context.WithTimeout
// would start no timer for a later one.
func Within[T any](parent context.Context, timeout time.Duration, op func(context.Context) (T, error)) (T, error) {
	if timeout <= 0 || isPlainData(reflect.TypeFor[T]()) {
		ctx, cancel := context.WithTimeout(parent, timeout)
		defer cancel()
		return op(ctx)
	}

	ctx := newAttemptContext(parent)
	stopTimer := ctx.expireAfter(timeout)
	isKept := false
	defer func() {
		if !isKept { // also if op panics
			ctx.cancel()
		}
	}()
	value, err := op(ctx)
	if err == nil {
		stopTimer()
	} else if getReader(value) == nil {
		return value, err
	}
	isKept = true
	return Keep(ctx, ctx.cancel, value), err
}

// Close closes value if it is a reader, or a cursor such as *sql.Rows or pgx.Rows.
// It closes no other type, because an op may return a client that is shared.
func Close[T any](value T) {
	if isPlainData(reflect.TypeFor[T]()) {
		return
	}
	if reader := getReader(value); reader != nil {
		_ = reader.Close()
		return
	}
	if cursor, ok := any(value).(interface{ Next() bool }); ok && !isEmpty(reflect.ValueOf(cursor)) {
		switch cursor := cursor.(type) {
		case io.Closer:
			_ = cursor.Close()
		case interface{ Close() }:
			cursor.Close()
		}
	}
}

// Release cancels the context that [Keep] bound to a reader, if any, and leaves
// the reader open.
func Release[T any](value T) {
	if wrapper, ok := getReader(value).(interface{ cancelContext() }); ok {
		wrapper.cancelContext()
	}
}

package resultctx_test

import (
	"context"
	"errors"
	"io"
	"iter"
	"net"
	"net/http"
	"runtime"
	"runtime/pprof"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/resultctx"
)

// A stream can be read until its context ends.
type stream struct {
	ctx      context.Context
	isClosed bool
}

func (s *stream) Read(p []byte) (int, error) { return len(p), s.ctx.Err() }
func (s *stream) Close() error               { s.isClosed = true; return nil }

type object struct{ Body io.ReadCloser }

type sdkResponse struct{ *http.Response }

type user struct {
	Name    string
	Created time.Time
	Friends map[string]*user
}

type protoMessage struct{ state any }

func (*protoMessage) ProtoMessage() {}

type descriptor int

func (descriptor) Close() {}

type cache struct {
	mu    sync.Mutex
	value string
}

type contextKey struct{}

// openStream returns a result that wraps a stream, under a timeout of one second.
func openStream[T any](parent context.Context, wrap func(*stream) T, opErr error) (T, *stream) {
	s := new(stream)
	result, _ := resultctx.Within(parent, time.Second, func(ctx context.Context) (T, error) {
		s.ctx = ctx
		return wrap(s), opErr
	})
	return result, s
}

// collectGarbage runs enough collections for every stage of a link's cleanup.
func collectGarbage() {
	for range 4 {
		runtime.GC()
		for range 100 {
			runtime.Gosched()
		}
	}
}

func requireClosed(t *testing.T, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(time.Minute):
		require.Fail(t, "the channel was not closed")
	}
}

func checkLastsUntilClose[T any](wrap func(*stream) T) func(*testing.T) {
	return func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			result, s := openStream(t.Context(), wrap, nil)
			time.Sleep(time.Hour)
			require.NoError(t, s.ctx.Err())
			resultctx.Close(result)
			assert.True(t, s.isClosed)
			require.ErrorIs(t, s.ctx.Err(), context.Canceled)
		})
	}
}

func TestWithin_ReaderKeepsContextUntilClose(t *testing.T) {
	t.Run("io.ReadCloser", checkLastsUntilClose(func(s *stream) io.ReadCloser { return s }))
	t.Run("response", checkLastsUntilClose(func(s *stream) *http.Response { return &http.Response{Body: s} }))
	t.Run("struct value", checkLastsUntilClose(func(s *stream) object { return object{s} }))
	t.Run("embedded response", checkLastsUntilClose(func(s *stream) *sdkResponse { return &sdkResponse{&http.Response{Body: s}} }))
	t.Run("response as any", checkLastsUntilClose(func(s *stream) any { return &http.Response{Body: s} }))
}

func checkFollowsParent[T any](value T) func(*testing.T) {
	return func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			parent, cancel := context.WithCancel(t.Context())
			result, s := openStream(parent, func(*stream) T { return value }, nil)
			assert.IsType(t, value, result)
			_, hasDeadline := s.ctx.Deadline()
			assert.False(t, hasDeadline)
			time.Sleep(time.Hour)
			require.NoError(t, s.ctx.Err())
			cancel()
			requireClosed(t, s.ctx.Done())
		})
	}
}

func TestWithin_SuccessFollowsParent(t *testing.T) {
	t.Run("concrete reader", checkFollowsParent(new(stream)))
	t.Run("concrete reader as any", checkFollowsParent[any](new(stream)))
	t.Run("channel", checkFollowsParent(make(<-chan int)))
	t.Run("iterator", checkFollowsParent(iter.Seq[int](func(func(int) bool) {})))
	t.Run("struct of streams", checkFollowsParent(struct{ streams []*stream }{[]*stream{{}}}))
	t.Run("map of channels", checkFollowsParent(map[string]chan int{}))
	t.Run("number with Close", checkFollowsParent(descriptor(3)))
	t.Run("struct with a lock", checkFollowsParent(&cache{mu: sync.Mutex{}, value: "v"}))
}

func checkCanceledOnReturn[T any](value T, expectsDeadline bool) func(*testing.T) {
	return func(t *testing.T) {
		result, s := openStream(t.Context(), func(*stream) T { return value }, nil)
		assert.Equal(t, value, result)
		require.ErrorIs(t, s.ctx.Err(), context.Canceled)
		_, hasDeadline := s.ctx.Deadline()
		assert.Equal(t, expectsDeadline, hasDeadline)
		resultctx.Close(result)
		resultctx.Release(result)
	}
}

func TestWithin_PlainDataCancelsContextOnReturn(t *testing.T) {
	t.Run("number", checkCanceledOnReturn(1, true))
	t.Run("empty struct", checkCanceledOnReturn(struct{}{}, true))
	t.Run("bytes", checkCanceledOnReturn([]byte("text"), true))
	t.Run("recursive struct", checkCanceledOnReturn(&user{Name: "ada"}, true))
	t.Run("protobuf messages", checkCanceledOnReturn([]*protoMessage{{state: 1}}, true))
	t.Run("string Body", checkCanceledOnReturn(struct{ Body string }{"text"}, true))
	t.Run("number as any", checkCanceledOnReturn[any](1, false))
	t.Run("nil any", checkCanceledOnReturn[any](nil, false))
	t.Run("nil reader", checkCanceledOnReturn[io.ReadCloser](nil, false))
	t.Run("nil pointer as a reader", checkCanceledOnReturn[io.ReadCloser]((*stream)(nil), false))
	t.Run("nil response", checkCanceledOnReturn[*http.Response](nil, false))
	t.Run("nil embedded response", checkCanceledOnReturn(sdkResponse{}, false))
	t.Run("nil body", checkCanceledOnReturn(object{}, false))
}

func TestWithin_NoBodyIsNotWrapped(t *testing.T) {
	response, _ := openStream(t.Context(), func(*stream) *http.Response { return &http.Response{Body: http.NoBody} }, nil) //nolint:bodyclose // no body
	assert.Equal(t, http.NoBody, response.Body)
}

// Each observer keeps only one way to see the end of ctx, and closes the returned
// channel when it does.
var observers = map[string]func(ctx context.Context) <-chan struct{}{
	"Done channel": func(ctx context.Context) <-chan struct{} { return ctx.Done() },
	"goroutine blocked on Done": func(ctx context.Context) <-chan struct{} {
		ended, done := make(chan struct{}), ctx.Done()
		go func() { <-done; close(ended) }()
		return ended
	},
	"AfterFunc": func(ctx context.Context) <-chan struct{} {
		ended := make(chan struct{})
		context.AfterFunc(ctx, func() { close(ended) })
		return ended
	},
	"Done channel of a child": func(ctx context.Context) <-chan struct{} {
		child, cancel := context.WithCancel(context.WithValue(ctx, contextKey{}, 1))
		context.AfterFunc(child, cancel)
		return child.Done()
	},
	"nested attempt": func(ctx context.Context) <-chan struct{} {
		done, _ := resultctx.Within(context.WithValue(ctx, contextKey{}, 1), time.Hour,
			func(ctx context.Context) (<-chan struct{}, error) { return ctx.Done(), nil })
		return done
	},
}

func TestWithin_CancelArrivesAfterGarbageCollection(t *testing.T) {
	for name, observe := range observers {
		check := func(t *testing.T) {
			parent, cancel := context.WithCancel(t.Context())
			ended, err := resultctx.Within(parent, time.Hour, func(ctx context.Context) (<-chan struct{}, error) { return observe(ctx), nil })
			require.NoError(t, err)
			collectGarbage()
			select {
			case <-ended:
				require.Fail(t, "the context ended before its parent")
			default:
			}
			cancel()
			requireClosed(t, ended)
		}
		t.Run(name, check)
		t.Run(name+" in a bubble", func(t *testing.T) { synctest.Test(t, check) })
	}
}

func TestWithin_CancelArrivesAfterLeakProfile(t *testing.T) {
	parent, cancel := context.WithCancel(t.Context())
	ended, err := resultctx.Within(parent, time.Hour, func(ctx context.Context) (<-chan struct{}, error) {
		return observers["goroutine blocked on Done"](ctx), nil
	})
	require.NoError(t, err)
	collectGarbage()
	require.NoError(t, pprof.Lookup("goroutineleak").WriteTo(io.Discard, 0))
	cancel()
	requireClosed(t, ended)
}

func TestWithin_PipeDeliversDataAndThenCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent, cancel := context.WithCancel(t.Context())
		reader, err := resultctx.Within(parent, time.Second, func(ctx context.Context) (*io.PipeReader, error) {
			reader, writer := io.Pipe()
			done := ctx.Done()
			go func() {
				_, _ = io.WriteString(writer, "data")
				<-done
				writer.CloseWithError(context.Canceled)
			}()
			return reader, nil
		})
		require.NoError(t, err)
		time.Sleep(time.Minute)
		collectGarbage()
		time.AfterFunc(time.Minute, cancel)
		data, err := io.ReadAll(reader)
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, "data", string(data))
	})
}

func checkReleased[T any](op func(context.Context) T) func(*testing.T) {
	return func(t *testing.T) {
		marker := new([64]byte)
		weakMarker := weak.Make(marker)
		result, err := resultctx.Within(context.WithValue(t.Context(), contextKey{}, marker), time.Hour,
			func(ctx context.Context) (T, error) { return op(ctx), nil })
		require.NoError(t, err)
		resultctx.Close(result)
		assert.Eventually(t, func() bool {
			runtime.GC()
			return weakMarker.Value() == nil
		}, 20*time.Second, time.Millisecond)
	}
}

func TestWithin_LongLivedParentRetainsNothing(t *testing.T) {
	shared := new(stream)
	t.Run("Done never called", checkReleased(func(ctx context.Context) *stream { return &stream{ctx: ctx} }))
	t.Run("Done called", checkReleased(func(ctx context.Context) map[string]any { ctx.Done(); return map[string]any{} }))
	t.Run("shared result", checkReleased(func(ctx context.Context) *stream { ctx.Done(); return shared }))
	t.Run("canceled child", checkReleased(func(ctx context.Context) chan int {
		_, cancel := context.WithTimeout(ctx, time.Hour)
		cancel()
		return make(chan int)
	}))
	t.Run("AfterFunc, io.ReadCloser", checkReleased(func(ctx context.Context) io.ReadCloser {
		s := &stream{ctx: ctx}
		context.AfterFunc(ctx, func() { _ = s.ctx.Err() })
		return s
	}))
	t.Run("AfterFunc, concrete reader", checkReleased(func(ctx context.Context) *stream {
		context.AfterFunc(ctx, func() {})
		return &stream{ctx: ctx}
	}))
	t.Run("AfterFunc, pipe", checkReleased(func(ctx context.Context) *io.PipeReader {
		reader, writer := io.Pipe()
		context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
		return reader
	}))
	runtime.KeepAlive(shared)
}

// A customContext has a Done channel that package context does not manage.
type customContext struct {
	context.Context
	done chan struct{}
}

func (c customContext) Done() <-chan struct{} { return c.done }

func (c customContext) Err() error {
	select {
	case <-c.done:
		return context.Canceled
	default:
		return nil
	}
}

// Using a bubble's channel from outside it is a fatal error.
func TestWithin_UsesBubbleChannelsOnlyInBubble(t *testing.T) {
	op := func(ctx context.Context) (chan int, error) { ctx.Done(); return make(chan int), nil }
	outerParent, cancel := context.WithCancel(t.Context())
	outerParent.Done() // creates the channel outside the bubble
	synctest.Test(t, func(t *testing.T) {
		parent := customContext{context.Background(), make(chan struct{})}
		defer close(parent.done)
		_, err := resultctx.Within(parent, time.Second, op)
		require.NoError(t, err)
		collectGarbage()
		_, err = resultctx.Within(outerParent, time.Second, op)
		require.NoError(t, err)
	})
	cancel()
	collectGarbage()
}

func TestWithin_FailureCancelsContext(t *testing.T) {
	_, s := openStream(t.Context(), func(*stream) chan int { return make(chan int) }, io.EOF)
	require.ErrorIs(t, s.ctx.Err(), context.Canceled)
}

func TestWithin_ReaderBesideErrorEndsAtTimeoutOrRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wrapInObject := func(s *stream) object { return object{s} }
		_, abandoned := openStream(t.Context(), wrapInObject, io.EOF)
		result, released := openStream(t.Context(), wrapInObject, io.EOF)
		resultctx.Release(result)
		require.ErrorIs(t, released.ctx.Err(), context.Canceled)
		assert.False(t, released.isClosed)
		require.NoError(t, abandoned.ctx.Err())
		time.Sleep(2 * time.Second)
		require.ErrorIs(t, abandoned.ctx.Err(), context.DeadlineExceeded)
	})
}

func TestWithin_TimeoutAndParentErrorReachChildren(t *testing.T) {
	errShutdown := errors.New("shutting down")
	waitForChild := func(ctx context.Context) (io.ReadCloser, error) {
		child, cancel := context.WithTimeout(ctx, time.Hour)
		defer cancel()
		<-child.Done()
		return nil, errors.Join(child.Err(), context.Cause(child))
	}
	synctest.Test(t, func(t *testing.T) {
		_, err := resultctx.Within(t.Context(), time.Second, waitForChild)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, context.Canceled)

		parent, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Millisecond, func() { cancel(errShutdown) })
		_, err = resultctx.Within(parent, time.Second, waitForChild)
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, err, errShutdown)
	})
}

func TestWithin_LongerTimeoutInOpStillLimitsReading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(stream)
		_, err := resultctx.Within(t.Context(), time.Second, func(ctx context.Context) (io.ReadCloser, error) {
			var cancel context.CancelFunc
			s.ctx, cancel = context.WithTimeout(ctx, time.Minute)
			t.Cleanup(cancel)
			return s, nil
		})
		require.NoError(t, err)
		time.Sleep(time.Hour)
		require.ErrorIs(t, s.ctx.Err(), context.DeadlineExceeded)
	})
}

func TestWithin_PanicCancelsContext(t *testing.T) {
	var opened *stream
	assert.Panics(t, func() { openStream(t.Context(), func(s *stream) object { opened = s; panic("oops") }, nil) })
	require.ErrorIs(t, opened.ctx.Err(), context.Canceled)
}

func TestKeep_ConnectionStaysWritable(t *testing.T) {
	client, server := net.Pipe()
	go func() { _, _ = io.Copy(io.Discard, server) }()
	ctx, cancel := resultctx.Begin[object](t.Context())
	body := resultctx.Keep(ctx, cancel, object{client}).Body
	_, err := io.WriteString(body.(io.Writer), "ping")
	require.NoError(t, err)
	require.NoError(t, body.Close())
	require.ErrorIs(t, ctx.Err(), context.Canceled)
}

type sharedClient struct{ isClosed bool }

func (c *sharedClient) Close() { c.isClosed = true }

type cursor struct{ sharedClient }

func (*cursor) Next() bool { return false }

func TestClose_ClosesCursorButNotClient(t *testing.T) {
	rows, client := new(cursor), new(sharedClient)
	resultctx.Close(rows)
	resultctx.Close(client)
	resultctx.Close((*cursor)(nil))
	assert.True(t, rows.isClosed)
	assert.False(t, client.isClosed)
}

func TestWithin_ZeroHandleKeepsContext(t *testing.T) {
	_, s := openStream(t.Context(), func(*stream) descriptor { return 0 }, nil)
	require.NoError(t, s.ctx.Err())
}

func TestWithin_ClosedPipeEndsProducerThatStartsLate(t *testing.T) {
	for name, parent := range map[string]func(*testing.T) context.Context{
		"cancelable parent": (*testing.T).Context,
		"background":        func(*testing.T) context.Context { return context.Background() },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				reader, s := openStream(parent(t), func(*stream) *io.PipeReader {
					reader, _ := io.Pipe()
					return reader
				}, nil)
				s.ctx.Done() // as a producer does, after the op has returned
				synctest.Sleep(time.Minute)
				require.NoError(t, s.ctx.Err())

				require.NoError(t, reader.Close())
				synctest.Wait()
				require.ErrorIs(t, s.ctx.Err(), context.Canceled)
			})
		})
	}
}

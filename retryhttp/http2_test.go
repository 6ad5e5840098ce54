package retryhttp_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// The frame types, flags and error codes of RFC 9113 that the tests use.
const (
	frameData, frameHeaders, frameReset, frameSettings, frameGoAway = 0, 1, 3, 4, 7

	flagEndStream, flagAck, flagEndHeaders = 1, 1, 4

	codeProtocolError, codeInternalError, codeRefusedStream, codeCancel, codeEnhanceYourCalm = 1, 2, 7, 8, 11
)

// A stream is a request that a frameServer has read to its end.
type stream struct {
	conn       *tls.Conn
	id         uint32
	connNumber int // from 1
}

func (s stream) write(kind, flags byte, id uint32, payload []byte) {
	frame := []byte{0, 0, byte(len(payload)), kind, flags}
	_, _ = s.conn.Write(append(binary.BigEndian.AppendUint32(frame, id), payload...))
}

func (s stream) respond(status int) {
	flags := byte(flagEndHeaders)
	if status >= 200 {
		flags |= flagEndStream
	}
	s.write(frameHeaders, flags, s.id, append([]byte{0x08, 3}, strconv.Itoa(status)...)) // a literal :status
}

func (s stream) reset(code uint32) {
	s.write(frameReset, 0, s.id, binary.BigEndian.AppendUint32(nil, code))
}

// goAway says that this stream and all later ones weren't processed.
func (s stream) goAway() { s.goAwayWithCode(0) }

func (s stream) goAwayWithCode(code uint32) {
	lastProcessed := max(s.id, 2) - 2
	s.write(frameGoAway, 0, 0, binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, lastProcessed), code))
}

// A frameServer speaks HTTP/2 frame by frame, to do what net/http's server won't.
type frameServer struct {
	*httptest.Server
	requestCount, connCount atomic.Int32
}

func newFrameServer(t *testing.T, serve func(n int, s stream)) *frameServer {
	t.Helper()
	server := &frameServer{Server: httptest.NewTestServer(t, nil)}
	server.EnableHTTP2 = true
	server.Config.ErrorLog = discardLogger
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){
		"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
			readFrames(stream{conn: conn, connNumber: int(server.connCount.Add(1))}, func(s stream) { serve(int(server.requestCount.Add(1)), s) })
		},
	}
	server.Client()
	server.URL = "https://example.com"
	return server
}

func readFrames(s stream, serve func(stream)) {
	if _, err := io.CopyN(io.Discard, s.conn, int64(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))); err != nil {
		return
	}
	s.write(frameSettings, 0, 0, nil)
	for {
		var head [9]byte
		if _, err := io.ReadFull(s.conn, head[:]); err != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, s.conn, int64(binary.BigEndian.Uint32(head[:])>>8)); err != nil {
			return
		}
		kind, flags := head[3], head[4]
		s.id = binary.BigEndian.Uint32(head[5:])
		switch {
		case kind == frameSettings && flags&flagAck == 0:
			s.write(frameSettings, flagAck, 0, nil)
		case (kind == frameHeaders || kind == frameData) && flags&flagEndStream != 0:
			serve(s)
		}
	}
}

// newTransport returns one that makes three quick attempts through base.
func (f *frameServer) newTransport(base func(http.RoundTripper) http.RoundTripper) *retryhttp.Transport {
	return &retryhttp.Transport{
		Base: base(f.Client().Transport), DisableBudget: true,
		Policy: retry.Policy{Schedule: retry.Constant(time.Millisecond).Limit(2)},
	}
}

func (f *frameServer) send(t *testing.T, transport *retryhttp.Transport, method, body string) result {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, f.URL, strings.NewReader(body))
	require.NoError(t, err)
	return sendRequest(&http.Client{Transport: transport}, req)
}

func keepBase(base http.RoundTripper) http.RoundTripper { return base }

// wrapInMiddleware is a Base like most middleware: it copies the request with a context
// of its own, and wraps errors.
func wrapInMiddleware(base http.RoundTripper) http.RoundTripper {
	return roundTripperFunc(func(req *http.Request) (*http.Response, error) {
		ctx, cancel := context.WithCancel(req.Context())
		context.AfterFunc(req.Context(), cancel)
		resp, err := base.RoundTrip(req.Clone(ctx))
		if err != nil {
			return nil, fmt.Errorf("middleware: %w", err)
		}
		return resp, nil
	})
}

var bases = map[string]func(http.RoundTripper) http.RoundTripper{"bare": keepBase, "wrapped": wrapInMiddleware}

func TestHTTP2_ResetPostIsSentOnce(t *testing.T) {
	for faultName, fault := range map[string]func(stream){
		"PROTOCOL_ERROR": func(s stream) { s.reset(codeProtocolError) },
		"INTERNAL_ERROR": func(s stream) { s.reset(codeInternalError) },
		"early hints, then PROTOCOL_ERROR": func(s stream) {
			s.respond(http.StatusEarlyHints)
			s.reset(codeProtocolError)
		},
	} {
		for baseName, base := range bases {
			for _, body := range []string{"", "order"} {
				runInBubble(t, fmt.Sprintf("%s/%s/body %q", faultName, baseName, body), func(t *testing.T) {
					server := newFrameServer(t, func(_ int, s stream) { fault(s) })
					transport := server.newTransport(base)
					for sent := range int32(2) {
						err := server.send(t, transport, http.MethodPost, body).err
						require.Error(t, err)
						require.NotErrorIs(t, err, context.Canceled)
						require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
						assert.NotContains(t, err.Error(), "GetBody")
						assert.Equal(t, sent+1, server.requestCount.Load())
					}
				})
			}
		}
	}
}

func TestHTTP2_ResetGetIsSentOncePerAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFrameServer(t, func(n int, s stream) {
			if n == 1 {
				s.respond(http.StatusOK)
			} else {
				s.reset(codeProtocolError)
			}
		})
		transport := server.newTransport(keepBase)
		require.NoError(t, server.send(t, transport, http.MethodGet, "").err)
		require.Error(t, server.send(t, transport, http.MethodGet, "").err)
		assert.EqualValues(t, 1+3, server.requestCount.Load())
	})
}

func TestHTTP2_RefusedPostIsResentWithoutRetry(t *testing.T) {
	for name, c := range map[string]struct {
		refuse func(stream)
		body   string
	}{
		"REFUSED_STREAM":          {func(s stream) { s.reset(codeRefusedStream) }, "order"},
		"REFUSED_STREAM, no body": {func(s stream) { s.reset(codeRefusedStream) }, ""},
		"GOAWAY":                  {stream.goAway, "order"},
		"GOAWAY, no body":         {stream.goAway, ""},
	} {
		for baseName, base := range bases {
			runInBubble(t, name+"/"+baseName, func(t *testing.T) {
				server := newFrameServer(t, func(n int, s stream) {
					if n == 1 {
						c.refuse(s)
					} else {
						s.respond(http.StatusCreated)
					}
				})
				transport := server.newTransport(base)
				transport.Policy.Schedule = retry.Steps()
				assert.Equal(t, result{status: http.StatusCreated}, server.send(t, transport, http.MethodPost, c.body))
				assert.EqualValues(t, 2, server.requestCount.Load())
			})
		}
	}
}

func TestHTTP2_UnresponsiveConnectionIsReplaced(t *testing.T) {
	stallAfterFirst := func(n int, s stream) {
		if n == 1 || s.connNumber > 1 {
			s.respond(http.StatusOK)
		}
	}
	withShortTimeout := func(t *testing.T, server *frameServer, transport *retryhttp.Transport, method string, retries int) result {
		t.Helper()
		policy := retry.Policy{Schedule: retry.Constant(0).Limit(retries), AttemptTimeout: 100 * time.Millisecond}
		req, err := http.NewRequestWithContext(retryhttp.WithPolicy(t.Context(), policy), method, server.URL, nil)
		require.NoError(t, err)
		return sendRequest(&http.Client{Transport: transport}, req)
	}
	runInBubble(t, "by a later attempt", func(t *testing.T) {
		server := newFrameServer(t, stallAfterFirst)
		transport := server.newTransport(wrapInMiddleware)
		require.NoError(t, server.send(t, transport, http.MethodGet, "").err)
		assert.Equal(t, result{status: http.StatusOK}, withShortTimeout(t, server, transport, http.MethodGet, 20))
	})
	runInBubble(t, "by a later request, when there are no retries", func(t *testing.T) {
		server := newFrameServer(t, stallAfterFirst)
		transport := server.newTransport(keepBase)
		require.NoError(t, server.send(t, transport, http.MethodGet, "").err)
		for range 20 {
			if withShortTimeout(t, server, transport, http.MethodPost, 0).err == nil {
				return
			}
		}
		t.Fatal("every request used the silent connection")
	})
}

func TestHTTP2_TimeoutKeepsOtherStreamsOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		started, finish := make(chan struct{}), make(chan struct{})
		s := newTestServer(t, "HTTP2", func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet {
				<-r.Context().Done()
				return
			}
			close(started)
			<-finish
			writeAndFlush(w, "done")
		})
		slow := make(chan result)
		go func() { slow <- s.send(s.newRequest(http.MethodPost, nil)) }()
		<-started

		withShortTimeout := retry.Policy{Schedule: retry.Constant(0).Limit(2), AttemptTimeout: 20 * time.Millisecond}
		get := s.newRequest(http.MethodGet, nil).WithContext(retryhttp.WithPolicy(t.Context(), withShortTimeout))
		require.ErrorIs(t, s.send(get).err, context.DeadlineExceeded)
		close(finish)
		assert.Equal(t, result{http.StatusOK, "done", nil}, <-slow)
	})
}

func TestHTTP2_GoAwayThenConflictIsResponse(t *testing.T) {
	for baseName, base := range bases {
		runInBubble(t, baseName, func(t *testing.T) {
			server := newFrameServer(t, refuseFirst(1, stream.goAway, http.StatusPreconditionFailed))
			assert.Equal(t, result{status: 412}, server.send(t, server.newTransport(base), http.MethodPut, "x"))
		})
	}
}

// refuseFirst refuses count streams, and responds to the others with status.
func refuseFirst(count int, refuse func(stream), status int) func(int, stream) {
	return func(n int, s stream) {
		if n <= count {
			refuse(s)
		} else {
			s.respond(status)
		}
	}
}

var refusals = map[string]func(stream){
	"REFUSED_STREAM":    func(s stream) { s.reset(codeRefusedStream) },
	"GOAWAY":            stream.goAway,
	"GOAWAY with error": func(s stream) { s.goAwayWithCode(codeEnhanceYourCalm) },
}

func TestHTTP2_RefusedPostIsRetried(t *testing.T) {
	for name, refuse := range refusals {
		for _, count := range []int{1, 2, 3, 7} {
			for bodyName, body := range map[string]io.Reader{"none": nil, "memory": strings.NewReader("order"), "buffered": newStream("order")} {
				runInBubble(t, fmt.Sprintf("%s %d times/body %s", name, count, bodyName), func(t *testing.T) {
					server := newFrameServer(t, refuseFirst(count, refuse, http.StatusCreated))
					client := &http.Client{Transport: &retryhttp.Transport{Base: server.Client().Transport, MaxBodyBuffer: 5}}
					req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, body)
					require.NoError(t, err)
					assert.Equal(t, result{status: 201}, sendRequest(client, req))
					assert.EqualValues(t, count+1, server.requestCount.Load())
				})
			}
		}
	}
}

func TestHTTP2_WrappedPostSucceedsAfterManyGoAways(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFrameServer(t, refuseFirst(20, stream.goAway, http.StatusCreated))
		assert.Equal(t, result{status: 201}, server.send(t, server.newTransport(wrapInMiddleware), http.MethodPost, "order"))
	})
}

func TestHTTP2_PostIsRetriedAfterGoAwayAndRefusedDial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dialer *faultyDialer
		server := newFrameServer(t, refuseFirst(1, func(s stream) {
			dialer.refusalCount.Store(1)
			s.goAway()
		}, http.StatusCreated))
		dialer = newFaultyDialer(server.Client().Transport.(*http.Transport))
		assert.Equal(t, result{status: 201}, server.send(t, server.newTransport(keepBase), http.MethodPost, "order"))
	})
}

func TestHTTP2_ResendsOfNetHTTPAreBounded(t *testing.T) {
	for name, refuse := range refusals {
		for baseName, base := range bases {
			for method, body := range map[string]string{"GET": "", "POST": "order"} {
				runInBubble(t, name+"/"+baseName+"/"+method, func(t *testing.T) {
					server := newFrameServer(t, refuseFirst(math.MaxInt, refuse, 0))
					transport := &retryhttp.Transport{Base: base(server.Client().Transport), Policy: retry.Policy{MaxElapsed: time.Second}}
					startTime := time.Now()
					err := server.send(t, transport, method, body).err
					require.ErrorContains(t, err, "GOAWAY")
					require.NotErrorIs(t, err, context.Canceled)
					assert.LessOrEqual(t, time.Since(startTime), 1100*time.Millisecond)
					assert.LessOrEqual(t, server.requestCount.Load(), int32(25))
					if baseName == "bare" {
						require.NotErrorIs(t, err, retry.ErrOutcomeUnknown)
					}
				})
			}
		}
	}
}

func TestHTTP2_ResendByAnotherBaseIsNoProof(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dialer *faultyDialer
		server := newFrameServer(t, func(_ int, s stream) {
			dialer.refusalCount.Store(1)
			_ = s.conn.Close()
		})
		dialer = newFaultyDialer(server.Client().Transport.(*http.Transport))
		failOver := func(base http.RoundTripper) http.RoundTripper {
			return roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				if resp, err := base.RoundTrip(req); err == nil {
					return resp, nil
				}
				return base.RoundTrip(req)
			})
		}
		require.ErrorIs(t, server.send(t, server.newTransport(failOver), http.MethodPost, "").err, retry.ErrOutcomeUnknown)
		assert.EqualValues(t, 1, server.requestCount.Load())
	})
}

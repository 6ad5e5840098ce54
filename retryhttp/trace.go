package retryhttp

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"reflect"
	"runtime"
	"strings"
	"sync"

	"github.com/retry/retry/retryclient"
)

// These bound the resends that net/http makes over HTTP/2 within one attempt. It
// resends after GOAWAY with no limit or delay. After REFUSED_STREAM it resends on the
// same connection, first at once and then after delays of 1s to 32s.
const (
	maxResends               = 4
	maxSameConnectionResends = 1
	// maxFinalResends replaces maxResends if no retry can follow the attempt.
	maxFinalResends = 20
)

var (
	errTooManyResends = errors.New("retryhttp: the HTTP/2 server repeatedly refused the request with REFUSED_STREAM or GOAWAY")
	errUnsafeResend   = errors.New("retryhttp: the server reset the request or closed its connection")
)

// A tracer follows one call of Base, which may send the request several times. It
// records what the server may have received, and stops an unsafe or excessive resend.
type tracer struct {
	hooks  httptrace.ClientTrace
	cancel context.CancelCauseFunc

	isIdempotent     bool
	isRead           bool // the request has no effect and no body
	isStandardBase   bool // Base is an *http.Transport, so every resend is net/http's
	isResentAfterEOF bool // see isResentAfterEOF
	assumesHTTP2     bool // so header fields aren't traced, which allocates for each
	needsNewConn     bool // the attempt needs a new HTTP/1 connection

	mu    sync.Mutex
	state traceState
}

// A traceState is what the hooks have reported. A Base that calls none leaves it
// zero, which proves nothing.
type traceState struct {
	sendState
	hasRequestedConn bool
	handshakeErr     error
	bodyErr          error // from the caller's reader
	stopErr          error // why the tracer stopped a resend
	wroteKey         bool  // an idempotency key, which Base may have added

	resendCount, sameConnectionResendCount, busySkipCount int

	mayHaveProcessed bool // a send before the latest, or any that got a response
	mayHaveRepeated  bool // a send that may have been processed was followed by another
}

// A sendState describes the latest send.
type sendState struct {
	isConnected    bool
	conn           net.Conn
	isReused       bool
	isSkipped      bool // conn was pooled, and the tracer closed it to get a new one
	isHTTP2        bool
	isLegacyHTTP2  bool // see isLegacyHTTP2Caller
	wroteHeaders   bool
	writeErr       error
	hasResponse    bool // a final response has started
	isReconnecting bool // Base has requested another connection
}

func (t *tracer) attach(ctx context.Context) context.Context {
	t.hooks = httptrace.ClientTrace{
		GetConn:              t.onGetConn,
		GotConn:              t.onGotConn,
		TLSHandshakeDone:     func(_ tls.ConnectionState, err error) { t.update(func(s *traceState) { s.handshakeErr = err }) },
		WroteHeaders:         func() { t.update(func(s *traceState) { s.wroteHeaders = true }) },
		WroteRequest:         func(info httptrace.WroteRequestInfo) { t.update(func(s *traceState) { s.writeErr = info.Err }) },
		GotFirstResponseByte: func() { t.update(func(s *traceState) { s.hasResponse, s.mayHaveProcessed = true, true }) },
	}
	if !t.isRead {
		t.hooks.Got100Continue = t.onInterimResponse
	}
	t.hooks.Got1xxResponse = func(int, textproto.MIMEHeader) error {
		t.onInterimResponse()
		return nil
	}
	if !t.assumesHTTP2 {
		t.hooks.WroteHeaderField = t.onHeaderField
	}
	return httptrace.WithClientTrace(ctx, &t.hooks)
}

func (t *tracer) update(change func(*traceState)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.state)
}

func (t *tracer) getState() traceState {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.state
}

func (t *tracer) onInterimResponse() { t.update(func(s *traceState) { s.hasResponse = false }) }

func (t *tracer) onHeaderField(name string, _ []string) {
	switch name {
	case ":authority":
		t.update(func(s *traceState) { s.isHTTP2 = true })
	case "Idempotency-Key", "X-Idempotency-Key":
		t.update(func(s *traceState) { s.wroteKey = true })
	}
}

func (t *tracer) onGetConn(string) {
	t.update(func(s *traceState) {
		s.hasRequestedConn, s.isReconnecting = true, true
		// Over HTTP/1, net/http resends most requests only if it could write no byte
		// to a pooled connection.
		isResentOnlyIfUnwritten := !s.isHTTP2 && !s.wroteKey && !t.isResentAfterEOF
		if s.isReused && !s.hasResponse && isResentOnlyIfUnwritten {
			s.isConnected = false
		}
	})
}

func (t *tracer) onGotConn(info httptrace.GotConnInfo) {
	next := sendState{isConnected: true, conn: info.Conn, isReused: info.Reused, isHTTP2: t.assumesHTTP2 || hasNegotiatedHTTP2(info.Conn)}
	next.isLegacyHTTP2 = !t.isRead && isLegacyHTTP2Caller()

	t.mu.Lock()
	s := &t.state
	// After a response this is another request: Base is following a redirect, or has
	// fetched a token.
	var stopErr error
	if s.isConnected && !s.hasResponse {
		stopErr = t.checkResend(info.Conn)
	}
	// HTTP/2 checks the context before it writes. HTTP/1 doesn't, but its connection
	// belongs to this request. net/http replaces a pooled one that it finds closed.
	_, isTLS := info.Conn.(*tls.Conn)
	isShared := next.isHTTP2 || s.isHTTP2 && !isTLS
	shouldClose := info.Conn != nil && !isShared && (stopErr != nil || t.shouldSkip(info))
	next.isConnected, next.isSkipped = !shouldClose, shouldClose && stopErr == nil
	s.sendState, s.hasRequestedConn = next, true
	if stopErr != nil {
		s.stopErr = stopErr
		t.cancel(stopErr)
	}
	t.mu.Unlock()

	if shouldClose {
		_ = info.Conn.Close()
	}
}

// shouldSkip reports whether a connection is older than an attempt that needs a new one.
// net/http also offers a connection that another request has just released. A busy
// client always has another of those, so only a few are skipped.
func (t *tracer) shouldSkip(info httptrace.GotConnInfo) bool {
	const maxBusySkips = 2
	if !t.needsNewConn || !info.Reused {
		return false
	}
	if !info.WasIdle {
		t.state.busySkipCount++
	}
	return info.WasIdle || t.state.busySkipCount <= maxBusySkips
}

// checkResend records what a resend on next implies about the send before it. It
// returns an error if the resend must be stopped.
func (t *tracer) checkResend(next net.Conn) error {
	s := &t.state
	isSameConn := next != nil && reflect.ValueOf(next).Comparable() && next == s.conn
	switch {
	case s.wroteNothing():
	case s.isHTTP2 && isSameConn: // REFUSED_STREAM
		s.sameConnectionResendCount++
	case s.isHTTP2 && !s.isLegacyHTTP2: // GOAWAY, unless another Base has a reason of its own
		s.mayHaveProcessed = s.mayHaveProcessed || !t.isStandardBase
	case !t.isIdempotent && (s.isHTTP2 || s.isReused && t.isResentAfterEOF):
		s.mayHaveProcessed = true
		return errUnsafeResend
	default:
		s.mayHaveProcessed, s.mayHaveRepeated = true, true
	}
	if s.isHTTP2 {
		s.resendCount++
	}
	resendLimit := maxResends
	if !t.isIdempotent && s.mayHaveProcessed {
		resendLimit = maxFinalResends
	}
	if s.resendCount > resendLimit || s.sameConnectionResendCount > maxSameConnectionResends {
		return errTooManyResends
	}
	return nil
}

// isLegacyHTTP2Caller reports whether the GotConn hook was called by the client in
// golang.org/x/net/http2. Before v0.52.0 that also resends after PROTOCOL_ERROR, which
// proves nothing, and which no hook distinguishes from GOAWAY. Current versions
// delegate to net/http.
func isLegacyHTTP2Caller() bool {
	var callers [12]uintptr // enough to pass the hooks that httptrace composes with ours
	for _, pc := range callers[:runtime.Callers(3, callers[:])] {
		if strings.HasPrefix(runtime.FuncForPC(pc-1).Name(), "golang.org/x/net/http2.traceGotConn") {
			return true
		}
	}
	return false
}

// wroteNothing reports whether net/http lost a connection before it had written the
// headers. Another Base may report a connection and then nothing more.
func (s *sendState) wroteNothing() bool {
	return s.conn != nil && (s.isReused || hasNegotiatedHTTP2(s.conn)) && !s.wroteHeaders && !s.hasResponse
}

func hasNegotiatedHTTP2(conn net.Conn) bool {
	tlsConn, ok := conn.(interface{ ConnectionState() tls.ConnectionState })
	return ok && tlsConn.ConnectionState().NegotiatedProtocol == "h2"
}

// isResentAfterEOF reports whether net/http, by its own rule, resends req when a pooled
// HTTP/1 connection closes after req was written.
func isResentAfterEOF(req *http.Request) bool {
	if hasBody(req) && req.GetBody == nil {
		return false
	}
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	_, hasKey := getIdempotencyKey(req)
	return hasKey
}

// provesUnprocessed reports whether the server has processed no send of an attempt
// that failed with err. An attempt is interrupted if its context has ended.
func (t *tracer) provesUnprocessed(err error, isInterrupted bool) bool {
	s := t.getState()
	switch {
	case !s.hasRequestedConn || s.mayHaveProcessed:
		return false
	case !s.isConnected:
		return true
	case s.stopErr != nil:
		return !s.wroteHeaders
	case s.isHTTP2 && s.isReconnecting: // the dial after a GOAWAY failed
		return t.isStandardBase && !s.isLegacyHTTP2
	case isInterrupted || retryclient.IsTimeout(err) || isCancellation(err):
		return false // the headers may still be written
	default:
		return s.wroteNothing() || isRefusedStream(err, s.isLegacyHTTP2)
	}
}

// isRefusedStream reports whether err says that an HTTP/2 server didn't process the
// stream. net/http doesn't resend the first stream of a connection after a GOAWAY with
// an error code, or a request that has a body and no GetBody. Neither error has a type.
func isRefusedStream(err error, isLegacyHTTP2 bool) bool {
	return hasCause(err, func(link error) bool {
		return strings.HasPrefix(link.Error(), "http2: Transport received GOAWAY from server ErrCode:") ||
			strings.HasPrefix(link.Error(), "http2: Transport: cannot retry err") && !isLegacyHTTP2
	})
}

// classifyError refines kind, which is that of err alone.
func (t *tracer) classifyError(err error, kind errorKind, req *http.Request) errorKind {
	switch s := t.getState(); {
	case s.bodyErr != nil, t.isStandardBase && !s.hasRequestedConn && !isNetworkError(err), s.isEncodingError(err):
		return errorLocal
	case !s.hasRequestedConn || s.conn != nil || kind != errorTransient:
		return kind
	case s.handshakeErr != nil && isNetworkError(s.handshakeErr):
		return classifyError(s.handshakeErr)
	case s.handshakeErr != nil: // such as a pin mismatch from VerifyConnection
		return errorPermanent
	case req.URL != nil && strings.EqualFold(req.URL.Scheme, "https") && !isNetworkError(err) && isTunnelDenied(err):
		return errorPermanent
	default:
		return kind
	}
}

// isEncodingError reports whether net/http had a connection, but found the request invalid.
func (s *sendState) isEncodingError(err error) bool {
	if !s.isConnected || s.wroteHeaders {
		return false
	}
	// HTTP/1 reports the failure to the trace, and err may be from closing the connection.
	if s.writeErr != nil && !s.isHTTP2 {
		return !isNetworkError(s.writeErr)
	}
	// HTTP/2 wraps the encoder's error, and no error about a lost connection.
	return !isNetworkError(err) && hasCause(err, func(link error) bool {
		inner := errors.Unwrap(link)
		return inner != nil && link.Error() == "http2: "+inner.Error()
	})
}

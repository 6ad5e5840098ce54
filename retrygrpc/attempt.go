package retrygrpc

import (
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// An attempt is the result of sending a call once, with the evidence of how far it got.
//
// The status code is no evidence. grpc reports a refused dial, a lost connection and
// a server's own error all as UNAVAILABLE, and servers forward the statuses that they
// get from other servers.
type attempt struct {
	err error

	// grpc sets these if the attempt had a stream on some connection. That includes
	// a stream that grpc then abandoned for a transparent retry.
	header, trailer metadata.MD
	peer            peer.Peer

	isFinished     bool // grpc received the call options, so the three fields above are valid
	isFinishedOK   bool // grpc gave those options no error; only a unary call sets this
	isUnopened     bool // a streaming call failed to open, so it sent no request
	isTimedOut     bool // AttemptTimeout expired
	wasChannelDown bool // the channel was in TRANSIENT_FAILURE just before or after the attempt

	optionBuffer [6]grpc.CallOption // saves an allocation for up to two of the caller's options
}

// unsetPeer is an attempt's peer address until grpc overwrites it. It is not nil,
// because nil is the address of some in-memory connections.
var unsetPeer net.Addr = new(net.UnixAddr)

func newAttempt(err error) *attempt { return &attempt{err: err, peer: peer.Peer{Addr: unsetPeer}} }

// addEvidenceOptions returns opts, followed by the options that collect the evidence.
func (a *attempt) addEvidenceOptions(opts []grpc.CallOption, onFinish func(error)) []grpc.CallOption {
	return append(append(a.optionBuffer[:0], opts...),
		grpc.Header(&a.header), grpc.Trailer(&a.trailer), grpc.Peer(&a.peer), grpc.OnFinish(onFinish))
}

// hadStream reports whether grpc put the attempt on a connection.
func (a *attempt) hadStream() bool { return a.peer.Addr != unsetPeer }

// wasNeverSent reports whether grpc ended the attempt without putting it on a connection.
func (a *attempt) wasNeverSent() bool { return a.isFinished && !a.hadStream() }

// hasServerStatus reports whether the status came from a server, which always sends
// metadata, if only a content type.
func (a *attempt) hasServerStatus() bool { return a.header != nil || len(a.trailer) > 0 }

// These are the prefixes of grpc's messages for the few conditions that it reports in
// no other way. If one is reworded, its test fails, and no write is resent because of it.
var (
	// The server's HTTP/2 layer guarantees that it did not process the stream.
	refusedStreamPrefixes = []string{
		"stream terminated by RST_STREAM with error code: REFUSED_STREAM",
		"the stream is rejected because server is draining the connection",
		"the connection is draining",
	}
	// An attempt that had a stream ends like this only if that stream was refused, and
	// grpc's transparent retry then found no connection.
	connectionFailurePrefixes = []string{
		`connection error: desc = "transport: Error while dialing`,
		`connection error: desc = "transport: authentication handshake failed`,
		`connection error: desc = "error reading server preface`,
	}
	// The request message could not be encoded or is too large, so it was not sent.
	invalidRequestPrefixes = []string{
		"grpc: error while marshaling", "grpc: error while compressing", "grpc: message too large",
		"trying to send message larger than max",
	}
)

// hasLocalMessage reports whether grpc made the status in this process, and its
// message has one of the prefixes.
func (a *attempt) hasLocalMessage(prefixes []string) bool {
	if !a.isFinished || a.hasServerStatus() {
		return false
	}
	message := status.Convert(a.err).Message()
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(message, prefix) })
}

// A pushback is the trailer grpc-retry-pushback-ms of gRPC proposal A6.
type pushback struct {
	delay        time.Duration
	allowsRetry  bool
	forbidsRetry bool
}

func (a *attempt) parsePushback() pushback {
	values := a.trailer["grpc-retry-pushback-ms"]
	if len(values) == 0 {
		return pushback{}
	}
	ms, err := strconv.ParseInt(values[0], 10, 64)
	if err != nil || ms < 0 || len(values) > 1 {
		return pushback{forbidsRetry: true}
	}
	const maxMilliseconds = math.MaxInt64 / int64(time.Millisecond)
	return pushback{delay: time.Duration(min(ms, maxMilliseconds)) * time.Millisecond, allowsRetry: true}
}

// findRetryInfo returns the longest delay among the RetryInfo details of s.
func findRetryInfo(s *status.Status) (delay time.Duration, found bool) {
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			delay, found = max(delay, info.GetRetryDelay().AsDuration()), true
		}
	}
	return delay, found
}

package retryclient

import (
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
)

// An ErrorKind says what another attempt would get after a connection or TLS error.
type ErrorKind uint8

// The kinds of error.
const (
	// Transient may not recur. It is the kind of every error that is not in the table.
	Transient ErrorKind = iota
	// Persistent will recur until a certificate, a DNS record or a setting changes. It is
	// a Failure that is not Retryable.
	Persistent
	// InvalidAddress is an error in the request, so it is Local.
	InvalidAddress
)

// ClassifyConnectionError returns the kind of a dial, DNS, proxy or TLS error.
func ClassifyConnectionError(err error) ErrorKind {
	for _, row := range connectionErrors {
		if containsError(err, row.matchError) {
			return row.kind
		}
	}
	return Transient
}

// ClassifyConnectionMessage is [ClassifyConnectionError] for a library that keeps only
// the message of such an error, as gRPC does. Don't pass it text from a server.
func ClassifyConnectionMessage(message string) ErrorKind {
	for _, row := range connectionErrors {
		if row.matchMessage(message) {
			return row.kind
		}
	}
	return Transient
}

// connectionErrors is the one table of connection and TLS errors. The first row that
// matches gives the kind.
var connectionErrors = []struct {
	kind         ErrorKind
	matchError   func(error) bool
	matchMessage func(string) bool
}{
	{InvalidAddress, hasType[*net.AddrError], newTextMatcher("missing port in address", "too many colons in address", ": invalid port")},
	{InvalidAddress, isInvalidHostName, newTextMatcher()},
	{Persistent, isHostNotFound, newTextMatcher(": no such host")},
	{Persistent, hasType[*tls.CertificateVerificationError], newTextMatcher("tls: failed to verify certificate")},
	{Persistent, hasType[tls.RecordHeaderError], newTextMatcher("tls: first record does not look like a TLS handshake")},
	{Persistent, hasType[*tls.ECHRejectionError], newTextMatcher("tls: server rejected ECH")},
	{Persistent, newOpErrorMatcher(isPersistentAlert), isPersistentAlert},
	{Persistent, newOpErrorMatcher(isSOCKSDenial), isSOCKSDenial},
}

// transientAlerts come from corruption in transit or from the peer's internal errors.
// Every other TLS alert is about a certificate or a setting.
var transientAlerts = []tls.AlertError{
	0,   // close_notify
	20,  // bad_record_mac
	21,  // decryption_failed
	22,  // record_overflow
	30,  // decompression_failure
	50,  // decode_error
	80,  // internal_error
	90,  // user_canceled
	117, // general_error
}

func isPersistentAlert(message string) bool {
	return containsAny(message, "remote error: tls: ", "local error: tls: ") &&
		!slices.ContainsFunc(transientAlerts, func(alert tls.AlertError) bool { return strings.Contains(message, alert.Error()) })
}

// isSOCKSDenial matters because repeating a wrong password can lock an account.
func isSOCKSDenial(message string) bool {
	return strings.Contains(message, "socks connect") && containsAny(message,
		"no acceptable authentication methods", "unsupported authentication method", "username/password",
		"connection not allowed by ruleset", "command not supported", "address type not supported")
}

func hasType[E error](err error) bool {
	_, ok := err.(E) //nolint:errorlint // containsError unwraps
	return ok
}

func isHostNotFound(err error) bool {
	dns, ok := err.(*net.DNSError) //nolint:errorlint // containsError unwraps
	return ok && dns.IsNotFound
}

func isInvalidHostName(err error) bool {
	dns, ok := err.(*net.DNSError) //nolint:errorlint // containsError unwraps
	return ok && dns.IsNotFound && !isValidHostName(dns.Name)
}

// isValidHostName reports whether name is syntactically a DNS name.
func isValidHostName(name string) bool {
	isInvalidRune := func(r rune) bool {
		return r != '-' && r != '_' && (r < '0' || r > '9') && (r < 'a' || r > 'z')
	}
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	for label := range strings.SplitSeq(name, ".") {
		if label == "" && name != "" || len(label) > 63 || strings.ContainsFunc(label, isInvalidRune) {
			return false
		}
	}
	return len(name) <= 253
}

// newOpErrorMatcher applies matchMessage to a *net.OpError, whose cause has no exported type.
func newOpErrorMatcher(matchMessage func(string) bool) func(error) bool {
	return func(err error) bool {
		op, ok := err.(*net.OpError) //nolint:errorlint // containsError unwraps
		return ok && op.Err != nil && matchMessage(op.Op+": "+op.Err.Error())
	}
}

func newTextMatcher(parts ...string) func(string) bool {
	return func(message string) bool { return containsAny(message, parts...) }
}

func containsAny(text string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}

// containsError reports whether match accepts err or any error that it wraps. errors.As
// would stop at the first of a type, and a proxy's *net.OpError wraps another.
func containsError(err error, match func(error) bool) bool {
	if err == nil || match(err) {
		return err != nil
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return slices.ContainsFunc(joined.Unwrap(), func(member error) bool { return containsError(member, match) })
	}
	return containsError(errors.Unwrap(err), match)
}

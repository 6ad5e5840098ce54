package retrygrpc

import (
	"errors"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retry/retry/retryclient"
)

// classifyAttempt turns an attempt into the Outcome that the engine decides on.
func (c *call) classifyAttempt(a *attempt) retryclient.Outcome {
	if a.err == nil {
		return retryclient.Outcome{}
	}
	s := status.Convert(a.err)
	code, pushback := s.Code(), a.parsePushback()
	o := retryclient.Outcome{Err: redactError(a.err, c.channel.target), Delivery: getDelivery(a, code, pushback)}
	if o.Delivery == retryclient.NoResponse || o.Delivery == retryclient.ServerError {
		c.ambiguousStatus.Store(s)
	}

	isUnconnected := a.wasNeverSent() && code == codes.Unavailable && a.wasChannelDown ||
		a.hasLocalMessage(connectionFailurePrefixes)
	connectionErrorKind := retryclient.Transient
	if isUnconnected {
		connectionErrorKind = retryclient.ClassifyConnectionMessage(s.Message())
	}
	if connectionErrorKind == retryclient.InvalidAddress || isClientError(a, s) {
		o.Local = true
		return o
	}

	// The channel had a connection, so the error is from call credentials.
	isCredentialsError := a.wasNeverSent() && code == codes.Unavailable && !isUnconnected
	o.Failure = !isCredentialsError && c.isFailure(a.err)
	o.Timeout = code == codes.DeadlineExceeded
	o.Conflict = code == codes.AlreadyExists || code == codes.FailedPrecondition || code == codes.Aborted
	o.InProgress = code == codes.Aborted && c.settings.Retryable == nil
	o.Retryable = c.isRetryable(a, code, pushback)
	if !pushback.forbidsRetry {
		delay, hasRetryInfo := findRetryInfo(s)
		o.RetryAfter = max(delay, pushback.delay)
		o.Throttled = code == codes.ResourceExhausted || hasRetryInfo || pushback.allowsRetry
	}
	switch {
	case a.header != nil:
		o.RetryBlocker = "the server had sent its headers"
	case pushback.forbidsRetry:
		o.RetryBlocker = "grpc-retry-pushback-ms is negative or malformed"
	case connectionErrorKind == retryclient.Persistent:
		o.RetryBlocker = "a certificate, a DNS record or a setting must change first"
	}
	return o
}

// getDelivery returns what a failed attempt proves about its effect. Only this
// connection's own signals prove that there was none. RetryInfo is not one of them:
// it is part of the status, which a handler may forward after it has acted.
func getDelivery(a *attempt, code codes.Code, pushback pushback) retryclient.Delivery {
	switch {
	case a.isUnopened, a.wasNeverSent(), errors.Is(a.err, errRequestUnwritten),
		pushback.allowsRetry && a.header == nil,
		a.hasLocalMessage(refusedStreamPrefixes), a.hasLocalMessage(connectionFailurePrefixes),
		a.hasLocalMessage(invalidRequestPrefixes):
		return retryclient.Unprocessed
	case code == codes.Unavailable, code == codes.DeadlineExceeded, code == codes.Canceled:
		return retryclient.NoResponse // a proxy sends these while the server may still be running
	case a.isFinished && !a.hasServerStatus():
		return retryclient.NoResponse // grpc derived the code from a stream reset or an HTTP status
	case isAmbiguousCode(code):
		return retryclient.ServerError
	default:
		return retryclient.Declined
	}
}

// isAmbiguousCode reports whether a write that fails with code may have been applied.
// RESOURCE_EXHAUSTED is also the code of a response that is too large.
func isAmbiguousCode(code codes.Code) bool {
	return isFailureCode(code) || code == codes.Canceled || code == codes.ResourceExhausted
}

// isClientError reports whether the attempt failed for a reason that says nothing about
// the service and that a retry cannot fix: an invalid call, or a load balancer's drop.
func isClientError(a *attempt, s *status.Status) bool {
	switch code := s.Code(); {
	case code == codes.DeadlineExceeded:
		return false
	case a.wasNeverSent():
		return code != codes.Unavailable || isDropMessage(s.Message())
	default:
		// An oversized message has the code of a rate limit, at either end.
		isOversized := code == codes.ResourceExhausted && strings.Contains(s.Message(), " larger than max")
		return isOversized || a.hasLocalMessage(invalidRequestPrefixes)
	}
}

// isDropMessage reports whether a load balancer dropped an attempt that was never sent.
// Only the message distinguishes that from an error of a connection or of credentials.
// A drop that is not recognized is retried, which sends nothing twice.
func isDropMessage(message string) bool {
	return dropPattern.MatchString(message) && !connectionPattern.MatchString(message)
}

var (
	dropPattern       = regexp.MustCompile(`(?i)\bdrop(ped|ping)?\b|^max requests \d+ exceeded`) // the second is xDS circuit breaking
	connectionPattern = regexp.MustCompile(`(?i)connect|resolv|lookup`)                          // such a message may quote a host or a dialer
)

// isRetryable reports whether another attempt might end differently.
func (c *call) isRetryable(a *attempt, code codes.Code, pushback pushback) bool {
	switch {
	case c.settings.Retryable != nil:
		return c.settings.Retryable(a.err)
	case code == codes.DeadlineExceeded:
		return a.isTimedOut
	case code == codes.ResourceExhausted && (pushback.allowsRetry || c.Policy.Throttle != nil):
		return true
	default:
		return DefaultRetryable(a.err)
	}
}

func (c *call) isFailure(err error) bool {
	if c.settings.IsFailure != nil {
		return c.settings.IsFailure(err)
	}
	return DefaultIsFailure(err)
}

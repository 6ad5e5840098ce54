// Package retrygrpc adds retries, breakers, throttling, concurrency limits and hedging
// to a gRPC client.
//
//	var retries retrygrpc.Interceptor
//	conn, err := grpc.NewClient(target, credentials,
//		grpc.WithChainUnaryInterceptor(retries.Unary),
//		grpc.WithChainStreamInterceptor(retries.Stream))
//
// By default a call that fails with UNAVAILABLE is retried within the limits of
// [retry.Policy.ForService], and each target has a [retry.Budget]. A delay from
// pushback or RetryInfo is obeyed. Nothing is retried once the server's response
// headers have arrived.
//
// UNAVAILABLE does not mean that a call had no effect. So a method that is not
// idempotent is resent only if it was never sent, its stream was refused, or the server
// sent the trailer grpc-retry-pushback-ms. To have a method retried in every case, give
// it the option idempotency_level in its .proto file, or set [Interceptor.Idempotent].
//
// The status package finds the server's own status in a returned error. The error of a
// write that may have been applied also matches [retry.ErrOutcomeUnknown]. A breaker's
// rejection is UNAVAILABLE, and matches [retry.ErrOpen].
package retrygrpc

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
)

// An Interceptor provides two client interceptors, its methods
// [Interceptor.Unary] and [Interceptor.Stream]. Most clients install both.
//
// The zero value is ready for use, and safe for concurrent use. Don't change or
// copy an Interceptor after its first use.
type Interceptor struct {
	// Policy decides when to retry and when to stop. What it leaves out is filled
	// in by [retry.Policy.ForService], with the call's key as the Name.
	//
	// Its AttemptTimeout limits each attempt of a unary call. For a stream, it limits
	// the part that can be retried; see [Interceptor.Stream].
	Policy retry.Policy
	// PolicyFor, if set, is used in place of Policy. It is given the key of each
	// call. A policy from [WithPolicy] takes precedence.
	PolicyFor func(key string) retry.Policy
	// Key names the service that a call is for. Each key has its own breaker,
	// budget, throttle, limiter and hedger. The default is [DefaultKey].
	Key func(target, method string) string

	// Idempotent reports whether a method, such as "/shop.Orders/Get", is safe to
	// run more than once. The default is [DefaultIdempotent].
	Idempotent func(method string) bool
	// Retryable reports whether an error is worth another attempt. The method must
	// still be safe to send again, and Policy.If can still decline.
	//
	// If Retryable is nil, the errors of [DefaultRetryable] are retried, and so
	// are these, which the error alone doesn't show:
	//   - an attempt that exceeded AttemptTimeout
	//   - RESOURCE_EXHAUSTED with pushback, or when there is a throttle
	//   - ABORTED after an attempt that may still be running
	Retryable func(error) bool

	// Breakers, if set, guards each attempt with the breaker for the call's key,
	// unless the policy has one.
	Breakers *retry.Group
	// IsFailure reports whether an error counts against the breaker. It decides on
	// timeouts too. The default is [DefaultIsFailure].
	IsFailure func(error) bool

	// DisableBudget turns off the [retry.Budget] that each key has when the
	// policy has none.
	DisableBudget bool
	// Throttle gives each key a [retry.Throttle], unless the policy has one. It
	// learns the service's rate limit from RESOURCE_EXHAUSTED and from pushback
	// and RetryInfo delays, and spaces all attempts to fit it.
	Throttle bool
	// LimitConcurrency gives each key a [retry.Limiter], unless the policy has one. A
	// stream counts against the limit only until it is established.
	LimitConcurrency bool
	// Hedge gives each key a [retry.Hedger] with this Extra, such as 0.05. It
	// sends a hedged attempt of an idempotent unary call that is unusually slow.
	// 0 is off. A value outside 0 to 1 fails each call with INTERNAL.
	Hedge float64

	services retryclient.Services
}

// DefaultKey returns the target, without any user info or query.
func DefaultKey(target, _ string) string { return retryclient.RedactName(target) }

// DefaultRetryable accepts UNAVAILABLE, and RESOURCE_EXHAUSTED that has a
// RetryInfo among its details.
func DefaultRetryable(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable:
		return true
	case codes.ResourceExhausted:
		_, found := findRetryInfo(status.Convert(err))
		return found
	default:
		return false
	}
}

// DefaultIsFailure accepts the codes that are the server's fault: UNAVAILABLE,
// DEADLINE_EXCEEDED, INTERNAL, UNKNOWN and DATA_LOSS.
func DefaultIsFailure(err error) bool { return isFailureCode(status.Code(err)) }

func isFailureCode(code codes.Code) bool {
	switch code {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Internal, codes.Unknown, codes.DataLoss:
		return true
	default:
		return false
	}
}

type policyKey struct{}

// WithPolicy returns a context whose calls use p in place of the Interceptor's
// Policy or PolicyFor. What p leaves out gets the same defaults. If p has no
// OnEvent, it uses the hook of the policy that it replaces.
func WithPolicy(ctx context.Context, p retry.Policy) context.Context {
	return context.WithValue(ctx, policyKey{}, &p)
}

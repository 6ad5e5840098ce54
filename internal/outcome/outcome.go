// Package outcome is the classification of one attempt. An attempt is classified
// once, and the retry loop, budget, breaker, throttle, limiter and balancer all
// read the result.
package outcome

import (
	"context"
	"time"
)

// A Class says how an attempt ended.
type Class uint8

// The classes.
const (
	// Excluded says nothing about the service: the attempt was rejected by a breaker,
	// a throttle or a limiter, or failed because of an error in this process.
	Excluded Class = iota
	// Canceled means that the caller canceled the attempt.
	Canceled
	// Success is an attempt that returned no error.
	Success
	// ErrorResponse is a definite response that is an error, such as "not found".
	ErrorResponse
	// Progress did useful work before it failed, so its duration is not a latency.
	Progress
	// Throttled is a rejection by a service that is over its limit, such as 429
	// or 503, or any error with a Retry-After delay.
	Throttled
	// Timeout means that the attempt's timeout or the caller's deadline expired.
	Timeout
	// Failure is any other error.
	Failure
)

// IsResponse reports whether the service handled the attempt.
func (c Class) IsResponse() bool { return c == Success || c == ErrorResponse }

// Health is the evidence that an attempt gives to a breaker or a balancer. It is
// separate from Class because the user's IsFailure decides it: by default, 429 and
// 503 are both Throttled, but only 503 is Unhealthy.
type Health uint8

// The values of Health.
const (
	Unknown Health = iota
	Healthy
	Unhealthy
)

// An Outcome is the classification of one attempt.
type Outcome struct {
	Class  Class
	Health Health

	// IsRepeatedFailure means that the breaker has already counted a failure of
	// this call. A closed breaker with the default trip does not count another.
	IsRepeatedFailure bool
	// IsProvisional means that a success is counted later, when its body ends. Only
	// a half-open breaker counts it now.
	IsProvisional bool
}

// A Report is the result of an op that classifies its own attempts, as package
// retryclient does. The retry loop uses it in place of classifying the error.
type Report struct {
	Outcome
	// IsFinal means that the error must not be retried.
	IsFinal bool
	// IsDeclined means that a predicate declined the error, so it is expected.
	IsDeclined bool
	// QueueWait is the time that the op spent in a queue before it sent the
	// request. It counts neither as latency nor against MaxElapsed.
	QueueWait time.Duration
	// BeforeRetry, if set, is called when a retry is scheduled, before its delay.
	BeforeRetry func(context.Context)
}

// Package retry is for calls that can fail. It has backoff schedules, a retry
// loop and a circuit breaker.
//
//	s := retry.Exponential(2).Cap(5 * time.Second).Jitter(0.2).Limit(10)
//	user, err := retry.Do(ctx, s, fetchUser)
//
// For HTTP or gRPC, start with the package retryhttp or retrygrpc, which does all of
// this for you. The package retryclient is for writing a client of another protocol.
//
// # Three ideas
//
// A [Schedule] is a value. It maps a retry number to a range of delays. Build one
// from a source such as [Exponential], and refine it with methods such as
// [Schedule.Cap]. It reads and writes itself as text, for flags and settings.
//
// An [Op] is a function. [Guard], [With], [Hedge], [Failover] and [Fallback] each
// take an Op and return one. How you nest them decides what each one covers:
//
//	retry.Do(ctx, retry.Policy{Breaker: &db}, fetchUser) // a breaker around each attempt
//	db.Do(ctx, retry.With(s, fetchUser))                 // a breaker around the whole run
//
// State lives in structs whose zero values are ready for use: [Breaker], [Group],
// [Budget], [Throttle], [Limiter], [Balancer], [Hedger] and [Pacer]. Set one up with a
// literal, and share it between goroutines. Don't copy it or set its fields after
// its first use.
//
// # Which errors are retried
//
// Every error is retried, unless you say otherwise. A [Policy] adds a predicate,
// time limits, a breaker and a hook to a schedule. The op can also mark the error that
// it returns, with [Permanent], [After] or [Progress]. When [Do] gives up, it returns
// an [*Error] that says why and wraps the last error.
//
// # When retrying does harm
//
// Retry only what is safe to run twice.
//
// Retries add load just when a service can least bear it. Three layers that each
// make five attempts send 125 calls to a service that is down. A [Budget] delays
// retries while they keep failing. A [Breaker] stops first attempts too. A [Throttle]
// limits the rate of attempts, and a [Limiter] their concurrency. A [Balancer] sends
// them to another endpoint.
//
// # Testing
//
// There is no clock to inject. Run the test under [testing/synctest], and every
// wait is instant and exact.
package retry

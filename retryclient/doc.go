// Package retryclient is the engine under the HTTP and gRPC clients. Use it to give a
// client for another protocol the same retries, budgets, breakers, throttling,
// concurrency limits and hedging.
//
// A client keeps one [Config] and one [Services]. For each request it makes a [Call],
// and runs it with a function that sends one attempt and describes it as an [Outcome]:
//
//	call, err := services.NewCall(&config, host, nil)
//	if err != nil {
//		return err
//	}
//	call.Idempotency = retryclient.Idempotent
//	return call.Run(ctx, func(ctx context.Context) retryclient.Outcome {
//		err := send(ctx, request)
//		isUnavailable := errors.Is(err, errUnavailable)
//		return retryclient.Outcome{Err: err, Failure: isUnavailable, Retryable: isUnavailable}
//	})
//
// The protocol states facts, and the engine decides. It resends a request only if the
// outcome is Retryable, and either the request is idempotent or the outcome proves that
// it was [Unprocessed]. The zero value of every field is the safe one.
package retryclient

// Package retryotel turns the events of policies, breakers, hedgers and balancers
// into OpenTelemetry metrics. It also adds an event to the caller's span for each
// retry that is sent. The page docs/observing.md lists the metrics.
//
// No attribute holds an error's text. Names are bounded in number and length.
package retryotel

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/retry/retry"
)

// Hook returns a function to use as the OnEvent of any number of policies,
// breakers, hedgers and balancers. A nil provider means the global one.
//
// Make one hook and share it, since each hook has its own limit on names. The
// hook keeps no breaker, throttle or limiter alive.
func Hook(provider metric.MeterProvider) (func(context.Context, retry.Event), error) {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	meter := provider.Meter("github.com/retry/retry/retryotel")
	h := new(hook)
	err := h.createCounters(meter)
	if err != nil {
		return nil, err
	}
	err = h.gauges.register(meter)
	if err != nil {
		return nil, err
	}
	return h.recordEvent, nil
}

type hook struct {
	retries, recoveries, giveUps          metric.Int64Counter
	resumes, bodyFailures                 metric.Int64Counter
	hedges, hedgeWins                     metric.Int64Counter
	rejections, storeFailures             metric.Int64Counter
	endpointEjections, endpointRecoveries metric.Int64Counter
	delays, budgetWaits                   metric.Float64Counter
	throttleWaits, limiterWaits           metric.Float64Counter

	attributeCache attributeCache
	gauges         gauges
}

func (h *hook) createCounters(meter metric.Meter) (err error) {
	newCounter := func(name, unit, description string) metric.Int64Counter {
		counter, createErr := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		err = errors.Join(err, createErr)
		return counter
	}
	newSecondsCounter := func(name, description string) metric.Float64Counter {
		counter, createErr := meter.Float64Counter(name, metric.WithUnit("s"), metric.WithDescription(description))
		err = errors.Join(err, createErr)
		return counter
	}
	h.retries = newCounter("retry.retries", "{retry}", "Retries that were sent.")
	h.recoveries = newCounter("retry.recoveries", "{run}", "Runs that succeeded after a retry.")
	h.giveUps = newCounter("retry.give_ups", "{run}", "Runs that ended in failure, by reason.")
	h.resumes = newCounter("retry.resumes", "{resume}", "Response bodies that were resumed after a truncation or a stall.")
	h.bodyFailures = newCounter("retry.body.failures", "{failure}", "Response bodies that failed and were not resumed.")
	h.hedges = newCounter("retry.hedges", "{attempt}", "Hedged attempts that were started.")
	h.hedgeWins = newCounter("retry.hedge.wins", "{attempt}", "Hedged attempts that gave the result.")
	h.rejections = newCounter("retry.breaker.rejections", "{call}", "Calls that a breaker rejected.")
	h.storeFailures = newCounter("retry.breaker.store_failures", "{failure}", "Failures to sync with a store.")
	h.endpointEjections = newCounter("retry.balancer.ejections", "{ejection}", "Times that a balancer ejected an endpoint.")
	h.endpointRecoveries = newCounter("retry.balancer.recoveries", "{recovery}", "Times that an ejected endpoint recovered.")
	h.delays = newSecondsCounter("retry.wait.time", "Total delay before the retries that were sent.")
	h.budgetWaits = newSecondsCounter("retry.budget.wait.time", "Total time that retries waited for a budget.")
	h.throttleWaits = newSecondsCounter("retry.throttle.wait.time", "Total time that attempts waited for a throttle.")
	h.limiterWaits = newSecondsCounter("retry.limiter.wait.time", "Total time that attempts waited for a limiter.")
	return err
}

func (h *hook) recordEvent(ctx context.Context, e retry.Event) {
	switch e.Kind {
	case retry.BreakerStarted:
		h.gauges.breakers.add(e.Name, e.Breaker, e.To != retry.Closed)
	case retry.StateChanged:
		h.gauges.breakers.update(e.Name, e.Breaker, e.To != retry.Closed)
	case retry.BreakerDropped:
		h.gauges.breakers.remove(e.Name, e.Breaker)
	case retry.LimiterStarted:
		h.gauges.limiters.add(e.Name, e.Limiter, false)
	default:
		h.gauges.throttles.add(e.Name, e.Throttle, false) // add ignores nil
		h.gauges.limiters.add(e.Name, e.Limiter, false)
		h.updateCounters(ctx, e)
	}
}

func (h *hook) updateCounters(ctx context.Context, e retry.Event) {
	attributes := h.attributeCache.getAttributes(e.Name)
	switch e.Kind {
	case retry.RetryStarted:
		h.retries.Add(ctx, 1, attributes.plain...)
		h.delays.Add(ctx, e.Delay.Seconds(), attributes.plain...)
		addSpanEvent(ctx, attributes.name, e)
	case retry.Recovered:
		h.recoveries.Add(ctx, 1, attributes.plain...)
	case retry.GaveUp:
		h.giveUps.Add(ctx, 1, attributes.byReason[findReasonIndex(e.Err)]...)
	case retry.BudgetWaited:
		h.budgetWaits.Add(ctx, e.Delay.Seconds(), attributes.plain...)
	case retry.Throttled:
		h.throttleWaits.Add(ctx, e.Delay.Seconds(), attributes.plain...)
	case retry.LimiterWaited:
		h.limiterWaits.Add(ctx, e.Delay.Seconds(), attributes.plain...)
	case retry.Hedged:
		h.hedges.Add(ctx, 1, attributes.plain...)
	case retry.HedgeWon:
		h.hedgeWins.Add(ctx, 1, attributes.plain...)
	case retry.Resumed:
		h.resumes.Add(ctx, 1, attributes.plain...)
	case retry.BodyFailed:
		h.bodyFailures.Add(ctx, 1, attributes.plain...)
	case retry.Rejected:
		h.rejections.Add(ctx, 1, attributes.plain...)
	case retry.EndpointEjected: // with no attribute for the endpoint, since addresses are unbounded
		h.endpointEjections.Add(ctx, 1, attributes.plain...)
	case retry.EndpointRecovered:
		h.endpointRecoveries.Add(ctx, 1, attributes.plain...)
	case retry.StoreFailed:
		h.storeFailures.Add(ctx, 1, attributes.plain...)
	}
}

func addSpanEvent(ctx context.Context, name attribute.KeyValue, e retry.Event) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() {
		return
	}
	attempt, delay := attribute.Int("retry.attempt", e.Attempt), attribute.Float64("retry.delay", e.Delay.Seconds())
	span.AddEvent("retry", trace.WithAttributes(name, attempt, delay))
}

// reasons are the values of the attribute retry.reason. The first that matches
// is used, and the last is for an error that matches none.
var reasons = [...]struct {
	name string
	err  error
}{
	{"canceled", context.Canceled},
	{"budget", retry.ErrBudget},
	{"not_admitted", retry.ErrNotAdmitted},
	{"open", retry.ErrOpen},
	{"exhausted", retry.ErrExhausted},
	{"deadline", context.DeadlineExceeded},
	{"not_retryable", nil},
}

// findReasonIndex returns an index into reasons.
func findReasonIndex(err error) int {
	if e, ok := err.(*retry.Error); ok { //nolint:errorlint // a wrapped one is from an inner loop
		for i, reason := range reasons {
			if errors.Is(e.Reason, reason.err) {
				return i
			}
		}
	}
	return len(reasons) - 1
}

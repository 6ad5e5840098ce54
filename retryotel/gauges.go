package retryotel

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"go.opentelemetry.io/otel/metric"

	"github.com/retry/retry"
)

// gauges reads the values of breakers, throttles and limiters at each collection. A value
// that was recorded at an event would go stale: a cooldown ends with no event, and
// so does the life of a breaker.
type gauges struct {
	state, limit, inFlight, queued metric.Int64ObservableGauge
	rate                           metric.Float64ObservableGauge

	breakers  weakRegistry[retry.Breaker]
	throttles weakRegistry[retry.Throttle]
	limiters  weakRegistry[retry.Limiter]
}

func (g *gauges) register(meter metric.Meter) error {
	var err error
	g.rate, err = meter.Float64ObservableGauge("retry.throttle.rate",
		metric.WithUnit("{attempt}/s"), metric.WithDescription("The rate that a throttle allows, while it is limiting."))
	newGauge := func(name, unit, description string) metric.Int64ObservableGauge {
		gauge, createErr := meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		err = errors.Join(err, createErr)
		return gauge
	}
	g.state = newGauge("retry.breaker.state", "", "0 is closed, 1 is open, 2 is half-open.")
	g.limit = newGauge("retry.limiter.limit", "{attempt}", "The attempts that a limiter allows in flight.")
	g.inFlight = newGauge("retry.limiter.in_flight", "{attempt}", "The attempts that hold a slot of a limiter.")
	g.queued = newGauge("retry.limiter.queued", "{attempt}", "The attempts that are waiting for a slot of a limiter.")
	if err != nil {
		return err
	}
	_, err = meter.RegisterCallback(g.observe, g.state, g.rate, g.limit, g.inFlight, g.queued)
	return err
}

func (g *gauges) observe(_ context.Context, observer metric.Observer) error {
	g.observeStates(observer)
	g.observeRates(observer)
	g.observeLimiters(observer)
	return nil
}

// observeStates reports up to maxNames breakers. Those last reported closed come
// last, so that no number of healthy services hides one that is down.
func (g *gauges) observeStates(observer metric.Observer) {
	breakers := g.breakers.listValues()
	breakers = breakers[:min(len(breakers), maxNames)]

	// An idle breaker that is shared waits briefly for its store, so all are read concurrently.
	states := make([]retry.State, len(breakers))
	var wg sync.WaitGroup
	for i, b := range breakers {
		wg.Go(func() { states[i] = b.value.State() })
	}
	wg.Wait()

	for i, b := range breakers {
		observer.ObserveInt64(g.state, int64(states[i]), metric.WithAttributes(nameKey.String(b.name)))
	}
}

// observeRates reports up to maxNames of the throttles that are limiting.
func (g *gauges) observeRates(observer metric.Observer) {
	reported := 0
	for _, t := range g.throttles.listValues() {
		if rate, limiting := t.value.Rate(); limiting && reported < maxNames {
			observer.ObserveFloat64(g.rate, rate, metric.WithAttributes(nameKey.String(t.name)))
			reported++
		}
	}
}

// observeLimiters reports up to maxNames limiters, starting with the longest queues.
func (g *gauges) observeLimiters(observer metric.Observer) {
	type snapshot struct {
		name string
		retry.LimiterStats
	}
	var snapshots []snapshot
	for _, l := range g.limiters.listValues() {
		snapshots = append(snapshots, snapshot{l.name, l.value.Stats()})
	}
	slices.SortStableFunc(snapshots, func(a, b snapshot) int { return cmp.Compare(b.Queued, a.Queued) })
	for _, s := range snapshots[:min(len(snapshots), maxNames)] {
		attributes := metric.WithAttributes(nameKey.String(s.name))
		observer.ObserveInt64(g.limit, int64(s.Limit), attributes)
		observer.ObserveInt64(g.inFlight, int64(s.InFlight), attributes)
		observer.ObserveInt64(g.queued, int64(s.Queued), attributes)
	}
}

package retryotel_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/retry/retry"
	"github.com/retry/retry/retryotel"
)

var errSecret = errors.New("secret")

func fail(context.Context) error { return errSecret }

// newMeteredHook returns a hook, and a way to read each series that it has made.
func newMeteredHook(t *testing.T) (hook func(context.Context, retry.Event), readMetrics func() map[string]float64) {
	t.Helper()
	reader := metric.NewManualReader()
	hook, err := retryotel.Hook(metric.NewMeterProvider(metric.WithReader(reader)))
	require.NoError(t, err)
	return hook, func() map[string]float64 {
		var data metricdata.ResourceMetrics
		require.NoError(t, reader.Collect(t.Context(), &data))
		series := map[string]float64{}
		var metrics []metricdata.Metrics
		for _, scope := range data.ScopeMetrics {
			metrics = append(metrics, scope.Metrics...)
		}
		for _, m := range metrics {
			switch d := m.Data.(type) {
			case metricdata.Sum[int64]:
				addDataPoints(series, m.Name, d.DataPoints)
			case metricdata.Sum[float64]:
				addDataPoints(series, m.Name, d.DataPoints)
			case metricdata.Gauge[float64]:
				addDataPoints(series, m.Name, d.DataPoints)
			case metricdata.Gauge[int64]:
				addDataPoints(series, m.Name, d.DataPoints)
			}
		}
		return series
	}
}

func addDataPoints[N int64 | float64](series map[string]float64, name string, points []metricdata.DataPoint[N]) {
	for _, p := range points {
		key := name
		for _, a := range p.Attributes.ToSlice() {
			key += " " + a.Value.AsString()
		}
		series[key] = float64(p.Value)
	}
}

func TestHook_CountsEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, readMetrics := newMeteredHook(t)
		p := retry.Policy{Name: "api", Schedule: retry.Steps(time.Second), OnEvent: hook}
		b := &retry.Breaker{Name: "db", Trip: retry.Consecutive(1), OnEvent: hook}
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		short, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()

		_ = retry.Run(short, p, fail)
		_ = retry.Run(cancelled, p, fail)
		_ = retry.Run(t.Context(), p, func(context.Context) error { return context.DeadlineExceeded })
		guarded := p
		guarded.Breaker = b
		_ = retry.Run(t.Context(), guarded, fail) // the breaker rejects the retry
		hook(t.Context(), retry.Event{Kind: retry.GaveUp, Name: "api", Err: &retry.Error{Reason: retry.ErrBudget}})
		_ = retry.Run(t.Context(), p, func(context.Context) error { return retry.Permanent(errSecret) })
		hook(t.Context(), retry.Event{Kind: retry.Recovered, Name: "api"})
		hook(t.Context(), retry.Event{Kind: retry.StoreFailed, Name: "db", Err: errSecret})
		hook(t.Context(), retry.Event{Kind: retry.BodyFailed, Name: "api", Err: errSecret})
		assert.Equal(t, map[string]float64{
			"retry.retries api": 1, "retry.wait.time api": 1, "retry.body.failures api": 1, "retry.recoveries api": 1,
			"retry.give_ups api deadline": 1, "retry.give_ups api canceled": 1, "retry.give_ups api exhausted": 1,
			"retry.give_ups api open": 1, "retry.give_ups api budget": 1, "retry.give_ups api not_retryable": 1,
			"retry.breaker.state db": 1, "retry.breaker.rejections db": 1, "retry.breaker.store_failures db": 1,
		}, readMetrics())
		b.Reset()
		assert.Subset(t, readMetrics(), series{"retry.breaker.state db": closed})
		runtime.KeepAlive(b)
	})
}

func TestHook_BoundsAndRedactsNames(t *testing.T) {
	hook, readMetrics := newMeteredHook(t)
	names := []string{"https://ann:secret@a.test/x?token=secret", "https://a.test/x?other", strings.Repeat("é", 500), "\xff"}
	for i := range 1000 {
		names = append(names, fmt.Sprint(i))
	}
	for _, name := range names {
		hook(t.Context(), retry.Event{Kind: retry.Rejected, Name: name})
	}
	series := readMetrics()
	assert.Len(t, series, 201)
	for name, expected := range map[string]int{"https://a.test/x": 2, strings.Repeat("é", 128): 1, "\uFFFD": 1, "_OTHER": 803} {
		assert.Equal(t, expected, int(series["retry.breaker.rejections "+name]), name)
	}
}

func TestHook_AddsSpanEventForEachRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook, err := retryotel.Hook(nil)
		require.NoError(t, err)
		spans := tracetest.NewSpanRecorder()
		ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "checkout")
		_ = retry.Run(ctx, retry.Policy{Name: "api", Schedule: retry.Linear(time.Second).Limit(2), OnEvent: hook}, fail)
		span.End()
		events := spans.Ended()[0].Events()
		require.Len(t, events, 2)
		assert.Equal(t, "retry", events[1].Name)
		assert.Equal(t, []attribute.KeyValue{
			attribute.String("retry.name", "api"), attribute.Int("retry.attempt", 2), attribute.Float64("retry.delay", 2),
		}, events[1].Attributes)
	})
}

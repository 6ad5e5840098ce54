package retryotel_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/retry/retry"
	"github.com/retry/retry/retryotel"
)

// One hook that feeds Prometheus and writes a log.
func Example() {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		log.Panic(err)
	}
	recordMetrics, err := retryotel.Hook(metric.NewMeterProvider(metric.WithReader(reader)))
	if err != nil {
		log.Panic(err)
	}
	writeLog := retry.Log(slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: removeTimeAttrs})))
	policy := retry.Policy{Name: "db", Schedule: retry.Steps(time.Millisecond), OnEvent: func(ctx context.Context, e retry.Event) {
		recordMetrics(ctx, e)
		writeLog(ctx, e)
	}}
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{}) // for http.Handle("/metrics", metrics)

	ctx := context.Background()
	_ = retry.Run(ctx, policy, func(context.Context) error { return errors.New("no route") })

	scrape := httptest.NewRecorder()
	metrics.ServeHTTP(scrape, httptest.NewRequestWithContext(ctx, http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if strings.HasPrefix(line, "retry_") {
			fmt.Print(line)
		}
	}
	// Output:
	// level=INFO msg="retry: retrying" name=db attempt=1 delay=1ms error="no route"
	// level=WARN msg="retry: gave up" name=db attempt=2 error="retry: \"db\" gave up after 2 attempts (retry limit reached): no route"
	// retry_give_ups_total{retry_name="db",retry_reason="exhausted"} 1
	// retry_retries_total{retry_name="db"} 1
	// retry_wait_time_seconds_total{retry_name="db"} 0.001
}

func removeTimeAttrs(_ []string, a slog.Attr) slog.Attr {
	if a.Key == slog.TimeKey || a.Key == "elapsed" {
		return slog.Attr{}
	}
	return a
}

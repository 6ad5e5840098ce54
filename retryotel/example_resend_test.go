package retryotel_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/retry/retry/retryhttp"
)

// resendCounter goes inside otelhttp, where a request carries the span of its attempt.
type resendCounter struct{ base http.RoundTripper }

func (c resendCounter) RoundTrip(req *http.Request) (*http.Response, error) {
	if resends := retryhttp.Attempt(req) - 1; resends > 0 {
		trace.SpanFromContext(req.Context()).SetAttributes(attribute.Int("http.request.resend_count", resends))
	}
	return c.base.RoundTrip(req)
}

// Each attempt of an HTTP request gets a span, and each retry's span has the attribute
// http.request.resend_count.
func Example_resendCount() {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) < 3 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()

	spans := tracetest.NewSpanRecorder()
	tracing := otelhttp.WithTracerProvider(sdk.NewTracerProvider(sdk.WithSpanProcessor(spans)))
	client := &http.Client{Transport: &retryhttp.Transport{
		Base: otelhttp.NewTransport(resendCounter{http.DefaultTransport}, tracing),
	}}

	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Panic(err)
	}
	resp.Body.Close()

	for _, span := range spans.Ended() {
		attributes := attribute.NewSet(span.Attributes()...)
		status, _ := attributes.Value("http.response.status_code")
		if resends, ok := attributes.Value("http.request.resend_count"); ok {
			fmt.Println(status.AsInt64(), "on resend", resends.AsInt64())
		} else {
			fmt.Println(status.AsInt64())
		}
	}
	// Output:
	// 503
	// 503 on resend 1
	// 200 on resend 2
}

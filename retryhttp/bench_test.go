package retryhttp_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// BenchmarkRoundTrip is what the Transport adds to a Base that costs nothing.
func BenchmarkRoundTrip(b *testing.B) {
	for _, c := range []struct {
		name, method string
		protoMajor   int
		transport    *retryhttp.Transport
	}{
		{"GET", "GET", 1, &retryhttp.Transport{}},
		{"GET with PolicyFor", "GET", 1, &retryhttp.Transport{PolicyFor: func(string) retry.Policy { return retry.Policy{} }}},
		{"GET with Throttle", "GET", 1, &retryhttp.Transport{Throttle: true}},
		{"GET with Hedge", "GET", 1, &retryhttp.Transport{Hedge: 0.05}},
		{"GET over HTTP2, which is traced", "GET", 2, &retryhttp.Transport{}},
		{"POST, which is traced", "POST", 1, &retryhttp.Transport{}},
	} {
		b.Run(c.name, func(b *testing.B) {
			ok := &http.Response{StatusCode: http.StatusOK, ProtoMajor: c.protoMajor, Body: http.NoBody}
			c.transport.Base = roundTripperFunc(func(*http.Request) (*http.Response, error) { return ok, nil })
			req := httptest.NewRequestWithContext(b.Context(), c.method, "https://service.test/users/7", nil)
			b.ReportAllocs()
			for b.Loop() {
				_, _ = c.transport.RoundTrip(req) //nolint:bodyclose // it is NoBody
			}
		})
	}
}

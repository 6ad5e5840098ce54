package retryhttp_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry/retryhttp"
)

func TestDefaultRetryAfter_ReadsEachForm(t *testing.T) {
	const none, maxDelay = -1, math.MaxInt64
	date := time.Date(2031, 2, 3, 4, 5, 6, 0, time.UTC)
	later := date.Add(30 * time.Second)
	for _, c := range []struct {
		status   int
		headers  []string
		expected time.Duration
	}{
		{503, []string{"Retry-After", "2.0"}, 2 * time.Second},
		{503, []string{"Retry-After", " 0.25 "}, 250 * time.Millisecond},
		{503, []string{"Retry-After", strings.Repeat("9", 400)}, maxDelay},
		{503, []string{"retry-after-ms", "8000", "Retry-After", "1"}, 8 * time.Second},
		{503, []string{"retry-after-ms", "soon", "Retry-After", "1"}, time.Second},
		{503, []string{"x-ms-retry-after-ms", "1.5"}, 1500 * time.Microsecond},
		{503, []string{"x-amz-retry-after", "20"}, 20 * time.Millisecond},

		{503, []string{"RateLimit", `"default";r=0;t=50`}, 50 * time.Second},
		{503, []string{"RateLimit", `"default";r=0;t=50`, "Retry-After", "1"}, time.Second},
		{429, []string{"RateLimit", `"day";r=9;t=800, "minute"; t=50; r=0`, "RateLimit", `"second";r=0;t=1`}, 50 * time.Second},
		{429, []string{"RateLimit", `"day";r=9;t=800, "minute";r=1;t=50`}, none},
		{429, []string{"RateLimit", `"day";t=800, "minute";t=50`}, 50 * time.Second},
		{503, []string{"RateLimit", `limit=100, remaining=0, reset=50`}, 50 * time.Second},
		{429, []string{"RateLimit", `limit=100;w=60, remaining=3, reset=50`}, none},
		{429, []string{"RateLimit", `default;a=0;w=30`}, 30 * time.Second},
		{429, []string{"RateLimit", `default;a=5;w=30`}, none},
		{503, []string{"RateLimit", `"a\",;r=0;t=9";r=5;t=50`}, none},
		{429, []string{"RateLimit", `"default";r=0;t=-1`}, none},

		{429, []string{"RateLimit-Reset", "7"}, 7 * time.Second},
		{429, []string{"X-RateLimit-Reset", fmt.Sprint(later.Unix())}, 30 * time.Second},
		{429, []string{"X-Rate-Limit-Reset", fmt.Sprint(later.UnixMilli())}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", fmt.Sprint(date.Unix() - 5)}, 0},
		{403, []string{"X-RateLimit-Reset", "7", "X-RateLimit-Remaining", "0.0"}, 7 * time.Second},
		{403, []string{"X-RateLimit-Reset", "7", "X-RateLimit-Remaining", "4999"}, none},
		{500, []string{"X-RateLimit-Reset", "7", "RateLimit-Remaining", "0"}, none},
		{429, []string{"X-RateLimit-Reset", "3000", "X-RateLimit-Remaining", "4999"}, none},
		{503, []string{"X-RateLimit-Reset", "7"}, none},
		{429, []string{"X-Password-Reset", "7"}, none},

		{429, []string{"X-Ratelimit-Reset-Tokens", "40s"}, 40 * time.Second},
		{429, []string{"X-Ratelimit-Reset-Tokens", "6m0s", "X-Ratelimit-Reset-Requests", "20ms"}, 20 * time.Millisecond},
		{429, []string{
			"X-Ratelimit-Reset-Tokens", "1m2.5s", "X-Ratelimit-Remaining-Tokens", "0",
			"X-Ratelimit-Reset-Requests", "50m", "X-Ratelimit-Remaining-Requests", "59",
		}, 62500 * time.Millisecond},
		{429, []string{
			"anthropic-ratelimit-requests-reset", date.Add(time.Second).Format(time.RFC3339), "anthropic-ratelimit-requests-remaining", "0",
			"anthropic-ratelimit-input-tokens-reset", later.Format(time.RFC3339), "anthropic-ratelimit-input-tokens-remaining", "0",
		}, 30 * time.Second},
		{429, []string{
			"X-RateLimit-Reset", fmt.Sprint(later.Unix()), "X-RateLimit-Reset-After", "29.25", "X-RateLimit-Remaining", "0",
		}, 29250 * time.Millisecond},
		{429, []string{"X-RateLimit-Reset-After", "29.25", "X-RateLimit-Remaining", "4"}, none},
		{429, []string{"X-User-Limit-24hour-Reset", "7", "X-User-Limit-24hour-Remaining", "0"}, 7 * time.Second},
		{429, []string{"X-RateLimit-Reset", later.Format(http.TimeFormat)}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "2031-02-03T05:06+01:00"}, 54 * time.Second},
		{429, []string{"X-RateLimit-Reset", "-3s"}, none},
		{429, []string{"X-RateLimit-Reset", fmt.Sprint(later.UnixMicro())}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", fmt.Sprint(later.UnixNano())}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", later.String()}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", later.Format(time.RFC1123)}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "2031-02-03T05:05:36+0100"}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "2031-02-03T04:05:36.000"}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "2031-02-03 04:05:36 UTC"}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "2031-02-03 05:05:36+01:00"}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset", "Mon Feb 03 2031 05:05:36 GMT+0100 (Central European Standard Time)"}, 30 * time.Second},

		{429, []string{"Retry-After", fmt.Sprint(later.Unix())}, 30 * time.Second},
		{429, []string{"Retry-After", fmt.Sprint(later.UnixMilli())}, 30 * time.Second},
		{429, []string{"Retry-After", "999999999"}, 999999999 * time.Second},
		{503, []string{"Retry-After", later.Format(time.RFC3339)}, 30 * time.Second},
		{503, []string{"Retry-After", later.Format(time.RFC1123)}, 30 * time.Second},
		{429, []string{"X-RateLimit-Retry-After", "30"}, 30 * time.Second},
		{429, []string{"X-Retry-After", "30"}, 30 * time.Second},

		{429, []string{"X-Rate-Limit-Time-Reset-Ms", "15000"}, 15 * time.Second},
		{429, []string{"X-RateLimit-Reset-Ms", fmt.Sprint(later.UnixMilli())}, 30 * time.Second},
		{429, []string{"X-RateLimit-Reset-After-Ms", "1500", "X-RateLimit-Remaining", "0"}, 1500 * time.Millisecond},
		{429, []string{"x-ms-user-quota-resets-after", "00:01:03", "x-ms-user-quota-remaining", "0"}, 63 * time.Second},
		{429, []string{"X-RateLimit-UserReset", "7", "X-RateLimit-UserRemaining", "0"}, 7 * time.Second},
		{429, []string{"RateLimit-ResetTime", later.Format(http.TimeFormat), "RateLimit-Remaining", "7"}, none},
		{429, []string{"X-RateLimit-Reset-In", "3000", "X-RateLimit-Remaining", "7"}, none},
		{429, []string{"X-RateLimit-Reset", "1, 86400", "X-RateLimit-Remaining", "0, 1000"}, time.Second},
		{429, []string{"X-RateLimit-Reset", "1, 86400", "X-RateLimit-Remaining", "1, 0"}, 24 * time.Hour},
		{429, []string{"X-RateLimit-Reset", "1, 86400", "X-RateLimit-Remaining", "0, 0", "X-RateLimit-Limit", "50, 0"}, time.Second},
		{429, []string{"X-RateLimit-Reset", "1, 86400"}, time.Second},

		{429, nil, none},
		{429, []string{"Retry-After", "NaN"}, none}, {429, []string{"Retry-After", "Inf"}, none},
		{429, []string{"Retry-After", "1e3"}, none}, {429, []string{"Retry-After", "0x10"}, none},
		{429, []string{"Retry-After", "."}, none}, {429, []string{"Retry-After", "1.2.3"}, none},
		{429, []string{"retry-after-ms", "-8"}, none}, {429, []string{"X-RateLimit-Reset", "1_0"}, none},
	} {
		resp := newResponse(c.status, append(c.headers, "Date", date.Format(http.TimeFormat))...) //nolint:bodyclose // it is NoBody
		delay, ok := retryhttp.DefaultRetryAfter(resp)
		assert.Equal(t, c.expected != none, ok, c)
		assert.Equal(t, max(c.expected, 0), delay, c)
	}
}

func TestDefaultRetryAfter_OrdinaryHeadersAllocateNothing(t *testing.T) {
	resp := &http.Response{StatusCode: http.StatusServiceUnavailable, Header: http.Header{
		"Content-Type": {"text/html"}, "Date": {"Mon, 03 Feb 2031 04:05:06 GMT"}, "Server": {"nginx"},
	}}
	assert.Zero(t, testing.AllocsPerRun(100, func() { retryhttp.DefaultRetryAfter(resp) }))
}

func TestDefaultRetryAfter_NeverNegative(t *testing.T) {
	names := rapid.SampledFrom([]string{"Retry-After", "Retry-After-Ms", "RateLimit", "RateLimit-Reset"})
	values := rapid.StringMatching(`([0-9]{1,25}|[-.,;"\\ ]|;t=|;r=0|reset=|h){0,6}`)
	rapid.Check(t, func(t *rapid.T) {
		delay, _ := retryhttp.DefaultRetryAfter(newResponse(429, names.Draw(t, "name"), values.Draw(t, "value"))) //nolint:bodyclose // it is NoBody
		require.GreaterOrEqual(t, delay, time.Duration(0))
	})
}

// failOnce responds to the first attempt with first, and the rest with 200.
func failOnce(first func() *http.Response) *fakeBase {
	return &fakeBase{serve: func(n int, _ *http.Request) (*http.Response, error) {
		if n == 1 {
			return first(), nil
		}
		return newResponse(200), nil
	}}
}

func TestRetryAfter_HeadersDecideRetry(t *testing.T) {
	const final = -1
	for _, c := range []struct {
		method  string
		status  int
		headers []string
		delay   time.Duration
	}{
		{"GET", 429, []string{"Retry-After", "2.0"}, 2 * time.Second},
		{"POST", 429, []string{"retry-after-ms", "8000"}, 8 * time.Second},
		{"GET", 429, []string{"Retry-After", "30"}, 30 * time.Second},
		{"GET", 429, []string{"retry-after-ms", "86400000"}, final},
		{"GET", 403, []string{"Retry-After", "3"}, 3 * time.Second},
		{"GET", 403, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3"}, 3 * time.Second},
		{"GET", 403, []string{"X-RateLimit-Remaining", "7", "X-RateLimit-Reset", "3"}, final},
		{"GET", 403, nil, final},
		{"GET", 404, []string{"Retry-After", "3"}, final},
		{"GET", 202, []string{"Retry-After", "3", "x-should-retry", "true"}, final},
		{"GET", 500, []string{"x-should-retry", "false"}, final},
		{"GET", 429, []string{"Stripe-Should-Retry", "False", "Retry-After", "1"}, final},
		{"GET", 500, []string{"x-should-retry", "maybe", "Retry-After", "1"}, time.Second},
		{"GET", 409, []string{"x-should-retry", "true", "Retry-After", "1"}, time.Second},
		{"POST", 500, []string{"x-should-retry", "true", "Retry-After", "1"}, time.Second},
		{"POST", 403, []string{"Retry-After", "3"}, 3 * time.Second},
		{"GET", 429, []string{"X-Ratelimit-Reset-Tokens", "40s"}, 40 * time.Second},
		{"GET", 429, []string{"RateLimit", "default;a=0;w=30"}, 30 * time.Second},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := failOnce(func() *http.Response { return newResponse(c.status, c.headers...) })
				req, start := newGetRequest(t.Context(), "http://a.test"), time.Now()
				req.Method = c.method
				actual := sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: base}}, req)
				if c.delay == final {
					assert.Equal(t, c.status, actual.status)
					assert.Zero(t, time.Since(start))
					return
				}
				assert.Equal(t, 200, actual.status)
				assert.WithinRange(t, time.Now(), start.Add(c.delay), start.Add(c.delay+c.delay/10))
			})
		})
	}
}

func TestRetryAfter_MayReadBody(t *testing.T) {
	parseBodyDelay := func(resp *http.Response) (time.Duration, bool) {
		var body struct{ Wait time.Duration }
		err := json.NewDecoder(resp.Body).Decode(&body)
		return body.Wait * time.Second, err == nil
	}
	for _, c := range []struct {
		status        int
		body          string
		expected      result
		expectedDelay time.Duration
	}{
		{429, `{"wait": 7}`, result{status: 200}, 7 * time.Second},
		{403, `{"wait": 7}`, result{status: 200}, 7 * time.Second},
		{403, `forbidden`, result{403, `forbidden`, nil}, 0},
		{429, `{"wait": 86400}`, result{429, `{"wait": 86400}`, nil}, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			base := failOnce(func() *http.Response {
				return withBody(newResponse(c.status, "Retry-After", "15"), strings.NewReader(c.body))
			})
			start := time.Now()
			assert.Equal(t, c.expected, sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: base, RetryAfter: parseBodyDelay}}, newGetRequest(t.Context(), "http://a.test")))
			assert.WithinRange(t, time.Now(), start.Add(c.expectedDelay), start.Add(c.expectedDelay+c.expectedDelay/10))
		})
	}
}

func TestStatusError_IsPassedToIf(t *testing.T) {
	forEachProtocol(t, "503, then 500", respondWith(503, 500), func(t *testing.T, s *testServer) {
		s.Policy.If = func(err error) bool {
			status, ok := errors.AsType[retryhttp.StatusError](err)
			return ok && status.Code == http.StatusServiceUnavailable
		}
		assert.Equal(t, 500, s.send(s.newRequest("PUT", nil)).status)
		assert.EqualValues(t, 2, s.requestCount.Load())
		require.ErrorContains(t, s.events[0].Err, "PUT: status 503 Service Unavailable")

		var status *retryhttp.StatusError
		require.ErrorAs(t, s.lastEvent().Err, &status)
		assert.Equal(t, retryhttp.StatusError{Method: "PUT", Code: 500}, *status)
	})
}

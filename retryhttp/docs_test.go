package retryhttp_test

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp"
)

// parseTable reads the table under a heading of the reference. It maps each `term`
// in a row that starts with prefix to whether the row ends in Yes.
func parseTable(t *testing.T, heading, prefix string) map[string]bool {
	t.Helper()
	page, err := os.ReadFile("../docs/reference.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(page), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n#")
	terms := map[string]bool{}
	for row := range strings.Lines(section) {
		if strings.HasPrefix(row, "| "+prefix) {
			for _, term := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(row, -1) {
				terms[term[1]] = strings.HasSuffix(row, "| Yes |\n")
			}
		}
	}
	require.NotEmpty(t, terms)
	return terms
}

func TestReference_ListsIdempotentMethods(t *testing.T) {
	methods := parseTable(t, "Methods", "")
	for method, expected := range methods {
		assert.Equal(t, expected, retryhttp.DefaultIdempotent(&http.Request{Method: method}), method)
	}
	assert.False(t, retryhttp.DefaultIdempotent(&http.Request{Method: "FROB"}))

	source, err := os.ReadFile("classify.go")
	require.NoError(t, err)
	for _, method := range regexp.MustCompile(`"([A-Z][A-Z-]+)"`).FindAllStringSubmatch(string(source), -1) {
		assert.Contains(t, methods, method[1])
	}
}

func TestReference_ListsRetriedStatuses(t *testing.T) {
	statuses := parseTable(t, "Statuses", "")
	for code := 100; code < 700; code++ {
		expected, listed := statuses[strconv.Itoa(code)]
		assert.Equal(t, expected || !listed && code/100 == 5, retryhttp.DefaultRetryable(&http.Response{StatusCode: code}, nil), code)
	}
}

func TestReference_ListsRetriedAlerts(t *testing.T) {
	alerts := parseTable(t, "TLS alerts", "")
	for alert := range 256 {
		err := &net.OpError{Op: "remote error", Err: tls.AlertError(alert)}
		assert.Equal(t, alerts[strconv.Itoa(alert)], retryhttp.DefaultRetryable(nil, err), alert)
	}
}

func TestReference_ListsRetriedDNSErrors(t *testing.T) {
	for text, expected := range parseTable(t, "DNS errors", "") {
		err := &net.DNSError{Err: text, Name: "a.test", IsNotFound: text == "no such host"}
		assert.Equal(t, expected, retryhttp.DefaultRetryable(nil, &net.OpError{Op: "dial", Err: err}), text)
	}
}

func TestReference_ListsRetriedProxyErrors(t *testing.T) {
	for text, expected := range parseTable(t, "Proxy errors", "SOCKS") {
		assert.Equal(t, expected, retryhttp.DefaultRetryable(nil, &net.OpError{Op: "socks connect", Err: errors.New(text)}), text)
	}
	s := newLoopbackServer(t, "TLS", respondWith(200))
	s.DisableBudget = true
	for phrase, expected := range parseTable(t, "Proxy errors", "CONNECT") {
		proxy := &url.URL{Scheme: "http", Host: startRawServer(t, "HTTP/1.1 599 "+phrase+"\r\n\r\n")}
		s.getBase().Proxy = http.ProxyURL(proxy)
		assert.Equal(t, expected, s.countFailedAttempts(keepUnchanged) > 1, phrase)
	}
}

func TestReference_ListsOnlyParsedHeaders(t *testing.T) {
	for name := range parseTable(t, "Retry-After headers", "") {
		if strings.Contains(name, "-") {
			_, ok := retryhttp.DefaultRetryAfter(newResponse(429, name, "1")) //nolint:bodyclose // it is NoBody
			assert.True(t, ok, name)
		}
	}
}

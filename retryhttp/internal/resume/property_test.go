package resume_test

import (
	"bufio"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry/retryhttp/internal/resume"
)

// A responsePlan says what a server sends for one request, and what it misreports.
type responsePlan struct {
	Version      int
	Bytes        string // which bytes it sends for a Range
	Status       string
	ContentRange string
	Framing      string
	Validator    string
	TruncateAt   int // a percentage of the body; 100 or more doesn't truncate
}

// drawChoice returns the first choice, which is the correct behavior, about half the time.
func drawChoice[T any](t *rapid.T, label string, choices ...T) T {
	if rapid.Bool().Draw(t, label+" is correct") {
		return choices[0]
	}
	return rapid.SampledFrom(choices).Draw(t, label)
}

var anyResponsePlan = rapid.Custom(func(t *rapid.T) responsePlan {
	return responsePlan{
		Version:      drawChoice(t, "version", 0, 1, 2, 3, 4),
		Bytes:        drawChoice(t, "bytes", "requested", "all", "earlier", "shorter", "later"),
		Status:       drawChoice(t, "status", "correct", "200", "206"),
		ContentRange: drawChoice(t, "Content-Range", "correct", "no total", "missing", "echo", "larger total", "invalid"),
		Framing:      drawChoice(t, "framing", "length", "chunked", "close", "larger length"),
		Validator:    drawChoice(t, "validator", "correct", "missing", "weak"),
		TruncateAt:   rapid.IntRange(0, 150).Draw(t, "truncate at"),
	}
})

// isConforming reports whether RFC 9110 allows the response, and it is of version 0.
func (p responsePlan) isConforming() bool {
	return p.Version == 0 && p.Bytes != "later" && p.Bytes != "all" && p.Status == "correct" && p.ContentRange == "correct" &&
		p.Validator == "correct" && (p.Framing == "length" || p.Framing == "chunked")
}

// buildResponse encodes the planned response as HTTP/1.1, and parses it with net/http.
// It omits only the forgeries that satisfy the first proof: other bytes under the same
// strong ETag, with a Content-Range that neither the length nor the body's end contradicts.
func (p responsePlan) buildResponse(req *http.Request, content []byte, validator string) (*http.Response, error) {
	header := http.Header{"Last-Modified": {lastModified}}
	switch {
	case p.Validator == "missing" || validator == "none":
		header = http.Header{}
	case p.Validator == "weak" || validator == "weak":
		header.Set("Etag", `W/"a"`)
	case validator == "strong":
		header.Set("Etag", fmt.Sprintf(`"v%d"`, p.Version))
	case validator == "constant":
		header.Set("Etag", strongETag)
		p.ContentRange = "missing"
	}

	if validator == "constant" && p.Framing == "close" {
		p.Framing = "chunked" // or a longer version could be truncated to the length that the ETag vouches for
	}
	if p.ContentRange == "echo" && p.Bytes == "later" && (p.Framing == "close" || p.Framing == "larger length") {
		p.Framing = "chunked" // or it would look like a truncation of the requested range
	}

	status, first, last := http.StatusOK, 0, len(content)-1
	if count, _ := fmt.Sscanf(req.Header.Get("Range"), "bytes=%d-%d", &first, &last); count > 0 {
		if first >= len(content) {
			return &http.Response{StatusCode: http.StatusRequestedRangeNotSatisfiable, Body: http.NoBody}, nil
		}
		status, first, last = p.selectRange(header, first, min(last, len(content)-1), len(content))
	}
	body := content[first : last+1]

	var wire bytes.Buffer
	fmt.Fprintf(&wire, "HTTP/1.1 %d Status\r\n", status)
	switch p.Framing {
	case "length":
		header.Set("Content-Length", fmt.Sprint(len(body)))
	case "larger length":
		header.Set("Content-Length", fmt.Sprint(len(body)+first+1)) // never the total, which would forge the second proof
	case "chunked":
		header.Set("Transfer-Encoding", "chunked")
	}
	_ = header.Write(&wire)
	wire.WriteString("\r\n")
	isTruncated := p.TruncateAt < 100 && (p.ContentRange != "echo" || p.Framing == "length")
	if isTruncated {
		body = body[:len(body)*p.TruncateAt/99]
	}
	if p.Framing != "chunked" {
		wire.Write(body)
	} else if _, _ = httputil.NewChunkedWriter(&wire).Write(body); !isTruncated {
		wire.WriteString("0\r\n\r\n")
	}
	return http.ReadResponse(bufio.NewReader(&wire), req)
}

// selectRange sets Content-Range, and returns the status and the range that is really sent.
func (p responsePlan) selectRange(header http.Header, requestedFirst, requestedLast, total int) (status, first, last int) {
	status, first, last = http.StatusPartialContent, requestedFirst, requestedLast
	switch p.Bytes {
	case "all":
		status, first, last = http.StatusOK, 0, total-1
	case "earlier":
		first /= 2
	case "shorter":
		last = (first + last) / 2
	case "later":
		first = min(first+1, last)
	}
	_, _ = fmt.Sscan(p.Status, &status)
	if value, ok := map[string]string{
		"correct":      fmt.Sprintf("bytes %d-%d/%d", first, last, total),
		"no total":     fmt.Sprintf("bytes %d-%d/*", first, last),
		"larger total": fmt.Sprintf("bytes %d-%d/%d", first, last, total+1),
		"echo":         fmt.Sprintf("bytes %d-%d/%d", requestedFirst, requestedLast, total),
		"invalid":      fmt.Sprintf("bytes %d-%d/%d", last+1, first, total),
	}[p.ContentRange]; ok {
		header.Set("Content-Range", value)
	}
	return status, first, last
}

// TestMain seeds the property test. To explore, pass -rapid.seed=0. Most plans end in an
// error, so the default of 100 checks is too few.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "3000")); err != nil {
		panic(err)
	}
	m.Run()
}

func TestWrap_DeliversOneVersionOrError(t *testing.T) {
	rapid.Check(t, checkOneVersionOrError)
}

func checkOneVersionOrError(t *rapid.T) {
	size := rapid.IntRange(10, 400).Draw(t, "size")
	base, changeAt := newRandomBytes(0, size), rapid.IntRange(0, size-1).Draw(t, "change at")
	if rapid.Bool().Draw(t, "prefix repeats") {
		clear(base[:size-1])
	}
	versions := [][]byte{
		base, newRandomBytes(1, size), slices.Concat(base[:changeAt], newRandomBytes(2, size-changeAt)),
		slices.Concat(base, []byte("suffix")), slices.Concat([]byte("prefix"), base),
	}
	validator := drawChoice(t, "server's validator", "strong", "none", "weak", "date", "constant")
	plans := slices.Concat(
		[]responsePlan{{0, "requested", "correct", "correct", drawChoice(t, "first framing", "length", "chunked"), "correct", rapid.IntRange(0, 99).Draw(t, "first truncation")}},
		rapid.SliceOfN(anyResponsePlan, 0, 4).Draw(t, "plans"),
		[]responsePlan{{0, "requested", "correct", "correct", "length", "correct", 100}},
	)
	req := &http.Request{Method: http.MethodGet, Header: http.Header{}}
	hasOwnRange := validator != "constant" && drawChoice(t, "own range", false, true)
	if hasOwnRange {
		req.Header.Set("Range", fmt.Sprintf("bytes=2-%d", size-3))
	}

	requestCount := 0
	fetch := func(req *http.Request, _ time.Duration) (*http.Response, error) {
		requestCount++
		plan := plans[min(requestCount, len(plans))-1]
		return plan.buildResponse(req, versions[plan.Version], validator)
	}
	resp, err := fetch(req, 0)
	require.NoError(t, err)
	defer resp.Body.Close()
	resume.Wrap(req, resp, resume.Config{Fetch: fetch, Wait: checkRetryLimit})
	actual, err := io.ReadAll(drawChoice(t, "reader", io.Reader(resp.Body), iotest.OneByteReader(resp.Body)))

	if validator == "strong" {
		versions = versions[:1] // the one that the caller's ETag names
	}
	// Bytes sent under an echoed Content-Range are found to be wrong only at their end.
	mayHaveWrongPrefix := slices.ContainsFunc(plans, func(p responsePlan) bool { return p.ContentRange == "echo" })
	require.True(t, slices.ContainsFunc(versions, func(version []byte) bool {
		if hasOwnRange {
			version = version[2 : size-2]
		}
		return bytes.Equal(version, actual) || err != nil && (mayHaveWrongPrefix || bytes.HasPrefix(version, actual))
	}), "error: %v", err)

	isResumable := validator == "strong" || !hasOwnRange && validator != "constant"
	if isResumable && !slices.ContainsFunc(plans, func(p responsePlan) bool { return !p.isConforming() }) {
		require.NoError(t, err)
	}
}

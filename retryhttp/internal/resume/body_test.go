package resume_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp/internal/resume"
)

const (
	digits       = "0123456789"
	strongETag   = `"a"`
	lastModified = "Thu, 01 Jan 1970 00:00:01 GMT"
)

// A scriptedResponse has headers as name and value pairs.
type scriptedResponse struct {
	status      int
	body        string
	headers     []string
	isTruncated bool
}

func newResponse(status int, body string, headers ...string) scriptedResponse {
	return scriptedResponse{status, body, headers, false}
}

func newTruncated(status int, body string, headers ...string) scriptedResponse {
	return scriptedResponse{status, body, headers, true}
}

func newPartial(body, contentRange string, headers ...string) scriptedResponse {
	return newResponse(206, body, append([]string{"Etag", strongETag, "Content-Range", contentRange}, headers...)...)
}

// serveScript sends the responses in order, and repeats the last.
func serveScript(responses ...scriptedResponse) handler {
	return func(n int, w http.ResponseWriter, _ *http.Request) {
		response := responses[min(n, len(responses))-1]
		writeResponse(w, response.status, response.body, response.headers...)
		if response.isTruncated {
			abortResponse()
		}
	}
}

var (
	truncatedFile    = newTruncated(200, "0123", "Etag", strongETag, "Content-Length", "10")
	truncatedChunked = newTruncated(200, "0123", "Etag", strongETag)
	completeFile     = newResponse(200, digits, "Etag", strongETag, "Content-Length", "10")
)

func TestWrap_ResumesOnProof(t *testing.T) {
	for name, script := range map[string][]scriptedResponse{
		"exact range":            {truncatedFile, newPartial("456789", "bytes 4-9/10")},
		"range starts earlier":   {truncatedFile, newPartial("23456789", "bytes 2-9/10")},
		"range starts at zero":   {truncatedFile, newPartial(digits, "bytes 0-9/10")},
		"ranges end early":       {truncatedFile, newPartial("45", "bytes 4-5/10"), newPartial("6", "bytes 6-6/10"), newPartial("789", "bytes 7-9/10")},
		"range has no total":     {truncatedFile, newPartial("456789", "bytes 4-9/*")},
		"range gives the length": {truncatedChunked, newPartial("456789", "bytes 4-9/10")},
		"length is never given":  {truncatedChunked, newPartial("456789", "bytes 4-9/*"), newResponse(416, ""), completeFile},
		"range starts too late":  {truncatedFile, newPartial("56789", "bytes 5-9/10"), completeFile},
		"range has wrong total":  {truncatedFile, newPartial("xxxxxx", "bytes 4-9/11"), completeFile},
		"range has no ETag":      {truncatedFile, newResponse(206, "xxxxxx", "Content-Range", "bytes 4-9/10"), completeFile},
		"Range is ignored":       {truncatedFile, completeFile},
		"range omits Content-Encoding": {
			newTruncated(200, "0123", "Etag", strongETag, "Content-Length", "10", "Content-Encoding", "br"),
			newPartial("456789", "bytes 4-9/10"),
		},
		"range is of the unencoded resource": {
			newTruncated(200, "0123", "Etag", strongETag, "Content-Encoding", "br"),
			newPartial("xxxxxxxx", "bytes 4-11/12"),
			newResponse(200, digits, "Etag", strongETag, "Content-Encoding", "br"),
		},
		"200 is a range": {
			truncatedFile, newResponse(200, "456789", "Etag", strongETag, "Content-Range", "bytes 4-9/10", "Content-Length", "6"),
		},
		"200 is a range with no length": {
			truncatedChunked, newResponse(200, "456789", "Etag", strongETag, "Content-Range", "bytes 4-9/10"), completeFile,
		},
		"200 is a range with no Content-Range": {truncatedChunked, newResponse(200, "456789", "Etag", strongETag), completeFile},
		"200 echoes the Range, and ignores it": {
			truncatedFile, newResponse(200, digits, "Etag", strongETag, "Content-Range", "bytes 4-9/10", "Content-Length", "10"),
			completeFile,
		},
		"no validator":            {newTruncated(200, "0123"), newResponse(200, digits)},
		"only the end is missing": {newTruncated(200, digits, "Etag", strongETag), newResponse(416, ""), completeFile},
	} {
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, serveScript(script...), func(t *testing.T, d *download) {
				start := time.Now()
				d.requireBody(digits)
				assert.EqualValues(t, len(script), d.requestCount.Load())
				assert.Len(t, d.resumeErrs, 1)
				assert.Equal(t, time.Second, time.Since(start).Round(time.Second), "only a failure is followed by a delay")
			})
		})
	}
}

func TestWrap_FailedResumptionNamesCause(t *testing.T) {
	for name, c := range map[string]struct {
		first, refetch scriptedResponse
		expected       string
	}{
		"signed URL expires": {truncatedFile, newResponse(403, ""), "response has status 403 Forbidden, expected 206"},
		"redirect":           {newTruncated(200, "0123"), newResponse(302, ""), "response has status 302 Found, expected 200"},
		"other ETag":         {truncatedFile, newResponse(200, digits, "Etag", `"b"`), `response has ETag "b", expected "a"`},
		"same ETag, other bytes": {
			truncatedFile, newResponse(200, "x123456789", "Etag", strongETag, "Content-Length", "10"),
			"response differs from the 4 bytes already read",
		},
		"same Last-Modified, longer first line": {
			newTruncated(200, "0123", "Last-Modified", lastModified), newResponse(200, "0"+digits, "Last-Modified", lastModified),
			"response differs from the 4 bytes already read",
		},
		"same Last-Modified, other build": {
			newTruncated(200, "0123", "Last-Modified", lastModified, "Content-Length", "10"),
			newResponse(200, "abcdefghij", "Last-Modified", lastModified, "Content-Length", "10"),
			"response differs from the 4 bytes already read",
		},
		"nginx's ETag for a fixed time, other build": {
			newTruncated(200, "0123", "Etag", `"1-a"`, "Last-Modified", lastModified, "Content-Length", "10"),
			newPartial("efghij", "bytes 4-9/10", "Etag", `"1-a"`), "response has status 206 Partial Content, expected 200",
		},
		"other length": {
			newTruncated(200, "0123", "Content-Length", "10"), newResponse(200, digits+"x", "Content-Length", "11"),
			"response has Content-Length 11, expected 10",
		},
		"other encoding": {
			newTruncated(200, "0123"), newResponse(200, digits, "Content-Encoding", "br"), `response has Content-Encoding "br", expected ""`,
		},
		"other page": {
			newTruncated(200, "0123"), newResponse(200, digits, "X-Next-Page", "3"),
			"response has a different content type, version, checksum or pagination header",
		},
		"shorter than the prefix": {newTruncated(200, "0123"), newResponse(200, "012"), "response ends before that offset"},
		"range is too long":       {truncatedFile, newPartial(digits, "bytes 4-9/10"), "response continues past its expected end at offset 10"},
	} {
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, serveScript(c.first, c.refetch), func(t *testing.T, d *download) {
				actual, err := d.readBody()
				assert.Equal(t, "0123", actual)
				original := d.failures[0].Err
				require.ErrorIs(t, err, original)
				require.EqualError(t, err, fmt.Sprintf("%v (cannot resume body at offset 4: %s)", original, c.expected))
				assert.Equal(t, []error{err}, d.endErrs)
				assert.Empty(t, d.resumeErrs)
			})
		})
	}
}

func TestWrap_FetchErrorNeverMatchesEOF(t *testing.T) {
	runOverEachProtocol(t, serveScript(truncatedFile), func(t *testing.T, d *download) {
		d.config.Fetch = func(*http.Request, time.Duration) (*http.Response, error) { return nil, io.EOF }
		_, err := d.readBody()
		require.ErrorContains(t, err, "cannot resume body at offset 4: EOF")
		require.NotErrorIs(t, err, io.EOF)
	})
}

func TestWrap_CloseDelimitedRefetchNeedsProvenLength(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, headers := range [][]string{nil, {"Content-Length", "10"}} {
			script := serveScript(newTruncated(200, "0123", headers...), newResponse(200, digits, "Transfer-Encoding", "identity"))
			_, err := newDownload(t, "http://example.com", script).readBody()
			require.ErrorContains(t, err, "ends by closing the connection")
		}

		script := serveScript(truncatedFile,
			newPartial("45", "bytes 4-9/10", "Transfer-Encoding", "identity"),
			newPartial("6789", "bytes 6-9/10", "Transfer-Encoding", "identity"))
		newDownload(t, "http://example.com", script).requireBody(digits)
	})
}

func TestWrap_ResumesCallersRange(t *testing.T) {
	first := newTruncated(206, "23", "Etag", strongETag, "Content-Range", "bytes 2-7/10")
	for name, refetch := range map[string]scriptedResponse{
		"exact range":      newPartial("4567", "bytes 4-7/10"),
		"wider range":      newPartial("12345678", "bytes 1-8/10"),
		"Range is ignored": completeFile,
	} {
		t.Run(name, func(t *testing.T) {
			serve := func(n int, w http.ResponseWriter, r *http.Request) {
				assert.Equal(t, []string{"bytes=2-7", "bytes=4-7"}[n-1], r.Header.Get("Range"))
				assert.Equal(t, []string{"", strongETag}[n-1], r.Header.Get("If-Range"))
				serveScript(first, refetch)(n, w, r)
			}
			runOverEachProtocol(t, serve, func(t *testing.T, d *download) {
				d.req.Header.Set("Range", "bytes=2-7")
				d.requireBody("234567")
				assert.Equal(t, http.Header{"Range": {"bytes=2-7"}}, d.req.Header)
			})
		})
	}
}

func TestWrap_UnresumableBodyKeepsItsError(t *testing.T) {
	for name, c := range map[string]struct {
		method   string
		response scriptedResponse
	}{
		"POST":            {"POST", truncatedFile},
		"404":             {"", newTruncated(404, "0123")},
		"unrequested 206": {"", newTruncated(206, "0123", "Content-Range", "bytes 0-9/10")},
		"event stream":    {"", newTruncated(200, "0123", "Etag", strongETag, "Content-Type", "text/event-stream")},
		"NDJSON feed":     {"", newTruncated(200, "0123", "Content-Type", "application/x-ndjson")},
	} {
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, serveScript(c.response), func(t *testing.T, d *download) {
				d.req.Method = cmp.Or(c.method, "GET")
				actual, err := d.readBody()
				assert.Equal(t, "0123", actual)
				require.Error(t, err)
				assert.NotContains(t, err.Error(), "cannot resume")
				assert.Equal(t, []error{err}, d.endErrs)
				assert.EqualValues(t, 1, d.requestCount.Load())
			})
		})
	}
}

func TestWrap_PrefixLimitAppliesOnlyToFeeds(t *testing.T) {
	const limit = 4 << 20
	content := string(newRandomBytes(1, limit+2))
	for name, c := range map[string]struct {
		offset    int
		headers   []string
		isResumed bool
	}{
		"feed at the limit":   {limit, nil, true},
		"feed past the limit": {limit + 1, nil, false},
		"length":              {limit + 1, []string{"Content-Length", fmt.Sprint(len(content))}, true},
		"weak ETag":           {limit + 1, []string{"Etag", `W/"a"`}, true},
		"Last-Modified":       {limit + 1, []string{"Last-Modified", lastModified}, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				script := serveScript(newTruncated(200, content[:c.offset], c.headers...), newResponse(200, content, c.headers...))
				actual, err := newDownload(t, "http://example.com", script).readBody()
				assert.Equal(t, c.isResumed, err == nil && actual == content, err)
			})
		})
	}
}

func TestWrap_ProgressRestartsCountOnlyWithStrongETag(t *testing.T) {
	for etag, expectedCounts := range map[string][]int{strongETag: {1, 1, 1}, `W/"a"`: {1, 2, 3}} {
		serve := func(n int, w http.ResponseWriter, r *http.Request) {
			limit := 3
			if r.Header.Get("Range") == "" {
				limit *= n
			}
			serveContent(&interruptingWriter{w, limit, abortResponse}, r, []byte(digits), etag)
		}
		runOverEachProtocol(t, serve, func(t *testing.T, d *download) {
			d.config.TimeLimit = 1500 * time.Millisecond
			d.requireBody(digits)
			require.Len(t, d.failures, 3)
			for i, failure := range d.failures {
				assert.Equal(t, expectedCounts[i], failure.Count)
				assert.Equal(t, i > 0, failure.IsAfterProgress)
			}
		})
	}
}

func TestWrap_StopsWithoutProgress(t *testing.T) {
	for expected, timeLimit := range map[string]time.Duration{
		"retry limit reached": 0,
		"time limit reached":  3500 * time.Millisecond,
	} {
		runOverEachProtocol(t, serveScript(truncatedFile), func(t *testing.T, d *download) {
			d.config.TimeLimit = timeLimit
			_, err := d.readBody()
			require.ErrorContains(t, err, expected)
		})
	}
}

func TestWrap_FeedRefetchEndsAtTimeLimit(t *testing.T) {
	runOverEachProtocol(t, func(n int, w http.ResponseWriter, r *http.Request) {
		if n == 1 {
			serveScript(newTruncated(200, "0123"))(n, w, r)
		}
		writeResponse(w, 200, "")
		<-r.Context().Done()
	}, func(t *testing.T, d *download) {
		start := time.Now()
		_, err := d.readBody()
		require.ErrorContains(t, err, "cannot resume body at offset 4: time limit reached")
		assert.Equal(t, 20*time.Second, time.Since(start))
	})
}

func TestWrap_CloseAndCancelInterruptRead(t *testing.T) {
	// The first Read blocks until 1s, the delay lasts until 2s, the refetch's headers
	// arrive at 3s, and its prefix never does.
	serve := func(n int, w http.ResponseWriter, r *http.Request) {
		if n > 1 {
			time.Sleep(time.Second)
		}
		writeResponse(w, 200, "0123"[:4/n], "Content-Length", "10")
		if n == 1 {
			time.Sleep(time.Second)
			return
		}
		<-r.Context().Done()
	}
	for _, after := range []time.Duration{500, 1500, 2500, 3500} {
		after *= time.Millisecond
		for _, isClose := range []bool{true, false} {
			runOverEachProtocol(t, serve, func(t *testing.T, d *download) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				d.req = d.req.WithContext(ctx)
				ended := make(chan error, 2)
				d.config.OnEnd = func(err error) { ended <- err }
				resp, start := d.sendRequest(), time.Now() //nolint:bodyclose // it is deferred
				defer resp.Body.Close()
				time.AfterFunc(after, map[bool]func(){true: func() { resp.Body.Close() }, false: cancel}[isClose])
				_, err := io.ReadAll(resp.Body)
				require.Error(t, err)
				assert.Equal(t, after, time.Since(start))
				if isClose {
					require.NoError(t, <-ended)
				} else {
					require.ErrorIs(t, <-ended, context.Canceled)
				}
				synctest.Sleep(time.Second)
				assert.Empty(t, ended)
			})
		}
	}
}

type zeroReader struct{}

func (zeroReader) Read(p []byte) (int, error) { clear(p); return len(p), nil }

func TestWrap_MemoryDoesNotGrowWithSize(t *testing.T) {
	const size = 64 << 20
	newZeroResponse := func(body io.Reader) *http.Response {
		return &http.Response{StatusCode: http.StatusOK, ContentLength: size, Body: io.NopCloser(body)}
	}
	resp := newZeroResponse(io.MultiReader(io.LimitReader(zeroReader{}, size/2), iotest.ErrReader(errors.New("reset"))))
	defer resp.Body.Close()
	resume.Wrap(new(http.Request), resp, resume.Config{
		Fetch: func(*http.Request, time.Duration) (*http.Response, error) {
			return newZeroResponse(io.LimitReader(zeroReader{}, size)), nil
		},
		Wait: checkRetryLimit,
	})

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	n, err := io.Copy(io.Discard, resp.Body)
	runtime.ReadMemStats(&after)
	require.NoError(t, err)
	assert.EqualValues(t, size, n)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
}

func TestWrap_LeavesEmptyBodyAndUpgradeUnwrapped(t *testing.T) {
	for status, body := range map[int]io.ReadCloser{204: http.NoBody, 101: io.NopCloser(strings.NewReader("frame"))} {
		resp, endCount := &http.Response{StatusCode: status, Body: body}, 0
		resume.Wrap(new(http.Request), resp, resume.Config{StallTimeout: time.Second, OnEnd: func(err error) {
			assert.NoError(t, err)
			endCount++
		}})
		assert.Equal(t, body, resp.Body)
		assert.Equal(t, 1, endCount)
	}
}

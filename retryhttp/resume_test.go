package retryhttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func newRandomBytes(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// A truncatingWriter drops the connection once it has written remaining bytes of the body.
type truncatingWriter struct {
	http.ResponseWriter
	remaining int
}

func (w *truncatingWriter) Write(p []byte) (int, error) {
	if len(p) <= w.remaining {
		w.remaining -= len(p)
		return w.ResponseWriter.Write(p)
	}
	writeAndFlush(w.ResponseWriter, string(p[:w.remaining]))
	panic(http.ErrAbortHandler)
}

var oldDate = time.Date(1999, 1, 1, 0, 0, 0, 0, time.UTC)

// serveTruncatedOnce serves content with these headers, and truncates the first response
// at its midpoint. It records each request's Range.
func serveTruncatedOnce(content []byte, ranges *[]string, headers ...string) handler {
	var mu sync.Mutex
	return func(n int, w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		*ranges = append(*ranges, r.Header.Get("Range"))
		mu.Unlock()
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		w.Header().Set("X-Request-Id", fmt.Sprint(n))
		modified, _ := http.ParseTime(w.Header().Get("Last-Modified"))
		if n == 1 {
			w = &truncatingWriter{w, len(content) / 2}
		}
		http.ServeContent(w, r, "", modified, bytes.NewReader(content))
	}
}

func getEventKinds(events []retry.Event) (kinds []retry.EventKind) {
	for _, e := range events {
		kinds = append(kinds, e.Kind)
	}
	return kinds
}

// requireFailedResumption checks that a download delivered prefix, and then the original
// error with cause.
func requireFailedResumption(t *testing.T, actual result, prefix, cause string) {
	t.Helper()
	require.ErrorIs(t, actual.err, errTruncated)
	require.ErrorContains(t, actual.err, fmt.Sprintf("cannot resume body at offset %d: ", len(prefix)))
	require.ErrorContains(t, actual.err, cause)
	require.Equal(t, prefix, actual.body)
}

func TestResume_TruncatedBody(t *testing.T) {
	content := newRandomBytes(1, 100_000)
	for _, protocol := range protocols {
		for name, c := range map[string]struct {
			headers   []string
			usesRange bool
		}{
			"a strong ETag":          {[]string{"Etag", `"v1"`}, true},
			"an old Last-Modified":   {[]string{"Last-Modified", oldDate.Format(http.TimeFormat)}, false},
			"a recent Last-Modified": {[]string{"Last-Modified", oldDate.Format(http.TimeFormat), "Date", oldDate.Format(http.TimeFormat)}, false},
			"a weak ETag":            {[]string{"Etag", `W/"v1"`, "Last-Modified", oldDate.Format(http.TimeFormat)}, false},
			"no validator":           {nil, false},
		} {
			runInBubble(t, name+"/"+protocol, func(t *testing.T) {
				var ranges []string
				s := newTestServer(t, protocol, serveTruncatedOnce(content, &ranges, c.headers...))
				req := s.newRequest("GET", nil)
				requireResult(t, result{200, string(content), nil}, s.send(req))
				assert.Empty(t, req.Header)
				require.Len(t, ranges, 2)
				assert.Equal(t, c.usesRange, ranges[1] == "bytes=50000-", ranges)
				assert.Equal(t, []retry.EventKind{retry.Retrying, retry.RetryStarted, retry.Resumed}, getEventKinds(s.events))
				assert.Equal(t, 2, s.lastEvent().Attempt)
				assert.Equal(t, s.server.URL, s.lastEvent().Name)
			})
		}
		runInBubble(t, "the caller's own range/"+protocol, func(t *testing.T) {
			var ranges []string
			s := newTestServer(t, protocol, serveTruncatedOnce(content, &ranges, "Etag", `"v1"`))
			req := s.newRequest("GET", nil)
			req.Header.Set("Range", "bytes=-70000")
			requireResult(t, result{206, string(content[30_000:]), nil}, s.send(req))
			assert.Equal(t, []string{"bytes=-70000", "bytes=80000-99999"}, ranges)
		})
		runInBubble(t, "behind a reverse proxy/"+protocol, func(t *testing.T) {
			s := newTestServer(t, protocol, serveTruncatedOnce(content, new([]string), "Etag", `"v1"`))
			requireResult(t, result{200, string(content), nil}, s.sendThroughProxy("GET", ""))
		})
	}
}

func TestResume_KeepsTrailer(t *testing.T) {
	forEachProtocol(t, "declared", func(n int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Trailer", "Checksum")
		w.Header().Set("Etag", `"v1"`)
		writeAndFlush(w, "first ")
		if n == 1 {
			panic(http.ErrAbortHandler)
		}
		writeAndFlush(w, "second")
		w.Header().Set("Checksum", "7")
	}, func(t *testing.T, s *testServer) {
		resp, err := s.newClient().Do(s.newRequest("GET", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "first second", string(body))
		assert.Equal(t, "7", resp.Trailer.Get("Checksum"))
	})
}

func TestResume_MissingEndMarker(t *testing.T) {
	forEachProtocol(t, "chunked", func(n int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `"v1"`)
		if n == 1 {
			writeAndFlush(w, "all")
			panic(http.ErrAbortHandler)
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader("all"))
	}, func(t *testing.T, s *testServer) {
		assert.Equal(t, result{200, "all", nil}, s.sendGet())
	})
}

var errTruncated = fmt.Errorf("the test's own truncation: %w", io.ErrUnexpectedEOF)

// newTruncatingBase is a Base in memory that serves content, and truncates the body of attempt n
// after truncateAt(n) bytes. It uses modifyResponse, if there is one, on each response.
func newTruncatingBase(content []byte, etag string, truncateAt func(n int) int, modifyResponse func(n int, resp *http.Response)) *fakeBase {
	return &fakeBase{serve: func(n int, req *http.Request) (*http.Response, error) {
		recorder := httptest.NewRecorder()
		if etag != "" {
			recorder.Header().Set("Etag", etag)
		}
		http.ServeContent(recorder, req, "", time.Time{}, bytes.NewReader(content))
		resp := recorder.Result()
		if limit := truncateAt(n); limit >= 0 && limit < recorder.Body.Len() {
			resp.Body = io.NopCloser(io.MultiReader(io.LimitReader(resp.Body, int64(limit)), iotest.ErrReader(errTruncated)))
		}
		if modifyResponse != nil {
			modifyResponse(n, resp)
		}
		return resp, nil
	}}
}

func truncateFirstAt(at int) func(int) int {
	return func(n int) int {
		if n == 1 {
			return at
		}
		return -1
	}
}

func downloadFile(t *testing.T, transport *retryhttp.Transport) result {
	t.Helper()
	return sendRequest(&http.Client{Transport: transport}, newGetRequest(t.Context(), "http://a.test"))
}

func TestResume_ProgressRestartsCountOnlyWithStrongETag(t *testing.T) {
	content := newRandomBytes(1, 30_000)
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase(content, `"v1"`, func(int) int { return 100 }, nil)
		requireResult(t, result{200, string(content), nil}, downloadFile(t, &retryhttp.Transport{Base: base, Breakers: new(retry.Group)}))
		assert.EqualValues(t, 300, base.attemptCount.Load())

		base = newTruncatingBase(content, "", func(n int) int { return 100 * n }, nil)
		actual := downloadFile(t, &retryhttp.Transport{Base: base, Policy: retry.Policy{Schedule: retry.Constant(0).Limit(4)}})
		requireFailedResumption(t, actual, string(content[:500]), "no retry after 5 attempts")
		assert.EqualValues(t, 5, base.attemptCount.Load())
	})
}

func TestResume_StopsWithoutProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase([]byte("0123456789"), `"v1"`, func(n int) int { return max(truncateFirstAt(4)(n), 0) }, nil)
		requireFailedResumption(t, downloadFile(t, &retryhttp.Transport{Base: base}), "0123", "attempt")
		assert.InDelta(t, 9, base.attemptCount.Load(), 1)
	})
}

func TestResume_RefetchIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase([]byte("0123456789"), "", truncateFirstAt(4), func(n int, resp *http.Response) {
			if n == 2 || n == 3 {
				*resp = *newResponse(503, "Retry-After", "3") //nolint:bodyclose // it is NoBody
			}
		})
		start := time.Now()
		assert.Equal(t, result{200, "0123456789", nil}, downloadFile(t, &retryhttp.Transport{Base: base}))
		assert.Greater(t, time.Since(start), 6*time.Second)
	})
}

func TestResume_RepeatedTruncationIsNoHotLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase([]byte("0123456789"), `"v1"`, func(int) int { return 1 }, nil)
		policy := retry.Policy{Schedule: retry.Steps(0).Then(retry.Constant(time.Second))}
		start := time.Now()
		assert.Equal(t, result{200, "0123456789", nil}, downloadFile(t, &retryhttp.Transport{Base: base, Policy: policy}))
		assert.Equal(t, 8*time.Second, time.Since(start), "only the first of nine truncations is resumed at once")
	})
}

func TestResume_RefetchMayOmitLength(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase([]byte("0123456789"), `"v1"`, truncateFirstAt(4), func(n int, resp *http.Response) {
			if n > 1 {
				*resp = *withBody(newResponse(200, "Etag", `"v1"`), strings.NewReader("0123456789")) //nolint:bodyclose // the transport does
			}
		})
		assert.Equal(t, result{200, "0123456789", nil}, downloadFile(t, &retryhttp.Transport{Base: base}))
	})
}

func TestResume_ThrottleWaitDoesNotUseTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const workers = 100
		var nextAdmission time.Time
		var mu sync.Mutex
		// It takes one request a second, and truncates the first body that each gets.
		wasTruncated := map[string]bool{}
		base := &fakeBase{serve: func(_ int, req *http.Request) (*http.Response, error) {
			mu.Lock()
			defer mu.Unlock()
			switch {
			case wasTruncated[req.URL.Path]:
				return withBody(newResponse(200), strings.NewReader("0123456789")), nil
			case time.Now().Before(nextAdmission):
				return newResponse(429), nil
			}
			nextAdmission, wasTruncated[req.URL.Path] = time.Now().Add(time.Second), true
			return withBody(newResponse(200), io.MultiReader(strings.NewReader("0123"), iotest.ErrReader(errTruncated))), nil
		}}
		client := &http.Client{Transport: &retryhttp.Transport{Base: base, Throttle: true, DisableBudget: true}}
		var all sync.WaitGroup
		for worker := range workers {
			all.Go(func() {
				assert.Equal(t, result{200, "0123456789", nil}, sendRequest(client, newGetRequest(t.Context(), fmt.Sprint("http://a.test/", worker))))
			})
		}
		all.Wait()
	})
}

func TestResume_EventsAreRedacted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const target = "http://a.test/?token=hunter2"
		base := newTruncatingBase([]byte("0123456789"), "", truncateFirstAt(4), func(n int, resp *http.Response) {
			if n == 1 {
				resp.Body = io.NopCloser(iotest.ErrReader(fmt.Errorf("reading %s: %w", target, errTruncated)))
			}
		})
		var events []retry.Event
		policy := retry.Policy{OnEvent: func(_ context.Context, e retry.Event) { events = append(events, e) }}
		require.NoError(t, sendRequest(&http.Client{Transport: &retryhttp.Transport{Base: base, Policy: policy}}, newGetRequest(t.Context(), target)).err)
		require.Equal(t, retry.Resumed, events[len(events)-1].Kind)
		for _, e := range events {
			assert.NotContains(t, e.Err.Error(), "hunter2")
		}
	})
}

func TestResume_RefetchUsesBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newTruncatingBase([]byte("0123456789"), `"v1"`, truncateFirstAt(4), func(n int, resp *http.Response) {
			if n > 1 {
				resp.StatusCode = http.StatusBadGateway
			}
		})
		requireFailedResumption(t, downloadFile(t, &retryhttp.Transport{Base: base, Breakers: newBreakerGroup(2)}), "0123", "502")
		assert.EqualValues(t, 3, base.attemptCount.Load())
	})
}

//nolint:bodyclose // the transport does
func TestResume_MismatchKeepsOriginalError(t *testing.T) {
	set := func(name, value string) func(*http.Response) {
		return func(resp *http.Response) { resp.Header.Set(name, value) }
	}
	for name, c := range map[string]struct {
		etag            string
		corruptResponse func(*http.Response)
	}{
		"another ETag":      {`"v1"`, set("Etag", `"v2"`)},
		"no ETag":           {`"v1"`, set("Etag", "")},
		"another offset":    {`"v1"`, set("Content-Range", "bytes 5-10/11")},
		"another total":     {`"v1"`, set("Content-Range", "bytes 4-9/11")},
		"another encoding":  {`"v1"`, set("Content-Encoding", "br")},
		"404":               {`"v1"`, func(resp *http.Response) { resp.StatusCode = http.StatusNotFound }},
		"a redirect":        {"", func(resp *http.Response) { resp.StatusCode = http.StatusFound }},
		"too many bytes":    {`"v1"`, func(resp *http.Response) { withBody(resp, strings.NewReader("0123456789")) }},
		"too few bytes":     {`"v1"`, func(resp *http.Response) { withBody(resp, iotest.DataErrReader(strings.NewReader("89"))) }},
		"another start":     {"", func(resp *http.Response) { resp.Body = io.NopCloser(strings.NewReader("x123456789")) }},
		"another length":    {"", func(resp *http.Response) { resp.ContentLength++ }},
		"another type":      {"", set("Content-Type", "text/csv")},
		"another next page": {"", set("X-Next-Page", "3")},
		"another checksum":  {"", set("X-Amz-Checksum-Sha256", "x")},
		"another version":   {"", set("X-Consul-Index", "8")},
		"another Link":      {"", set("Link", "</3>; rel=next")},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := newTruncatingBase([]byte("0123456789"), c.etag, truncateFirstAt(4), func(n int, resp *http.Response) {
					if n > 1 {
						c.corruptResponse(resp)
					}
				})
				requireFailedResumption(t, downloadFile(t, &retryhttp.Transport{Base: base}), "0123", "response")
				assert.LessOrEqual(t, base.attemptCount.Load(), int32(3), "a range, and then the whole body")
			})
		})
	}
}

func TestResume_Eligibility(t *testing.T) {
	const fourMiB = 4 << 20
	content := newRandomBytes(1, fourMiB+2)
	removeLength := func(resp *http.Response) { resp.ContentLength = -1 }
	for name, c := range map[string]struct {
		transport      *retryhttp.Transport
		method         string
		truncateAt     int
		modifyResponse func(*http.Response)
		resumed        bool
	}{
		"a feed at 4 MiB is":   {truncateAt: fourMiB, modifyResponse: removeLength, resumed: true},
		"a file past 4 MiB is": {truncateAt: fourMiB + 1, resumed: true},
		"a feed past 4 MiB":    {truncateAt: fourMiB + 1, modifyResponse: removeLength},
		"a PUT":                {method: "PUT"},
		"a 404":                {modifyResponse: func(resp *http.Response) { resp.StatusCode = http.StatusNotFound }},
		"an event stream":      {modifyResponse: func(resp *http.Response) { resp.Header.Set("Content-Type", "Text/Event-Stream; charset=utf-8") }},
		"a watch":              {modifyResponse: func(resp *http.Response) { resp.Header.Set("Content-Type", "application/json;stream=watch") }},
		"a file of records is": {modifyResponse: func(resp *http.Response) { resp.Header.Set("Content-Type", "application/x-ndjson") }, resumed: true},
		"a feed of records": {modifyResponse: func(resp *http.Response) {
			resp.Header.Set("Content-Type", "application/x-ndjson")
			resp.ContentLength = -1
		}},
		"a bad checksum":             {modifyResponse: func(resp *http.Response) { resp.Body = io.NopCloser(iotest.ErrReader(gzip.ErrChecksum)) }},
		"if If declines":             {transport: &retryhttp.Transport{Policy: retry.Policy{If: func(error) bool { return false }}}},
		"with a negative MaxElapsed": {transport: &retryhttp.Transport{Policy: retry.Policy{MaxElapsed: -1}}},
		"with DisableResume":         {transport: &retryhttp.Transport{DisableResume: true}},
		"with no retries":            {transport: &retryhttp.Transport{Policy: retry.Policy{Schedule: retry.Steps()}}},
		"if Idempotent declines":     {transport: &retryhttp.Transport{Idempotent: func(*http.Request) bool { return false }}},
		"if Retryable declines":      {transport: &retryhttp.Transport{Retryable: func(*http.Response, error) bool { return false }}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				transport := new(retryhttp.Transport)
				if c.transport != nil {
					transport = c.transport
				}
				base := newTruncatingBase(content, "", truncateFirstAt(c.truncateAt), func(_ int, resp *http.Response) {
					if c.modifyResponse != nil {
						c.modifyResponse(resp)
					}
				})
				transport.Base = base
				req := newGetRequest(t.Context(), "http://a.test")
				req.Method = c.method
				assert.Equal(t, c.resumed, sendRequest(&http.Client{Transport: transport}, req).err == nil)
				assert.Equal(t, c.resumed, base.attemptCount.Load() > 1)
			})
		})
	}
}

func TestResume_BlockedRefetchEnds(t *testing.T) {
	for name, c := range map[string]struct {
		isFeed, sendsHeaders bool
		expectedTime         time.Duration
		expectedCause        string
	}{
		"feed, no headers": {true, false, 40 * time.Second, "AttemptTimeout"},
		"feed, no prefix":  {true, true, 20 * time.Second, "time limit"},
		"file, no headers": {false, false, 2 * time.Minute, "AttemptTimeout"},
		"file, no prefix":  {false, true, time.Minute, "time limit"},
	} {
		runInBubble(t, name, func(t *testing.T) {
			server := newTruncatingBase([]byte("0123456789"), "", truncateFirstAt(4), func(n int, resp *http.Response) {
				if c.isFeed {
					resp.ContentLength = -1
				}
				if n > 1 {
					resp.Body, _ = io.Pipe()
				}
			})
			base := &fakeBase{serve: func(n int, req *http.Request) (*http.Response, error) {
				if n > 1 && !c.sendsHeaders {
					return blockUntilCanceled(n, req)
				}
				return server.RoundTrip(req)
			}}
			start := time.Now()
			requireFailedResumption(t, downloadFile(t, &retryhttp.Transport{Base: base}), "0123", c.expectedCause)
			assert.InDelta(t, c.expectedTime.Seconds(), time.Since(start).Seconds(), 1)
		})
	}
}

func TestResume_GetWithBodyResendsIt(t *testing.T) {
	forEachProtocol(t, "search", func(n int, w http.ResponseWriter, r *http.Request) {
		query, _ := io.ReadAll(r.Body)
		writeAndFlush(w, "results for ")
		if n == 1 {
			panic(http.ErrAbortHandler)
		}
		writeAndFlush(w, string(query))
	}, func(t *testing.T, s *testServer) {
		assert.Equal(t, result{200, "results for cats", nil}, s.send(s.newRequest("GET", strings.NewReader("cats"))))
	})
}

func TestResume_ExpiredSignedURLNamesStatusAndOffset(t *testing.T) {
	forEachProtocol(t, "403", func(n int, w http.ResponseWriter, r *http.Request) {
		if n > 1 {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		serveTruncatedOnce(make([]byte, 200), new([]string), "Etag", `"v1"`)(n, w, r)
	}, func(t *testing.T, s *testServer) {
		err := s.sendGet().err
		require.ErrorContains(t, err, "cannot resume body at offset 100: response has status 403 Forbidden")
		assert.Equal(t, retry.BodyFailed, s.lastEvent().Kind)
		assert.Equal(t, err, s.lastEvent().Err)
	})
}

func TestResume_DelayCanBeInterrupted(t *testing.T) {
	for name, expected := range map[string]error{"Close": errTruncated, "cancel": context.Canceled} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := newTruncatingBase([]byte("0123456789"), `"v1"`, truncateFirstAt(4), nil)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				transport := &retryhttp.Transport{Base: base, Policy: retry.Policy{Schedule: retry.Constant(time.Hour)}}
				resp, err := transport.RoundTrip(newGetRequest(ctx, "http://a.test")) //nolint:bodyclose // it is deferred
				require.NoError(t, err)
				defer resp.Body.Close()
				time.AfterFunc(time.Second, map[string]func(){"Close": func() { resp.Body.Close() }, "cancel": cancel}[name])

				start := time.Now()
				_, err = io.ReadAll(resp.Body)
				require.ErrorIs(t, err, expected)
				assert.Equal(t, time.Second, time.Since(start))
				assert.EqualValues(t, 1, base.attemptCount.Load())
			})
		})
	}
}

// A responsePlan is how a server treats one request for a resource.
type responsePlan struct {
	Version       int
	TruncateAt    int // or -1
	IgnoreRange   bool
	IgnoreIfRange bool
	Gzip          bool
	Chunked       bool
	RangeShift    int // serves another range than was asked for
	WrongTotal    bool
}

// isResumable reports whether a truncation after this response can always be resumed.
func (p responsePlan) isResumable(first responsePlan) bool {
	return p.Version == first.Version && p.Gzip == first.Gzip && p.Chunked == first.Chunked && p.RangeShift == 0 && !p.WrongTotal
}

func (p responsePlan) serve(w http.ResponseWriter, r *http.Request, content []byte, validator string) {
	h := w.Header()
	h.Set("Content-Type", "application/octet-stream")
	switch validator {
	case "strong":
		h.Set("Etag", fmt.Sprintf(`"v%d"`, p.Version))
	case "weak":
		h.Set("Etag", `W/"same"`)
	case "date":
		h.Set("Last-Modified", oldDate.AddDate(p.Version, 0, 0).Format(http.TimeFormat))
	}
	ifRange, status := r.Header.Get("If-Range"), http.StatusOK
	isUnchanged := ifRange == "" || p.IgnoreIfRange || ifRange == h.Get("Etag") || ifRange == h.Get("Last-Modified")
	first, last := -1, len(content)-1
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last)

	switch {
	case first >= len(content) && isUnchanged && !p.IgnoreRange:
		status, content = http.StatusRequestedRangeNotSatisfiable, nil
	case first >= 0 && isUnchanged && !p.IgnoreRange:
		total := len(content)
		last = min(last, total-1)
		first = min(max(first+p.RangeShift, 0), last)
		if p.WrongTotal {
			total++
		}
		h.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, total))
		status, content = http.StatusPartialContent, content[first:last+1]
	case p.Gzip && r.Header.Get("Accept-Encoding") == "gzip":
		var compressed bytes.Buffer
		compressor, _ := gzip.NewWriterLevel(&compressed, gzip.NoCompression)
		_, _ = compressor.Write(content)
		_ = compressor.Close()
		h.Set("Content-Encoding", "gzip")
		content = compressed.Bytes()
	}
	if !p.Chunked {
		h.Set("Content-Length", fmt.Sprint(len(content)))
	}
	w.WriteHeader(status)
	if p.TruncateAt < 0 {
		writeAndFlush(w, string(content))
		return
	}
	writeAndFlush(w, string(content[:p.TruncateAt%(len(content)+1)]))
	panic(http.ErrAbortHandler)
}

var anyResponsePlan = rapid.Custom(func(t *rapid.T) responsePlan {
	drawRare := func(name string) bool { return rapid.IntRange(0, 5).Draw(t, name) == 5 }
	plan := responsePlan{
		TruncateAt:  rapid.OneOf(rapid.IntRange(-1, 100), rapid.IntRange(4000, 20_000)).Draw(t, "truncate at"),
		IgnoreRange: drawRare("ignore Range"), IgnoreIfRange: rapid.Bool().Draw(t, "ignore If-Range"),
		Gzip: drawRare("gzip"), Chunked: drawRare("chunked"), WrongTotal: drawRare("wrong total"),
	}
	if drawRare("change") {
		plan.Version = rapid.IntRange(1, 3).Draw(t, "version")
	}
	if drawRare("shift") {
		plan.RangeShift = rapid.IntRange(-2, 2).Draw(t, "shift by")
	}
	return plan
})

var readFuncs = []func(io.Reader) ([]byte, error){
	io.ReadAll,
	func(body io.Reader) ([]byte, error) { return io.ReadAll(iotest.OneByteReader(body)) },
	func(body io.Reader) ([]byte, error) {
		var actual bytes.Buffer
		_, err := io.Copy(&actual, body)
		return actual.Bytes(), err
	},
	func(body io.Reader) ([]byte, error) {
		var actual strings.Builder
		_, err := io.Copy(&actual, body)
		return []byte(actual.String()), err
	},
}

func TestResume_WriterErrorCausesNoRefetch(t *testing.T) {
	base := newTruncatingBase(newRandomBytes(1, 300_000), `"v1"`, truncateFirstAt(-1), nil)
	resp, err := (&retryhttp.Transport{Base: base}).RoundTrip(newGetRequest(t.Context(), "http://service.test"))
	require.NoError(t, err)
	defer resp.Body.Close()
	from, to := io.Pipe()
	go func() {
		_, _ = io.CopyN(io.Discard, from, 1000)
		from.CloseWithError(io.ErrShortBuffer)
	}()

	n, err := io.Copy(to, resp.Body)
	require.ErrorIs(t, err, io.ErrShortBuffer)
	assert.EqualValues(t, 1000, n)
	assert.EqualValues(t, 1, base.attemptCount.Load())
}

func TestResume_DeliversOneVersionOrError(t *testing.T) {
	for _, protocol := range []string{"HTTP1", "HTTP2"} {
		t.Run(protocol, func(t *testing.T) {
			var mu sync.Mutex
			var serve http.HandlerFunc
			s := newLoopbackServer(t, protocol, func(_ int, w http.ResponseWriter, r *http.Request) {
				mu.Lock()
				current := serve
				mu.Unlock()
				current(w, r)
			})
			rapid.Check(t, func(t *rapid.T) {
				size := rapid.OneOf(rapid.IntRange(10, 100), rapid.IntRange(4000, 20_000)).Draw(t, "size")
				base, changeAt := newRandomBytes(0, size), rapid.IntRange(0, size-1).Draw(t, "change at")
				versions := [][]byte{base, newRandomBytes(1, size), slices.Concat(base[:changeAt], newRandomBytes(2, size-changeAt)), slices.Concat(base, newRandomBytes(3, 9))}
				validator := rapid.SampledFrom([]string{"strong", "none", "weak", "date"}).Draw(t, "validator")
				plans := rapid.SliceOfN(anyResponsePlan, 1, 4).Draw(t, "plans")
				plans[0].RangeShift, plans[0].WrongTotal = 0, false
				whole := plans[0]
				whole.TruncateAt = -1
				plans = append(plans, whole)
				// An attempt may fail on a pooled connection that the last plan aborted, and so uses no plan.
				var requestCount atomic.Int32
				mu.Lock()
				serve = func(w http.ResponseWriter, r *http.Request) {
					plan := plans[min(int(requestCount.Add(1)), len(plans))-1]
					plan.serve(w, r, versions[plan.Version], validator)
				}
				mu.Unlock()

				transport := &retryhttp.Transport{Base: s.Base, DisableBudget: true, Policy: retry.Policy{Schedule: retry.Constant(0).Limit(9)}}
				if rapid.Bool().Draw(t, "standard Base") {
					transport.Base = s.getBase()
				}
				req, hasOwnRange := s.newRequest("GET", nil), rapid.IntRange(0, 3).Draw(t, "own range") == 3
				if hasOwnRange {
					req.Header.Set("Range", fmt.Sprintf("bytes=2-%d", size-3))
				}
				resp, err := transport.RoundTrip(req)
				require.NoError(t, err)
				defer resp.Body.Close()
				actual, err := readFuncs[rapid.IntRange(0, len(readFuncs)-1).Draw(t, "read function")](resp.Body)

				// With a validator, it must be the version that the headers name.
				candidates := slices.Clone(versions)
				if validator == "strong" || validator == "date" {
					candidates = [][]byte{versions[plans[0].Version]}
				}
				require.True(t, slices.ContainsFunc(candidates, func(version []byte) bool {
					if resp.StatusCode == http.StatusPartialContent {
						version = version[2 : size-2]
					}
					return bytes.Equal(version, actual) || err != nil && bytes.HasPrefix(version, actual)
				}))
				isUnresumable := func(p responsePlan) bool { return !p.isResumable(plans[0]) || hasOwnRange && p.IgnoreRange }
				if !slices.ContainsFunc(plans, isUnresumable) {
					require.NoError(t, err)
				}
			})
		})
	}
}

package retryhttp_test

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func compressText(text string) string {
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(compressor, text)
	_ = compressor.Close()
	return compressed.String()
}

// setGzipHeaders declares a compressed body, with more headers as name and value pairs.
func setGzipHeaders(w http.ResponseWriter, headers ...string) {
	w.Header().Set("Content-Encoding", "gzip")
	w.Header().Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		w.Header().Set(pair[0], pair[1])
	}
}

// forEachGzipClient runs test with the default policy and an *http.Transport as the Base,
// over each protocol. It repeats that with a predicate that reads the start of the body.
func forEachGzipClient(t *testing.T, name string, serve handler, test func(*testing.T, *testServer)) {
	t.Helper()
	readFirstByte := func(resp *http.Response, err error) bool {
		if resp != nil {
			_, _ = resp.Body.Read(make([]byte, 1))
		}
		return err != nil
	}
	for suffix, isFailure := range map[string]func(*http.Response, error) bool{"": nil, ", predicate": readFirstByte} {
		forEachProtocol(t, name+suffix, serve, func(t *testing.T, s *testServer) {
			s.Base, s.Policy, s.IsFailure = s.getBase(), retry.Policy{}, isFailure
			test(t, s)
		})
	}
}

func TestGzip_SlowLiveBodyIsNoStall(t *testing.T) {
	content := fmt.Sprintf("%x", newRandomBytes(1, 5000))
	compressed := compressText(content)
	forEachGzipClient(t, "100 bytes every 59s", func(_ int, w http.ResponseWriter, r *http.Request) {
		setGzipHeaders(w, "Content-Length", fmt.Sprint(len(compressed)), "Etag", `"v1"`)
		for chunk := range slices.Chunk([]byte(compressed), 100) {
			if r.Context().Err() != nil {
				return
			}
			writeAndFlush(w, string(chunk))
			time.Sleep(59 * time.Second)
		}
	}, func(t *testing.T, s *testServer) {
		requireResult(t, result{200, content, nil}, s.sendGet())
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestGzip_StalledFileResumesByDefault(t *testing.T) {
	content := fmt.Sprintf("%x", newRandomBytes(1, 50_000))
	compressed := compressText(content)
	for name, headers := range map[string][]string{
		"length":        {"Content-Length", fmt.Sprint(len(compressed))},
		"weak ETag":     {"Etag", `W/"v1"`}, // as nginx sends a file that it compresses
		"Last-Modified": {"Last-Modified", oldDate.Format(http.TimeFormat)},
	} {
		forEachGzipClient(t, name, func(n int, w http.ResponseWriter, r *http.Request) {
			setGzipHeaders(w, headers...)
			if n > 2 {
				writeAndFlush(w, compressed)
				return
			}
			writeAndFlush(w, compressed[:20_000*n]) // the first refetch stalls too
			<-r.Context().Done()
		}, func(t *testing.T, s *testServer) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			start := time.Now()
			requireResult(t, result{200, content, nil}, s.send(s.newRequest("GET", nil).WithContext(ctx)))
			assert.InDelta(t, 120, time.Since(start).Seconds(), 5)
		})
	}
}

func TestGzip_IdleStreamIsNotEnded(t *testing.T) {
	for name, headers := range map[string][]string{
		"JSON":                          nil,
		"event stream with a validator": {"Content-Type", "text/event-stream", "Last-Modified", oldDate.Format(http.TimeFormat)},
	} {
		forEachGzipClient(t, name, func(_ int, w http.ResponseWriter, _ *http.Request) {
			setGzipHeaders(w, headers...)
			compressor := gzip.NewWriter(w)
			defer func() { _ = compressor.Close() }()
			for i := range 3 {
				_, _ = fmt.Fprint(compressor, i)
				_ = compressor.Flush()
				writeAndFlush(w, "")
				time.Sleep(time.Hour)
			}
		}, func(t *testing.T, s *testServer) {
			assert.Equal(t, result{200, "012", nil}, s.sendGet())
			assert.EqualValues(t, 1, s.requestCount.Load())
		})
	}
}

func TestGzip_BodyWithLengthIsNoFeed(t *testing.T) {
	content := strings.Repeat("{}\n", 20_000)
	compressed := compressText(content)
	forEachGzipClient(t, "NDJSON", func(n int, w http.ResponseWriter, _ *http.Request) {
		setGzipHeaders(w, "Content-Length", fmt.Sprint(len(compressed)), "Content-Type", "application/x-ndjson")
		if n == 1 {
			w = &truncatingWriter{w, len(compressed) - 10}
		}
		writeAndFlush(w, compressed)
	}, func(t *testing.T, s *testServer) {
		requireResult(t, result{200, content, nil}, s.sendGet())
	})
}

func TestGzip_MatchesNetHTTP(t *testing.T) {
	type observation struct {
		header, trailer, requestHeader http.Header
		contentLength                  int64
		isUncompressed                 bool
		body                           string
		err                            error
	}
	compressed := compressText("text")
	for name, c := range map[string]struct {
		method, body, encoding string
		status                 int
		header                 http.Header
		isDisabled             bool
	}{
		"GET":                      {body: compressed},
		"POST":                     {method: "POST", body: compressed},
		"HEAD":                     {method: "HEAD", body: compressed},
		"error status":             {status: 404, body: compressed},
		"304":                      {status: 304},
		"empty":                    {},
		"two members":              {body: compressed + compressed},
		"upper case":               {encoding: "GZIP", body: compressed},
		"another encoding":         {encoding: "br", body: "text"},
		"invalid header":           {body: "this is plain text"},
		"invalid checksum":         {body: compressed[:len(compressed)-1] + "x"},
		"caller's Accept-Encoding": {header: http.Header{"Accept-Encoding": {"gzip"}}, body: compressed},
		"caller's Range":           {header: http.Header{"Range": {"bytes=0-"}}, body: compressed},
		"DisableCompression":       {isDisabled: true, body: compressed},
	} {
		forEachProtocol(t, name, func(_ int, w http.ResponseWriter, r *http.Request) {
			setGzipHeaders(w, "Content-Encoding", cmp.Or(c.encoding, "gzip"), "Trailer", "Checksum", "Accepted", fmt.Sprint(r.Header["Accept-Encoding"]))
			w.WriteHeader(cmp.Or(c.status, 200))
			_, _ = io.WriteString(w, c.body)
			w.Header().Set("Checksum", "7")
		}, func(t *testing.T, s *testServer) {
			s.Base, s.getBase().DisableCompression = s.getBase(), c.isDisabled
			observeResponse := func(transport http.RoundTripper) observation {
				req := s.newRequest(c.method, nil)
				if c.method == "POST" {
					req = s.newRequest(c.method, strings.NewReader("query"))
				}
				maps.Copy(req.Header, c.header)
				resp, err := transport.RoundTrip(req)
				require.NoError(t, err)
				defer resp.Body.Close()
				body, err := io.ReadAll(resp.Body)
				if err != nil {
					resp.Trailer = nil // it may or may not have arrived
				}
				return observation{resp.Header, resp.Trailer, resp.Request.Header, resp.ContentLength, resp.Uncompressed, string(body), err}
			}
			assert.Equal(t, observeResponse(s.Base), observeResponse(s.Transport))
		})
	}
}

func TestGzip_ReadAfterCloseFails(t *testing.T) {
	forEachGzipClient(t, "buffered output", func(_ int, w http.ResponseWriter, _ *http.Request) {
		setGzipHeaders(w)
		writeAndFlush(w, compressText("0123456789"))
	}, func(t *testing.T, s *testServer) {
		resp, err := s.RoundTrip(s.newRequest("GET", nil))
		require.NoError(t, err)
		_, err = io.ReadFull(resp.Body, make([]byte, 4))
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		rest, err := io.ReadAll(resp.Body)
		require.Error(t, err)
		assert.Empty(t, rest)
	})
}

func TestGzip_StallIsReportedToSmallReads(t *testing.T) {
	compressed := compressText(fmt.Sprintf("%x", newRandomBytes(1, 5000)))
	forEachGzipClient(t, "POST", func(_ int, w http.ResponseWriter, r *http.Request) {
		setGzipHeaders(w, "Content-Length", fmt.Sprint(len(compressed)))
		writeAndFlush(w, compressed[:len(compressed)/2])
		<-r.Context().Done()
	}, func(t *testing.T, s *testServer) {
		start := time.Now()
		resp, err := s.RoundTrip(s.newRequest("POST", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		_, err = io.ReadAll(iotest.OneByteReader(resp.Body))
		require.ErrorContains(t, err, "StallTimeout")
		assert.Equal(t, time.Minute, time.Since(start))
	})
}

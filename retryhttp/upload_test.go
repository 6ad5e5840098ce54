package retryhttp_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// newStream returns a reader of text that can be read only once.
func newStream(text string) io.Reader { return io.MultiReader(strings.NewReader(text)) }

func writeTempFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "upload")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// openFileAt returns a file that holds text, at offset. It must be closed by the end of the test.
func openFileAt(t *testing.T, text string, offset int64) *os.File {
	t.Helper()
	file, err := os.Open(writeTempFile(t, text))
	require.NoError(t, err)
	_, err = file.Seek(offset, io.SeekStart)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.Eventually(t, func() bool {
			_, err := file.Stat()
			return errors.Is(err, os.ErrClosed)
		}, time.Minute, time.Millisecond)
	})
	return file
}

func TestUpload_FileIsResentFromInitialOffset(t *testing.T) {
	forEachProtocol(t, "after a drop and a 503", respondWith(0, 503, 200), func(t *testing.T, s *testServer) {
		assert.Equal(t, result{200, "echo:contents", nil}, s.send(s.newRequest("PUT", openFileAt(t, "skip contents", 5))))
	})
	forEachProtocol(t, "a POST whose dial was refused", respondWith(200), func(t *testing.T, s *testServer) {
		dialer := newFaultyDialer(s.getBase())
		dialer.refusalCount.Store(1)
		req := s.newRequest("POST", openFileAt(t, "contents", 0))
		req.ContentLength = 8
		assert.Equal(t, result{200, "echo:contents", nil}, s.send(req))
		assert.Nil(t, req.GetBody, "the caller's request is unchanged")
	})
	forEachProtocol(t, "a section, which has no Close", respondWith(503, 200), func(t *testing.T, s *testServer) {
		assert.Equal(t, result{200, "echo:234", nil}, s.send(s.newRequest("PUT", io.NewSectionReader(strings.NewReader("0123456"), 2, 3))))
	})

	text := strings.Repeat("0123456789", 1<<19)
	rejectFirstUnread := func(n int, w http.ResponseWriter, r *http.Request) {
		if n == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		actual, err := io.ReadAll(r.Body)
		if err != nil || string(actual) != text {
			w.WriteHeader(http.StatusBadRequest)
		}
	}
	forEachLoopbackProtocol(t, "while the first attempt is still reading it", rejectFirstUnread, func(t *testing.T, s *testServer) {
		assert.Equal(t, result{status: 200}, s.send(s.newRequest("PUT", openFileAt(t, text, 0))))
	})
}

func TestUpload_FirstAttemptAdvancesFileOffset(t *testing.T) {
	for _, hedge := range []float64{0, 0.05} {
		s := newTestServer(t, "HTTP1", respondWith(200))
		s.Hedge = hedge
		file := openFileAt(t, "contents", 0)
		require.NoError(t, s.send(s.newRequest("PUT", io.NopCloser(file))).err)
		offset, err := file.Seek(0, io.SeekCurrent)
		require.NoError(t, errors.Join(err, file.Close()))
		assert.EqualValues(t, 8, offset, "Hedge: %v", hedge)
	}
}

func TestUpload_FileIsClosedAfterRejection(t *testing.T) {
	s := newTestServer(t, "HTTP1", respondWith(500))
	s.Breakers = newBreakerGroup(1)
	s.sendGet()
	require.Error(t, s.send(s.newRequest("PUT", openFileAt(t, "contents", 0))).err)
}

func TestUpload_PipeIsSentOnce(t *testing.T) {
	s := newTestServer(t, "HTTP1", respondWith(503))
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	_, err = writer.WriteString("once")
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	assert.Equal(t, result{503, "echo:once", nil}, s.send(s.newRequest("PUT", reader)))
	assert.EqualValues(t, 1, s.requestCount.Load())
}

type zeroReader struct{}

func (zeroReader) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestUpload_IsReplayedWithoutBuffering(t *testing.T) {
	forEachProtocol(t, "a one-shot body is sent once", respondWith(503), func(t *testing.T, s *testServer) {
		assert.Equal(t, result{503, "echo:once", nil}, s.send(s.newRequest("PUT", io.MultiReader(strings.NewReader("once")))))
		assert.EqualValues(t, 1, s.requestCount.Load())
		require.ErrorContains(t, s.lastEvent().Err, "no GetBody")
	})
	forEachProtocol(t, "a GetBody that fails leaves the last response", respondWith(503), func(t *testing.T, s *testServer) {
		req := s.newRequest("PUT", strings.NewReader("x"))
		req.GetBody = func() (io.ReadCloser, error) { return nil, io.ErrClosedPipe }
		assert.Equal(t, result{503, "echo:x", nil}, s.send(req))
		require.ErrorIs(t, s.lastEvent().Err, io.ErrClosedPipe)
	})
	const size = 8 << 20
	rejectFirstUnread := func(n int, w http.ResponseWriter, r *http.Request) {
		if n == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		received, _ := io.Copy(io.Discard, r.Body)
		_, _ = fmt.Fprint(w, received)
	}
	forEachLoopbackProtocol(t, "a 503 in mid-upload gets a reader of its own", rejectFirstUnread, func(t *testing.T, s *testServer) {
		req := s.newRequest("PUT", io.LimitReader(zeroReader{}, size))
		req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(io.LimitReader(zeroReader{}, size)), nil }
		assert.Equal(t, result{200, fmt.Sprint(size), nil}, s.send(req))
	})
	t.Run("a large upload is not buffered", func(t *testing.T) {
		s := newLoopbackServer(t, "HTTP1", func(_ int, w http.ResponseWriter, r *http.Request) { rejectFirstUnread(2, w, r) })
		req := s.newRequest("PUT", io.LimitReader(zeroReader{}, 2e8))
		req.ContentLength = 2e8
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		assert.Equal(t, result{200, "200000000", nil}, s.send(req))
		runtime.ReadMemStats(&after)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(8<<20))
	})
}

func TestUpload_BaseGetsGetBody(t *testing.T) {
	forEachProtocol(t, "a Base that signs", respondWith(429, 200), func(t *testing.T, s *testServer) {
		base := s.Base
		s.Base = roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			reader, err := req.GetBody()
			require.NoError(t, err)
			defer reader.Close()
			signed, err := io.ReadAll(reader)
			require.NoError(t, err)
			assert.Equal(t, "order", string(signed))
			return base.RoundTrip(req)
		})
		assert.Equal(t, result{200, "echo:order", nil}, s.send(s.newRequest("POST", strings.NewReader("order"))))
		assert.Equal(t, result{200, "echo:order", nil}, s.send(s.newRequest("POST", openFileAt(t, "order", 0))))
	})
}

// An upperCaseFile transforms a file in Read, as one that encrypts would.
type upperCaseFile struct{ *os.File }

func (f upperCaseFile) Read(p []byte) (int, error) {
	n, err := f.File.Read(p)
	return copy(p, bytes.ToUpper(p[:n])), err
}

func TestUpload_PromotedReadAtIsNotUsed(t *testing.T) {
	for method, status := range map[string]int{"PUT": 503, "POST": 429} {
		forEachProtocol(t, method, respondWith(status, 200), func(t *testing.T, s *testServer) {
			assert.Equal(t, result{status, "echo:TEXT", nil}, s.send(s.newRequest(method, upperCaseFile{openFileAt(t, "text", 0)})))
			require.ErrorContains(t, s.lastEvent().Err, "MaxBodyBuffer")
		})
	}
}

func TestUpload_ChangedFileIsError(t *testing.T) {
	forEachProtocol(t, "truncated", respondWith(503, 200), func(t *testing.T, s *testServer) {
		file := openFileAt(t, "contents", 0)
		s.Policy.OnEvent = func(context.Context, retry.Event) { require.NoError(t, os.Truncate(file.Name(), 0)) }
		require.ErrorContains(t, s.send(s.newRequest("PUT", file)).err, `size of file "upload" changed from 8 to 0 bytes`)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestUpload_UnreadStreamIsResent(t *testing.T) {
	for _, keepsConnection := range []bool{false, true} {
		forEachProtocol(t, fmt.Sprint("100-continue, keep-alive ", keepsConnection), func(n int, w http.ResponseWriter, r *http.Request) {
			switch {
			case n > 1:
				respondWith(200)(n, w, r)
			case keepsConnection && r.ProtoMajor == 1:
				conn, _, _ := http.NewResponseController(w).Hijack()
				defer conn.Close()
				_, _ = io.WriteString(conn, "HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
				_, _ = io.Copy(io.Discard, conn)
			default:
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}, func(t *testing.T, s *testServer) {
			s.getBase().ExpectContinueTimeout = time.Second
			req := s.newRequest("PUT", newStream("stream"))
			req.Header.Set("Expect", "100-continue")
			assert.Equal(t, result{200, "echo:stream", nil}, s.send(req))
		})
	}

	rejectFirstUnread := func(n int, w http.ResponseWriter, r *http.Request) {
		if n > 1 {
			respondWith(200)(n, w, r)
			return
		}
		time.Sleep(time.Second)
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusServiceUnavailable)
		writeAndFlush(w, "busy")
	}
	forEachProtocol(t, "a Read is still blocked", rejectFirstUnread, func(t *testing.T, s *testServer) {
		reader, writer := io.Pipe()
		time.AfterFunc(time.Minute, func() {
			_, _ = io.WriteString(writer, "late")
			_ = writer.Close()
		})
		assert.Equal(t, result{200, "echo:late", nil}, s.send(s.newRequest("PUT", reader)))
	})
}

func TestReverseProxy_ResendsPostAfterRefusedDial(t *testing.T) {
	forEachProtocol(t, "", respondWith(200), func(t *testing.T, s *testServer) {
		newFaultyDialer(s.getBase()).refusalCount.Store(2)
		assert.Equal(t, result{200, "echo:order", nil}, s.sendThroughProxy(http.MethodPost, "order"))
	})
}

func TestMaxBodyBuffer_ResendsOnlyBodyThatFits(t *testing.T) {
	text := strings.Repeat("0123456789", 10_000)
	for limit, expectedStatus := range map[int64]int{100_000: 200, 1 << 40: 200, 99_999: 503, -1: 503} {
		forEachProtocol(t, fmt.Sprint(limit), respondWith(503, 0, 200), func(t *testing.T, s *testServer) {
			s.MaxBodyBuffer = limit
			requireResult(t, result{expectedStatus, "echo:" + text, nil}, s.send(s.newRequest("PUT", newStream(text))))
		})
	}
}

// A slowReader returns one byte each interval.
type slowReader struct {
	io.Reader
	interval time.Duration
}

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(r.interval)
	return r.Reader.Read(p[:1])
}

func TestAttemptTimeout_RestartsWhileBodyIsSent(t *testing.T) {
	forEachProtocol(t, "a slow producer", respondWith(200), func(t *testing.T, s *testServer) {
		s.Policy.AttemptTimeout = 5 * time.Second
		assert.Equal(t, result{200, "echo:01234567", nil}, s.send(s.newRequest("PUT", slowReader{newStream("01234567"), time.Second})))
	})
	runInBubble(t, "a slow link, then no response", func(t *testing.T) {
		base := &fakeBase{serve: func(n int, req *http.Request) (*http.Response, error) {
			for buffer := make([]byte, 1<<20); ; time.Sleep(time.Second) {
				if _, err := req.Body.Read(buffer); err != nil {
					return blockUntilCanceled(n, req)
				}
			}
		}}
		transport := &retryhttp.Transport{Base: base, Policy: retry.Policy{Schedule: retry.Steps(), AttemptTimeout: 5 * time.Second}}
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://a.test", bytes.NewReader(make([]byte, 256<<10)))
		require.NoError(t, err)
		startTime := time.Now()
		require.ErrorIs(t, sendRequest(&http.Client{Transport: transport}, req).err, context.DeadlineExceeded)
		assert.Equal(t, (7+5)*time.Second, time.Since(startTime))
	})
	forEachProtocol(t, "a producer that stalls", respondWith(200), func(t *testing.T, s *testServer) {
		s.Policy.AttemptTimeout = 5 * time.Second
		reader, writer := io.Pipe()
		go func() { _, _ = io.WriteString(writer, "start") }()
		startTime := time.Now()
		require.ErrorContains(t, s.send(s.newRequest("PUT", reader)).err, "AttemptTimeout of 5s")
		assert.Equal(t, 5*time.Second, time.Since(startTime))
	})
}

// bodyKinds return a body that first reads as the bytes of file, and perhaps a GetBody.
var bodyKinds = map[string]func(req *http.Request, file *os.File, content []byte){
	"file": func(req *http.Request, file *os.File, _ []byte) { req.Body = file },
	"section": func(req *http.Request, file *os.File, _ []byte) {
		req.Body = io.NopCloser(io.NewSectionReader(file, 0, 1<<30))
	},
	"transformed": func(req *http.Request, file *os.File, _ []byte) { req.Body = upperCaseFile{file} },
	"buffer": func(req *http.Request, _ *os.File, content []byte) {
		req.Body = io.NopCloser(bytes.NewBuffer(content))
	},
	"stream": func(req *http.Request, _ *os.File, content []byte) {
		req.Body = io.NopCloser(newStream(string(content)))
	},
	"GetBody reopens": func(req *http.Request, file *os.File, _ []byte) {
		req.Body, req.GetBody = file, func() (io.ReadCloser, error) { return os.Open(file.Name()) }
	},
	"GetBody is stale": func(req *http.Request, file *os.File, content []byte) {
		req.Body, req.GetBody = upperCaseFile{file}, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }
	},
	"GetBody is longer": func(req *http.Request, file *os.File, content []byte) {
		req.Body, req.GetBody = file, func() (io.ReadCloser, error) { return io.NopCloser(newStream(string(content) + "x")), nil }
	},
}

// fileChanges are made while an attempt is reading.
var fileChanges = map[string]func([]byte) []byte{
	"none":      nil,
	"truncate":  func(content []byte) []byte { return content[:len(content)/2] },
	"append":    func(content []byte) []byte { return append(slices.Clone(content), 'x') },
	"overwrite": func(content []byte) []byte { return bytes.Repeat([]byte{'x'}, len(content)) },
}

func TestUpload_EveryAttemptSendsSameBytes(t *testing.T) {
	path := writeTempFile(t, "")
	rapid.Check(t, func(t *rapid.T) {
		content := bytes.Repeat([]byte("abcdefg"), rapid.IntRange(1, 2000).Draw(t, "size"))
		kind := rapid.SampledFrom(slices.Sorted(maps.Keys(bodyKinds))).Draw(t, "kind")
		change := fileChanges[rapid.SampledFrom(slices.Sorted(maps.Keys(fileChanges))).Draw(t, "change")]
		readLimits := rapid.SliceOfN(rapid.SampledFrom([]int64{0, 1, 5000, math.MaxInt64}), 1, 4).Draw(t, "bytes read before each 503")
		changeAttempt := rapid.IntRange(2, len(readLimits)+1).Draw(t, "attempt during which the file changes")

		require.NoError(t, os.WriteFile(path, content, 0o600))
		file, err := os.Open(path)
		require.NoError(t, err)
		defer file.Close()
		req := newGetRequest(t.Context(), "http://a.test")
		req.Method = http.MethodPut
		req.ContentLength = rapid.SampledFrom([]int64{0, int64(len(content))}).Draw(t, "ContentLength")
		bodyKinds[kind](req, file, content)

		// As a server does, base accepts a body at its end or at its Content-Length.
		var sentPrefixes, completeBodies [][]byte
		base := &fakeBase{serve: func(n int, req *http.Request) (*http.Response, error) {
			status, limit := 200, int64(math.MaxInt64)
			if n <= len(readLimits) {
				status, limit = 503, readLimits[n-1]
			}
			if n == changeAttempt && change != nil {
				require.NoError(t, os.WriteFile(path, change(content), 0o600))
				require.NoError(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
			}
			body, err := io.ReadAll(io.LimitReader(req.Body, min(limit, cmp.Or(req.ContentLength, limit))))
			if err != nil {
				return nil, err
			}
			if int64(len(body)) < limit {
				completeBodies = append(completeBodies, body)
			} else if n == 1 {
				sentPrefixes = append(sentPrefixes, body)
			}
			return newResponse(status), nil
		}}
		actual := sendRequest(&http.Client{Transport: &retryhttp.Transport{
			Base: base, DisableBudget: true, Policy: retry.Policy{Schedule: retry.Constant(0).Limit(4)},
			MaxBodyBuffer: rapid.SampledFrom([]int64{0, 6000, 1 << 20}).Draw(t, "MaxBodyBuffer"),
		}}, req)

		for _, body := range completeBodies {
			require.True(t, bytes.Equal(completeBodies[0], body))
			for _, prefix := range sentPrefixes {
				require.True(t, bytes.HasPrefix(body, prefix))
			}
			if !strings.HasPrefix(kind, "GetBody") && kind != "transformed" {
				require.True(t, bytes.Equal(content, body))
			}
		}
		if kind == "buffer" || kind == "file" && change == nil {
			require.Equal(t, result{status: 200}, actual)
		}
	})
}

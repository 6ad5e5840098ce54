package replay_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retryhttp/internal/replay"
)

// A countingCloser counts the calls of Close.
type countingCloser struct {
	io.Reader
	closeCount atomic.Int32
}

func (c *countingCloser) Close() error {
	c.closeCount.Add(1)
	if closer, ok := c.Reader.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

func newStream(text string) *countingCloser { return &countingCloser{Reader: strings.NewReader(text)} }

func openReader(t *testing.T, body *replay.Body) io.ReadCloser {
	t.Helper()
	reader, err := body.Open()
	require.NoError(t, err)
	return reader
}

// readAttempt opens body, reads up to limit bytes, and closes the reader.
func readAttempt(body *replay.Body, limit int64) (string, error) {
	reader, err := body.Open()
	if err != nil {
		return "", err
	}
	defer reader.Close()
	data, err := io.ReadAll(io.LimitReader(reader, limit))
	return string(data), err
}

func requireAttempt(t *testing.T, body *replay.Body, limit int64, expected string) {
	t.Helper()
	actual, err := readAttempt(body, limit)
	require.NoError(t, err)
	require.Equal(t, expected, actual)
}

func openFile(t *testing.T, text string) *os.File {
	t.Helper()
	path := filepath.Join(t.TempDir(), "upload")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

func TestBody_RepeatsExactTypesFromTheirOffset(t *testing.T) {
	const text = "--text"
	for name, reader := range map[string]io.Reader{
		"bytes.Buffer": bytes.NewBufferString(text), "bytes.Reader": bytes.NewReader([]byte(text)),
		"strings.Reader": strings.NewReader(text), "two NopClosers": io.NopCloser(strings.NewReader(text)),
		"file": openFile(t, text), "section of a file": io.NewSectionReader(openFile(t, "<"+text+">"), 1, 6),
		"section in memory": io.NewSectionReader(strings.NewReader("<"+text+">"), 1, 6),
	} {
		t.Run(name, func(t *testing.T) {
			_, err := io.CopyN(io.Discard, reader, 2)
			require.NoError(t, err)
			body := replay.New(&http.Request{Body: io.NopCloser(reader)}, 0)
			defer body.Close()
			require.True(t, body.IsRepeatable())
			for _, expected := range []string{"te", "text", "text"} {
				requireAttempt(t, body, int64(len(expected)), expected)
			}
		})
	}
}

func TestBody_TreatsOtherTypesAsStreams(t *testing.T) {
	type embeddedFile struct{ *os.File }
	type embeddedReader struct{ *strings.Reader }
	pipe, writer, err := os.Pipe()
	require.NoError(t, err)
	defer writer.Close()
	defer pipe.Close()
	for _, reader := range []io.Reader{
		embeddedFile{openFile(t, "x")}, embeddedReader{strings.NewReader("x")}, pipe,
		io.NewSectionReader(embeddedReader{strings.NewReader("x")}, 0, 1),
	} {
		assert.False(t, replay.New(&http.Request{Body: io.NopCloser(reader)}, 0).IsRepeatable(), "%T", reader)
	}
}

func TestFile_IsClosedAfterBodyAndEveryReader(t *testing.T) {
	file := openFile(t, "text")
	body := replay.New(&http.Request{Body: file}, 0)
	requireAttempt(t, body, 9, "text")
	reader := openReader(t, body)
	body.Close()
	data, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "text", string(data))
	require.NoError(t, reader.Close())
	require.ErrorIs(t, file.Close(), os.ErrClosed)
}

func TestFile_ChangeFailsBeforeLastByte(t *testing.T) {
	for _, c := range []struct {
		newText, expectedErr string
		keepsTime            bool
	}{
		{"", "size of file", true}, {"text and more", "from 4 to 13 bytes", true},
		{"TEXT", "differs from an earlier attempt", true}, {"text", "modification time", false},
	} {
		file := openFile(t, "text")
		info, err := file.Stat()
		require.NoError(t, err)
		body := replay.New(&http.Request{Body: file, ContentLength: 4}, 0)
		requireAttempt(t, body, 2, "te")
		reader := openReader(t, body)

		modTime := time.Unix(1, 0)
		if c.keepsTime {
			modTime = info.ModTime()
		}
		require.NoError(t, os.WriteFile(file.Name(), []byte(c.newText), 0o600))
		require.NoError(t, os.Chtimes(file.Name(), time.Time{}, modTime))
		data, err := io.ReadAll(reader)
		require.ErrorIs(t, err, replay.ErrChanged)
		require.ErrorContains(t, err, c.expectedErr)
		assert.Less(t, len(data), 4)
	}
}

func TestGetBody_CopyIsVerified(t *testing.T) {
	inMemory := func(text string) io.ReadCloser { return io.NopCloser(strings.NewReader(text)) }
	for name, c := range map[string]struct {
		original, second io.ReadCloser
		isAccepted       bool
	}{
		"equal":                  {inMemory("text"), newStream("text"), true},
		"generated":              {newStream("text"), newStream("TEXT"), true},
		"stale":                  {inMemory("text"), inMemory("TEXT"), false},
		"stale, under a wrapper": {newStream("text"), inMemory("TEXT"), false},
		"shorter":                {newStream("text"), newStream("tex"), false},
		"longer":                 {newStream("text"), newStream("texts"), false},
		"empty":                  {inMemory("text"), http.NoBody, false},
		"nil":                    {newStream("text"), nil, false},
	} {
		body := replay.New(&http.Request{Body: c.original, GetBody: func() (io.ReadCloser, error) { return c.second, nil }}, 0)
		requireAttempt(t, body, 9, "text")
		actual, err := readAttempt(body, 9)
		assert.Equal(t, !c.isAccepted, errors.Is(err, replay.ErrChanged), name)
		assert.Equal(t, c.isAccepted, len(actual) == 4, name)
	}
}

func TestBody_ClosesUnopenedOriginalOnce(t *testing.T) {
	for _, getBody := range []func() (io.ReadCloser, error){nil, func() (io.ReadCloser, error) { return http.NoBody, nil }} {
		source := newStream("text")
		replay.New(&http.Request{Body: source, GetBody: getBody}, 0).Close()
		assert.EqualValues(t, 1, source.closeCount.Load())
	}
}

func TestStream_IsReplayableUpToLimit(t *testing.T) {
	unread := strings.NewReader("0123456789")
	source := &countingCloser{Reader: unread}
	body := replay.New(&http.Request{Body: source}, 4)
	for _, expected := range []string{"", "01", "0123", "0"} {
		requireAttempt(t, body, int64(len(expected)), expected)
		require.NoError(t, body.Pause())
	}
	assert.Equal(t, 6, unread.Len(), "nothing is read ahead")
	assert.Zero(t, source.closeCount.Load())

	requireAttempt(t, body, 99, "0123456789")
	require.ErrorContains(t, body.Pause(), "MaxBodyBuffer of 4 bytes")
	_, err := body.Open()
	require.Error(t, err)
	body.Close()
	assert.EqualValues(t, 1, source.closeCount.Load())
}

func TestStream_NextReaderGetsResultOfBlockedRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, writer := io.Pipe()
		source := &countingCloser{Reader: reader}
		body := replay.New(&http.Request{Body: source}, 0)
		first := openReader(t, body)
		time.AfterFunc(time.Second, func() { first.Close() })
		_, err := first.Read(make([]byte, 8))
		require.ErrorIs(t, err, http.ErrBodyReadAfterClose)

		_, err = io.WriteString(writer, "late")
		require.NoError(t, errors.Join(err, writer.Close()))
		requireAttempt(t, body, 99, "late")
		body.Close()
		assert.EqualValues(t, 1, source.closeCount.Load())
	})
}

func TestStream_PauseBlocksReaderUntilClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newStream("text")
		body := replay.New(&http.Request{Body: source}, 0)
		reader := openReader(t, body)
		require.NoError(t, body.Pause())
		time.AfterFunc(time.Second, body.Close)

		startTime := time.Now()
		data, err := io.ReadAll(reader)
		require.NoError(t, err)
		assert.Equal(t, "text", string(data))
		assert.Equal(t, time.Second, time.Since(startTime))
		assert.Zero(t, source.closeCount.Load())
		require.NoError(t, reader.Close())
		assert.EqualValues(t, 1, source.closeCount.Load())
	})
}

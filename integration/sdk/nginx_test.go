//go:build integration

package sdk

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/integration/testserver"
)

// startNginx serves content as /file behind toxiproxy, and returns the file's path.
func startNginx(t *testing.T, directives string, content []byte) (s *proxiedServer, path string) {
	t.Helper()
	root := t.TempDir()
	path = filepath.Join(root, "file")
	writeFile(t, path, content, time.Now())
	s = &proxiedServer{t: t}
	base := new(http.Transport)
	t.Cleanup(base.CloseIdleConnections)
	s.startProxy("http", testserver.Nginx(t, fmt.Sprintf("root %q; %s", root, directives)).Addr, base)
	return s, path
}

// writeFile replaces a file, and sets its modification time.
func writeFile(t *testing.T, path string, content []byte, modified time.Time) {
	t.Helper()
	require.NoError(t, os.WriteFile(path+".new", content, 0o600))
	require.NoError(t, os.Chtimes(path+".new", time.Time{}, modified))
	require.NoError(t, os.Rename(path+".new", path))
}

func (s *proxiedServer) openFile() *http.Response {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, s.url+"file", nil)
	require.NoError(s.t, err)
	resp, err := s.client.Do(req)
	require.NoError(s.t, err)
	return resp
}

func TestNginx_ResumesTruncatedDownload(t *testing.T) {
	content := newAsset()
	for _, directives := range []string{"", "etag off;", "max_ranges 0;", "gzip on; gzip_types *;"} {
		t.Run(directives, func(t *testing.T) {
			s, _ := startNginx(t, directives, content)
			s.truncateAfter(900_000)
			resp := s.openFile()
			defer resp.Body.Close()
			s.beforeRetry = s.removeToxics
			actual, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(content, actual))
			assert.Equal(t, 1, s.countEvents(retry.Resumed))
		})
	}
}

func TestNginx_ResumesStalledDownload(t *testing.T) {
	content := newAsset()
	// Each response sends its first 1500 KiB, and then one byte a second.
	s, _ := startNginx(t, "limit_rate_after 1500k; limit_rate 1;", content)
	s.transport.StallTimeout = 300 * time.Millisecond
	resp := s.openFile()
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(content, actual))
	require.ErrorContains(t, s.events[len(s.events)-1].Err, "StallTimeout")
}

func TestNginx_ReplacedFileIsNeverSpliced(t *testing.T) {
	content := newAsset()
	for name, c := range map[string]struct {
		directives, expectedCause string
		replacement               []byte
		modified                  time.Time
	}{
		"other ETag":         {"", "response has ETag", bytes.Repeat([]byte("x"), len(content)+1), time.Now()},
		"same Last-Modified": {"etag off;", "response differs", bytes.Repeat([]byte("x"), len(content)), time.Now()},
		"reproducible build": {"", "response differs", bytes.Repeat([]byte("x"), len(content)), time.Unix(1, 0)},
	} {
		t.Run(name, func(t *testing.T) {
			s, path := startNginx(t, c.directives, content)
			writeFile(t, path, content, c.modified)
			s.truncateAfter(900_000)
			resp := s.openFile()
			defer resp.Body.Close()
			writeFile(t, path, c.replacement, c.modified)
			s.beforeRetry = s.removeToxics
			actual, err := io.ReadAll(resp.Body)
			require.ErrorContains(t, err, c.expectedCause)
			assert.True(t, bytes.HasPrefix(content, actual))
		})
	}
}

//go:build integration

package sdk

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"resty.dev/v3"
)

// throttleFirstUpload responds 429 to the first upload, and then reports whether the form's
// file equals content.
func throttleFirstUpload(content []byte) handler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		var actual []byte
		if file, _, err := r.FormFile("file"); err == nil {
			defer file.Close()
			actual, _ = io.ReadAll(file)
		}
		if n == 1 {
			w.WriteHeader(http.StatusTooManyRequests)
		}
		_, _ = fmt.Fprint(w, bytes.Equal(content, actual))
	}
}

// uploadMultipart posts content as a form's file, which resty streams through a pipe.
func (s *proxiedServer) uploadMultipart(content []byte) *resty.Response {
	s.t.Helper()
	client := resty.NewWithClient(s.client)
	defer func() { _ = client.Close() }()
	resp, err := client.R().SetContext(s.t.Context()).SetFileReader("file", "widgets.bin", bytes.NewReader(content)).Post(s.url)
	require.NoError(s.t, err)
	return resp
}

func TestResty_MultipartUploadIsResentFromBuffer(t *testing.T) {
	content := newAsset()
	for name, c := range map[string]struct {
		maxBodyBuffer  int64
		expectedStatus int
	}{
		"no buffer":    {0, http.StatusTooManyRequests},
		"small buffer": {1 << 20, http.StatusTooManyRequests},
		"large buffer": {4 << 20, http.StatusOK},
	} {
		t.Run(name, func(t *testing.T) {
			runOverEachProtocol(t, throttleFirstUpload(content), func(t *testing.T, s *proxiedServer) {
				s.transport.MaxBodyBuffer = c.maxBodyBuffer
				resp := s.uploadMultipart(content)
				assert.Equal(t, c.expectedStatus, resp.StatusCode())
				assert.Equal(t, "true", resp.String())
			})
		})
	}
}

func TestResty_UnreadMultipartUploadIsResent(t *testing.T) {
	content := newAsset()
	serve := func(n int, w http.ResponseWriter, r *http.Request) { throttleFirstUpload(content)(n+1, w, r) }
	runOverEachProtocol(t, serve, func(t *testing.T, s *proxiedServer) {
		s.stopUntilRetry()
		assert.Equal(t, "true", s.uploadMultipart(content).String())
	})
}

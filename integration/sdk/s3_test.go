//go:build integration

package sdk

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// newS3Client returns a client that keeps the SDK's retries.
func (s *proxiedServer) newS3Client() *s3.Client {
	return s3.New(s3.Options{
		Region: "local", BaseEndpoint: &s.url, UsePathStyle: true,
		HTTPClient: s.client, Retryer: newSDKRetryer(), Credentials: staticCredentials,
	})
}

var objectData = strings.Repeat("0123456789abcdef", 1<<14)

func TestS3_SDKRetriesSlowDown(t *testing.T) {
	var storedData atomic.Pointer[string]
	s := newProxiedServer(t, false, func(n int, w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if n == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			_, _ = io.WriteString(w, "<Error><Code>SlowDown</Code></Error>")
			return
		}
		storedData.Store(new(string(body)))
	})
	s.transport.Policy.Schedule = retry.Steps()
	_, err := s.newS3Client().PutObject(t.Context(), &s3.PutObjectInput{Bucket: new("files"), Key: new("a"), Body: strings.NewReader(objectData)})
	require.NoError(t, err)
	assert.Equal(t, objectData, *storedData.Load())
	assert.EqualValues(t, 2, s.requestCount.Load())
}

func TestS3_TruncatedDownloadResumes(t *testing.T) {
	serveObject := func(_ int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(objectData))
	}
	runOverEachProtocol(t, serveObject, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(len(objectData) * 3 / 4) // on every connection, so only a range can complete the body
		output, err := s.newS3Client().GetObject(t.Context(), &s3.GetObjectInput{Bucket: new("files"), Key: new("a")})
		require.NoError(t, err)
		defer output.Body.Close()
		body, err := io.ReadAll(output.Body)
		require.NoError(t, err)
		assert.Equal(t, objectData, string(body))
		assert.Positive(t, s.countEvents(retry.Resumed))
	})
}

//go:build integration

package sdk

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-github/v94/github"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func (s *proxiedServer) newGitHubClient() *github.Client {
	s.t.Helper()
	client, err := github.NewClient(github.WithTransport(s.transport), github.WithURLs(&s.url, &s.url))
	require.NoError(s.t, err)
	return client
}

func newAsset() []byte {
	content := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return content
}

func serveRepository(_ int, w http.ResponseWriter, _ *http.Request) {
	_, _ = io.WriteString(w, `{"name": "widgets"}`)
}

func TestGitHub_ResumesAssetWhenEveryConnectionIsTruncated(t *testing.T) {
	content := newAsset()
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `"asset-1"`)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	}, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(150_000)
		body, _, err := s.newGitHubClient().Repositories.DownloadReleaseAsset(t.Context(), "acme", "widgets", 1, s.client)
		require.NoError(t, err)
		defer body.Close()
		actual, err := io.ReadAll(body)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(content, actual))
		assert.Greater(t, s.countEvents(retry.Resumed), 10)
	})
}

func TestGitHub_DecodesTruncatedList(t *testing.T) {
	issues := make([]github.Issue, 1000)
	for i := range issues {
		issues[i] = github.Issue{Number: new(i), Body: new(strings.Repeat("text ", 100))}
	}
	runOverEachProtocol(t, func(n int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Etag", `W/"list-1"`)
		w.Header().Set("X-Ratelimit-Remaining", fmt.Sprint(5000-n))
		_ = json.NewEncoder(w).Encode(issues)
	}, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(200_000)
		s.beforeRetry = s.removeToxics
		actual, _, err := s.newGitHubClient().Issues.ListByRepo(t.Context(), "acme", "widgets", nil)
		require.NoError(t, err)
		assert.Len(t, actual, len(issues))
		assert.Equal(t, 1, s.countEvents(retry.Resumed))
	})
}

func TestGitHub_WaitsForRateLimitReset(t *testing.T) {
	for name, limit := range map[string]func(http.Header){
		"secondary": func(h http.Header) { h.Set("Retry-After", "1") },
		"primary": func(h http.Header) {
			now := time.Now()
			h.Set("Date", now.UTC().Format(http.TimeFormat))
			h.Set("X-Ratelimit-Remaining", "0")
			h.Set("X-Ratelimit-Reset", fmt.Sprint(now.Unix()+1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newProxiedServer(t, true, func(n int, w http.ResponseWriter, r *http.Request) {
				if n == 1 {
					limit(w.Header())
					w.WriteHeader(http.StatusForbidden)
				}
				serveRepository(n, w, r)
			})
			repository, _, err := s.newGitHubClient().Repositories.Get(t.Context(), "acme", "widgets")
			require.NoError(t, err)
			assert.Equal(t, "widgets", repository.GetName())
			assert.GreaterOrEqual(t, s.events[0].Delay, time.Second)
		})
	}
}

func TestGitHub_DistantResetReturnsSDKError(t *testing.T) {
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Ratelimit-Remaining", "0")
		w.Header().Set("X-Ratelimit-Reset", fmt.Sprint(time.Now().Add(time.Hour).Unix()))
		w.WriteHeader(http.StatusForbidden)
		_, _ = io.WriteString(w, `{"message": "API rate limit exceeded"}`)
	}, func(t *testing.T, s *proxiedServer) {
		_, _, err := s.newGitHubClient().Repositories.Get(t.Context(), "acme", "widgets")
		var limitErr *github.RateLimitError
		require.ErrorAs(t, err, &limitErr)
		assert.Equal(t, "API rate limit exceeded", limitErr.Message)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestGitHub_UploadsFileAfterRefusedConnection(t *testing.T) {
	content, path := newAsset(), filepath.Join(t.TempDir(), "widgets.bin")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, r *http.Request) {
		actual, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, `{"state": "%v"}`, bytes.Equal(content, actual))
	}, func(t *testing.T, s *proxiedServer) {
		file, err := os.Open(path)
		require.NoError(t, err)
		defer file.Close()
		s.stopUntilRetry()
		uploaded, _, err := s.newGitHubClient().Repositories.UploadReleaseAsset(t.Context(), "acme", "widgets", 1, &github.UploadOptions{Name: "widgets.bin"}, file)
		require.NoError(t, err)
		assert.Equal(t, "true", uploaded.GetState())
		assert.Equal(t, 1, s.countEvents(retry.Recovered))
	})
}

func TestGitHub_LostResponseCreatesIssueOnce(t *testing.T) {
	runOverEachProtocol(t, serveRepository, func(t *testing.T, s *proxiedServer) {
		client := s.newGitHubClient()
		_, _, err := client.Repositories.Get(t.Context(), "acme", "widgets")
		require.NoError(t, err)

		s.truncateAfter(1)
		s.beforeRetry = s.removeToxics
		_, _, err = client.Issues.Create(t.Context(), "acme", "widgets", github.CreateIssueRequest{Title: "Once"})
		if err != nil { // or else the connection was closed before the request was sent
			require.ErrorIs(t, err, retry.ErrOutcomeUnknown)
		}
		assert.LessOrEqual(t, s.requestCount.Load(), int32(2))
	})
}

func TestGitHub_RetriesConnectionReset(t *testing.T) {
	runOverEachProtocol(t, serveRepository, func(t *testing.T, s *proxiedServer) {
		s.addToxic("reset_peer", "upstream", `{"timeout": 0}`)
		s.beforeRetry = s.removeToxics
		repository, _, err := s.newGitHubClient().Repositories.Get(t.Context(), "acme", "widgets")
		require.NoError(t, err)
		assert.Equal(t, "widgets", repository.GetName())
		assert.Equal(t, 1, s.countEvents(retry.Recovered))
	})
}

//go:build integration

package sdk

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func (s *proxiedServer) newOpenAIClient() *openai.Client {
	config := openai.DefaultConfig("test-key")
	config.BaseURL, config.HTTPClient = s.url+"v1", s.client
	return openai.NewClientWithConfig(config)
}

var chatRequest = openai.ChatCompletionRequest{Model: "test", Messages: []openai.ChatCompletionMessage{{Role: "user", Content: "ping"}}}

func TestOpenAI_ObeysRetryAfterMs(t *testing.T) {
	runOverEachProtocol(t, func(n int, w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if n == 1 {
			w.Header().Set("Retry-After-Ms", "300")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		_, _ = fmt.Fprintf(w, `{"choices": [{"message": {"content": %q}}]}`, body)
	}, func(t *testing.T, s *proxiedServer) {
		s.addToxic("slicer", "downstream", `{"average_size": 50, "delay": 10}`)
		completion, err := s.newOpenAIClient().CreateChatCompletion(t.Context(), chatRequest)
		require.NoError(t, err)
		assert.Contains(t, completion.Choices[0].Message.Content, "ping")
		assert.InDelta(t, 315*time.Millisecond, s.events[0].Delay, float64(15*time.Millisecond))
	})
}

func TestOpenAI_ShouldRetryFalseReturnsSDKError(t *testing.T) {
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Should-Retry", "false")
		w.WriteHeader(http.StatusTooManyRequests)
		_, _ = io.WriteString(w, `{"error": {"message": "no credit", "type": "insufficient_quota"}}`)
	}, func(t *testing.T, s *proxiedServer) {
		_, err := s.newOpenAIClient().CreateChatCompletion(t.Context(), chatRequest)
		var apiErr *openai.APIError
		require.ErrorAs(t, err, &apiErr)
		assert.Equal(t, "insufficient_quota", apiErr.Type)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestOpenAI_StreamIsRetriedButNotResumed(t *testing.T) {
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i := range 2000 {
			_, _ = fmt.Fprintf(w, "data: {\"id\": \"%d\", \"model\": %q}\n\n", i, strings.Repeat("x", 100))
		}
		_, _ = io.WriteString(w, "data: [DONE]\n\n")
	}, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(100_000)
		s.stopUntilRetry()
		stream, err := s.newOpenAIClient().CreateChatCompletionStream(t.Context(), chatRequest)
		require.NoError(t, err)
		defer func() { _ = stream.Close() }()

		received := 0
		for {
			chunk, err := stream.Recv()
			if err != nil {
				require.NotErrorIs(t, err, io.EOF, "the truncation is reported")
				break
			}
			require.Equal(t, fmt.Sprint(received), chunk.ID)
			received++
		}
		assert.Positive(t, received)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}

func TestOpenAI_ResumesTruncatedFile(t *testing.T) {
	content := strings.Repeat(`{"custom_id": "a", "response": {}}`+"\n", 20_000)
	runOverEachProtocol(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, content)
	}, func(t *testing.T, s *proxiedServer) {
		s.truncateAfter(300_000)
		s.beforeRetry = s.removeToxics
		file, err := s.newOpenAIClient().GetFileContent(t.Context(), "file-1")
		require.NoError(t, err)
		defer file.Close()
		actual, err := io.ReadAll(file)
		require.NoError(t, err)
		assert.True(t, bytes.Equal([]byte(content), actual))
		assert.Equal(t, 1, s.countEvents(retry.Resumed))
	})
}

//go:build integration

package recipes

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/retry/retry/retryhttp"
)

func getStatus(ctx context.Context, client *http.Client) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, apiURL, nil)
	if err != nil {
		return 0, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

func TestOAuthClient_RejectedCredentialsAreNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := clientcredentials.Config{TokenURL: apiURL + "/token", AuthStyle: oauth2.AuthStyleInHeader}
		tokens := config.TokenSource(t.Context())

		requestCount := serveStatuses(t, http.StatusUnauthorized)
		_, err := getStatus(t.Context(), newOAuthClient(tokens))
		require.ErrorAs(t, err, new(*oauth2.RetrieveError))
		assert.Equal(t, 1, *requestCount)

		requestCount = serveStatuses(t, http.StatusUnauthorized)
		oauthInsideClient := &http.Client{Transport: &retryhttp.Transport{Base: &oauth2.Transport{Source: tokens}}}
		_, err = getStatus(t.Context(), oauthInsideClient)
		require.ErrorAs(t, err, new(*oauth2.RetrieveError))
		assert.Equal(t, 10, *requestCount)
	})
}

func TestOAuthClient_EveryAttemptHasToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var authorizations []string
		serveRequests(t, func(w http.ResponseWriter, req *http.Request) {
			authorizations = append(authorizations, req.Header.Get("Authorization"))
			if len(authorizations) == 1 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		status, err := getStatus(t.Context(), newOAuthClient(oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "t"})))
		require.NoError(t, err)
		assert.Equal(t, http.StatusOK, status)
		assert.Equal(t, []string{"Bearer t", "Bearer t"}, authorizations)
	})
}

//go:build integration

package sdk

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

var staticCredentials = aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
	return aws.Credentials{AccessKeyID: "test", SecretAccessKey: "test"}, nil
})

// getItem reads through the SDK. The options are given in full, so the SDK looks up no
// credentials, configuration or endpoint.
func (s *proxiedServer) getItem(ctx context.Context, client *http.Client, retryer aws.Retryer) (*dynamodb.GetItemOutput, error) {
	return dynamodb.New(dynamodb.Options{
		Region: "local", BaseEndpoint: &s.url, HTTPClient: client, Retryer: retryer, Credentials: staticCredentials,
	}).GetItem(ctx, &dynamodb.GetItemInput{
		TableName: new("users"), Key: map[string]types.AttributeValue{"id": &types.AttributeValueMemberS{Value: "7"}},
	})
}

func newSDKRetryer() aws.Retryer {
	return awsretry.NewStandard(func(o *awsretry.StandardOptions) { o.MaxBackoff = time.Millisecond })
}

const itemJSON = `{"Item": {"id": {"S": "7"}}}`

func throttleFirstRequest(n int, w http.ResponseWriter, _ *http.Request) {
	if n > 1 {
		_, _ = io.WriteString(w, itemJSON)
		return
	}
	w.WriteHeader(http.StatusBadRequest)
	_, _ = io.WriteString(w, `{"__type": "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}`)
}

func TestDynamoDB_ThrottlingNeedsSDKRetries(t *testing.T) {
	s := newProxiedServer(t, false, throttleFirstRequest)
	_, err := s.getItem(t.Context(), s.client, aws.NopRetryer{})
	require.ErrorAs(t, err, new(*types.ProvisionedThroughputExceededException))

	s = newProxiedServer(t, false, throttleFirstRequest)
	var breaker retry.Breaker
	output, err := breaker.Do(t.Context(), func(ctx context.Context) (*dynamodb.GetItemOutput, error) {
		return s.getItem(ctx, &http.Client{Transport: s.transport.Base}, newSDKRetryer())
	})
	require.NoError(t, err)
	assert.Contains(t, output.Item, "id")
}

func TestDynamoDB_SDKRetriesStalledResponse(t *testing.T) {
	var isSigned atomic.Bool
	s := newProxiedServer(t, false, func(n int, w http.ResponseWriter, r *http.Request) {
		isSigned.Store(strings.HasPrefix(r.Header.Get("Authorization"), "AWS4-HMAC-SHA256"))
		_, _ = io.Copy(io.Discard, r.Body)
		if n > 1 {
			_, _ = io.WriteString(w, itemJSON)
			return
		}
		_, _ = io.WriteString(w, itemJSON[:10])
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	client := &http.Client{Transport: &retryhttp.Transport{
		Base: s.transport.Base, Policy: retry.Policy{Schedule: retry.Steps()}, StallTimeout: 300 * time.Millisecond,
	}}
	output, err := s.getItem(t.Context(), client, newSDKRetryer())
	require.NoError(t, err)
	assert.Contains(t, output.Item, "id")
	assert.True(t, isSigned.Load())
	assert.EqualValues(t, 2, s.requestCount.Load())
}

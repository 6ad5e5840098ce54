package scenario

import (
	"context"
	"net/http"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// aws runs the SDK's own retry loop around a RoundTripper.
type aws struct {
	loop *awsretry.Attempt
	base http.RoundTripper
}

func newAWS(base http.RoundTripper, retryer awssdk.Retryer) http.RoundTripper {
	sameRequest := func(req any) any { return req }
	return aws{awsretry.NewAttemptMiddleware(retryer, sameRequest), base}
}

func (a aws) RoundTrip(req *http.Request) (*http.Response, error) {
	var resp *http.Response
	attempt := func(context.Context, middleware.FinalizeInput) (_ middleware.FinalizeOutput, _ middleware.Metadata, err error) {
		resp, err = a.send(req) //nolint:bodyclose // the caller does
		return middleware.FinalizeOutput{}, middleware.Metadata{}, err
	}
	_, _, err := a.loop.HandleFinalize(req.Context(), middleware.FinalizeInput{}, middleware.FinalizeHandlerFunc(attempt))
	return resp, err
}

// send makes one attempt, and reports a bad status as an SDK client does.
func (a aws) send(req *http.Request) (*http.Response, error) {
	resp, err := a.base.RoundTrip(req)
	if err != nil || resp.StatusCode == http.StatusOK {
		return resp, err
	}
	_ = resp.Body.Close()
	cause := errStatus
	if resp.StatusCode == http.StatusTooManyRequests {
		cause = &smithy.GenericAPIError{Code: "TooManyRequestsException"}
	}
	return nil, &smithyhttp.ResponseError{Response: &smithyhttp.Response{Response: resp}, Err: cause}
}

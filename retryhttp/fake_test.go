package retryhttp_test

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/retry/retry/retryhttp"
)

// A fakeBase is a Base in memory, for tests on a fake clock. It fires no trace. It
// tells serve which attempt it is serving, from 1.
type fakeBase struct {
	serve        func(n int, req *http.Request) (*http.Response, error)
	attemptCount atomic.Int32
}

func (f *fakeBase) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	return f.serve(int(f.attemptCount.Add(1)), req)
}

// countAttempts returns how many attempts one GET makes.
func (f *fakeBase) countAttempts(ctx context.Context, t *retryhttp.Transport, target string) int {
	before := f.attemptCount.Load()
	sendRequest(&http.Client{Transport: t}, newGetRequest(ctx, target))
	return int(f.attemptCount.Load() - before)
}

func newStatusBase(status int) *fakeBase {
	return &fakeBase{serve: func(int, *http.Request) (*http.Response, error) { return newResponse(status), nil }}
}

func blockUntilCanceled(_ int, req *http.Request) (*http.Response, error) {
	<-req.Context().Done()
	return nil, req.Context().Err()
}

func newGetRequest(ctx context.Context, target string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	if err != nil {
		panic(err)
	}
	return req
}

// newResponse returns a response with no body. Its headers are names and values in turn.
func newResponse(status int, headers ...string) *http.Response {
	resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody}
	for i := 0; i < len(headers); i += 2 {
		resp.Header.Add(headers[i], headers[i+1])
	}
	return resp
}

func withBody(resp *http.Response, body io.Reader) *http.Response {
	resp.Body, resp.ContentLength = io.NopCloser(body), -1
	return resp
}

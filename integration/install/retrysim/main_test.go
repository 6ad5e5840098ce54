package main

import (
	"net/http"
	"testing"

	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim"
)

func TestDefaultClient_ToleratesAFlakyServer(t *testing.T) {
	wrap := func(base http.RoundTripper) http.RoundTripper { return &retryhttp.Transport{Base: base} }
	result := retrysim.Play(t, "flaky", wrap, retrysim.Options{Rate: 10})
	if result.Success < 0.95 {
		t.Errorf("only %v of the calls succeeded", result.Success)
	}
}

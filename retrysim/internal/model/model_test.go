package model

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sec = time.Second

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func noRetries(base http.RoundTripper) http.RoundTripper { return base }

// newConstantClient returns a client with no jitter, whose results can be calculated. A
// negative number of retries is no limit.
func newConstantClient(delay time.Duration, retries int) Wrap {
	return func(base http.RoundTripper) http.RoundTripper {
		return roundTripper(func(req *http.Request) (*http.Response, error) {
			for left := retries; ; left-- {
				resp, err := base.RoundTrip(req)
				if left == 0 || err == nil && resp.StatusCode == http.StatusOK {
					return resp, err
				}
				if err := sleep(req.Context(), delay); err != nil {
					return nil, err
				}
			}
		})
	}
}

func TestScenario_SuccessWithNoRetries(t *testing.T) {
	for _, c := range []struct {
		scenario Scenario
		success  float64
	}{
		{Flaky(0.2), 80},
		{Hanging(0.33), 67},
		{BrokenEndpoint(), 90 * 0.8},
		{Blip(10 * sec), 0},
		{Restart(), 100 * 60.0 / 70},
		{Shedding(), 60}, // 0.6 of jobs and 0.4 of rejections come to 0.7
		{Workers(50, 2000, 5, http.StatusServiceUnavailable), 1}, // the burst, and 0.8s of tokens
		{Batch(200), 10},
	} {
		t.Run(c.scenario.Name, func(t *testing.T) {
			actual := c.scenario.Run(t, noRetries, 1)
			assert.InDelta(t, c.success, actual.Success, 2)
			assert.InDelta(t, 1, actual.Attempts, 0)
		})
	}
}

func TestStalls_QueueDrainsUnlessRetriesFillIt(t *testing.T) {
	scenario := Overload(10 * sec).WithRate(20)
	assert.InDelta(t, 11, scenario.Run(t, noRetries, 1).Recovery.Seconds(), 1)
	assert.Equal(t, Never, scenario.Run(t, newConstantClient(sec, 4), 1).Recovery)
}

func TestSlows_QueuesExcessLoad(t *testing.T) {
	scenario := Overload(4 * sec)
	scenario.Fault.Kind, scenario.Fault.Share = Slows, 0.8
	actual := scenario.Run(t, noRetries, 1)
	assert.InDelta(t, 100, actual.Success, 0)
	assert.InDelta(t, 1, actual.Timeline[getSecondIndex(3*sec)].Backlog.Seconds(), 0.05, "400 calls at 80 a second take 5s")
}

func TestSingleCall_WaitsAndAttempts(t *testing.T) {
	scenario := SingleCall(2500 * time.Millisecond)
	succeeded := scenario.Run(t, newConstantClient(sec, 3), 1)
	assert.InDelta(t, 100, succeeded.Success, 0)
	assert.InDelta(t, 4, succeeded.Attempts, 0)
	assert.Equal(t, 3*sec+4*defaultLatency, succeeded.MedianWait)
	assert.Equal(t, succeeded.MedianWait, succeeded.Finish)
	assert.Zero(t, succeeded.FailureWait)

	failed := scenario.Run(t, newConstantClient(sec, 1), 1)
	assert.Zero(t, failed.Success)
	assert.Equal(t, sec+2*defaultLatency, failed.FailureWait)
}

func TestScenario_WithinLimitsAttemptStart(t *testing.T) {
	scenario := SingleCall(2500 * time.Millisecond)
	scenario.Within = 3*sec + 3*defaultLatency
	assert.InDelta(t, 100, scenario.Run(t, newConstantClient(sec, 3), 1).Success, 0)
	scenario.Within--
	assert.Zero(t, scenario.Run(t, newConstantClient(sec, 3), 1).Success)
}

func TestResult_PeakIncludesBacklog(t *testing.T) {
	actual := Blip(5*sec).Run(t, newConstantClient(sec, -1), 1)
	assert.InDelta(t, 6, actual.Peak, 0.2, "five seconds of calls, and the new ones")
	assert.InDelta(t, defaultRate, actual.Timeline[0].Attempts, 0, "the warm-up is healthy")
}

func TestCallers_EachClientIsUsed(t *testing.T) {
	var used atomic.Int32
	wrap := func(base http.RoundTripper) http.RoundTripper {
		var seen atomic.Bool
		return roundTripper(func(req *http.Request) (*http.Response, error) {
			if !seen.Swap(true) {
				used.Add(1)
			}
			return base.RoundTrip(req)
		})
	}
	Blip(sec).WithClients(7).Run(t, wrap, 1)
	assert.EqualValues(t, 7, used.Load())
}

func TestCallers_ChainMultipliesAttempts(t *testing.T) {
	assert.InDelta(t, 27, SingleCall(time.Minute).WithChain().Run(t, newConstantClient(0, 2), 1).Attempts, 0)
}

func TestCallers_ClosedLoopBlocksDuringFault(t *testing.T) {
	scenario := Blip(10 * sec)
	scenario.Callers.Workers = 50
	actual := scenario.Run(t, newConstantClient(sec, -1), 1)
	assert.InDelta(t, defaultRate, actual.Timeline[getSecondIndex(-2*sec)].Calls, 15)
	assert.Zero(t, actual.Timeline[getSecondIndex(5*sec)].Calls)
	assert.InDelta(t, 100, actual.Success, 0)
	assert.InDelta(t, 20, actual.Finish.Seconds(), 1, "10s of jobs after a blip of 10s")
}

func TestCallers_GroupsAndBatch(t *testing.T) {
	scenario := Blip(10 * sec).WithRate(10).WithGroups(50)
	scenario.Callers.BatchSize = 7
	timeline := scenario.Run(t, noRetries, 1).Timeline
	for now, expected := range map[time.Duration]float64{-5 * sec: 50, -sec: 0, 0: 57, sec: 0, 5 * sec: 50} {
		assert.InDelta(t, expected, timeline[getSecondIndex(now)].Calls, 1e-9, "at %v", now)
	}
}

func TestCallers_Timeouts(t *testing.T) {
	scenario := Flaky(0).WithRate(20)
	scenario.Callers.Timeouts = []time.Duration{defaultLatency / 2, 0}
	result := scenario.Run(t, noRetries, 1)
	assert.InDelta(t, 50, result.Success, 5)
	assert.Equal(t, defaultLatency/2, result.FailureWait)
}

func TestFault_ThrottledTenant(t *testing.T) {
	scenario := SingleCall(sec)
	scenario.RunCount = 1
	scenario.Fault = Fault{Length: Never, Broken: 1, IsBrokenThrottled: true, Status: http.StatusTooManyRequests, RetryAfter: 7 * sec}
	result := scenario.Run(t, func(base http.RoundTripper) http.RoundTripper {
		return roundTripper(func(req *http.Request) (*http.Response, error) {
			resp, err := base.RoundTrip(req)
			assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode)
			assert.Equal(t, "7", resp.Header.Get("Retry-After"))
			return resp, err
		})
	}, 1)
	assert.InDelta(t, 1, result.Attempts, 0)
}

func TestFault_RateLimits(t *testing.T) {
	finish := func(change func(*Fault)) float64 {
		scenario := Workers(5, 400, 5, http.StatusTooManyRequests)
		change(&scenario.Fault)
		return scenario.Run(t, newConstantClient(50*time.Millisecond, -1), 1).Finish.Seconds()
	}
	assert.InDelta(t, 20, finish(func(*Fault) {}), 0.5)
	assert.InDelta(t, 15, finish(func(f *Fault) { f.ChangesAt, f.LaterShare = 10*sec, 2 }), 0.5)
	assert.InDelta(t, 11, finish(func(f *Fault) { f.Kind, f.Window = FixedWindow, 10*sec }), 0.5, "200 in each window")
}

func TestServer_HeavyTailedAndMixedLatency(t *testing.T) {
	tailed, mixed := Flaky(0), Flaky(0)
	tailed.Server.Sigma = 1
	actual := tailed.Run(t, noRetries, 1)
	assert.InEpsilon(t, defaultLatency, actual.MedianWait, 0.1)
	assert.InEpsilon(t, 10*defaultLatency, actual.P99Wait, 0.2)

	mixed.Server.SlowShare, mixed.Server.SlowLatency = 0.1, sec
	actual = mixed.Run(t, noRetries, 1)
	assert.Equal(t, defaultLatency, actual.MedianWait)
	assert.Equal(t, sec, actual.P99Wait)
}

func TestResult_RecoveryIgnoresTailTimeouts(t *testing.T) {
	scenario := Blip(sec)
	scenario.Server.Sigma, scenario.Server.Timeout = 1, 5*defaultLatency
	assert.Zero(t, scenario.Run(t, noRetries, 1).Recovery)
}

func TestScenario_SeedIsDeterministic(t *testing.T) {
	scenario := Flaky(0.5).WithRate(5)
	first := scenario.Run(t, noRetries, 1)
	assert.Equal(t, first, scenario.Run(t, noRetries, 1))
	assert.NotEqual(t, first, scenario.Run(t, noRetries, 2))
}

func TestScenario_BoundedTerminates(t *testing.T) {
	scenario := SingleCall(time.Hour)
	scenario.Bounded, scenario.RunCount = true, 1
	longDelay := scenario.Run(t, newConstantClient(time.Minute, -1), 1)
	assert.False(t, longDelay.Storm)
	assert.Equal(t, CallTimeout, longDelay.FailureWait)

	noDelay := scenario.Run(t, newConstantClient(0, -1), 1)
	assert.True(t, noDelay.Storm)
	assert.InDelta(t, StormAttempts, noDelay.Attempts, 0)
}

func TestScenario_ClientMustPropagateContext(t *testing.T) {
	var lastErr error
	rewriting := func(change func(*http.Request) *http.Request) Wrap {
		return func(base http.RoundTripper) http.RoundTripper {
			return roundTripper(func(req *http.Request) (resp *http.Response, _ error) {
				resp, lastErr = base.RoundTrip(change(req))
				return resp, lastErr
			})
		}
	}
	scenario := SingleCall(0)
	scenario.RunCount = 1

	signed := scenario.Run(t, rewriting(func(req *http.Request) *http.Request {
		req = req.Clone(req.Context())
		req.URL.RawQuery = "signature=abc"
		return req
	}), 1)
	assert.InDelta(t, 100, signed.Success, 0)

	scenario.Run(t, rewriting(func(req *http.Request) *http.Request { return req.WithContext(context.Background()) }), 1)
	require.ErrorContains(t, lastErr, "must pass on the context")
}

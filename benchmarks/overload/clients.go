package overload

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

// A Client is a named way to build a client. All have the same retries, so only the
// limiter differs. Time in a limiter's queue never counts against attemptTimeout.
type Client struct {
	Name string
	New  func(base http.RoundTripper, attemptTimeout time.Duration) *retryhttp.Transport
}

// The clients. The peers have their default settings, except that their highest limit is
// 10,000 in place of 200, and that calls wait in a FIFO queue instead of being rejected.
var (
	Limited = Client{"Limiter", func(base http.RoundTripper, attemptTimeout time.Duration) *retryhttp.Transport {
		transport := newTransport(base, attemptTimeout)
		transport.LimitConcurrency = true
		return transport
	}}
	Unlimited = Client{"No limiter", newTransport}
	Failsafe  = newPeer("failsafe-go", newFailsafeLimiter)
	Gradient2 = newPeer("Gradient2", func() acquireFunc {
		algorithm, err := limit.NewGradient2Limit("", 20, peerMaxLimit, 20, func(int) int { return 4 }, 0.2, 600, nil, nil)
		if err != nil {
			panic(err)
		}
		return newNetflixLimiter(algorithm)
	})
	AIMD = newPeer("AIMD", func() acquireFunc { return newNetflixLimiter(limit.NewDefaultAIMDLimit("", nil)) })

	Clients = []Client{Limited, Failsafe, Gradient2, AIMD, Unlimited}
)

const peerMaxLimit = 10_000

// newTransport returns a client with the default delays and 10 attempts. Its time limit is
// long, since the time in a peer's queue counts against it.
func newTransport(base http.RoundTripper, attemptTimeout time.Duration) *retryhttp.Transport {
	schedule := retry.Policy{}.ForService("", nil).Schedule
	return &retryhttp.Transport{Base: base, Policy: retry.Policy{Schedule: schedule, MaxElapsed: 9 * time.Minute, AttemptTimeout: attemptTimeout}}
}

// An acquireFunc waits for a slot of a peer's limiter.
type acquireFunc func(context.Context) (release func(attemptEnd), err error)

type attemptEnd struct{ isFailure, isTimeout, isCanceled bool }

// newPeer returns a client with one limiter for each host, below the retries.
func newPeer(name string, newLimiter func() acquireFunc) Client {
	return Client{name, func(base http.RoundTripper, attemptTimeout time.Duration) *retryhttp.Transport {
		var mu sync.Mutex
		limiters := map[string]acquireFunc{}
		return newTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			mu.Lock()
			if limiters[req.URL.Host] == nil {
				limiters[req.URL.Host] = newLimiter()
			}
			acquire := limiters[req.URL.Host]
			mu.Unlock()
			return sendLimited(req, base, acquire, attemptTimeout)
		}), 0)
	}}
}

// sendLimited is only for responses without a body, as it ends their context.
func sendLimited(req *http.Request, base http.RoundTripper, acquire acquireFunc, timeout time.Duration) (*http.Response, error) {
	release, err := acquire(req.Context())
	if err != nil {
		return nil, err
	}
	if timeout > 0 {
		ctx, cancel := context.WithTimeout(req.Context(), timeout)
		defer cancel()
		req = req.WithContext(ctx)
	}
	resp, err := base.RoundTrip(req)
	release(attemptEnd{
		isFailure:  err != nil || resp.StatusCode != http.StatusOK,
		isTimeout:  errors.Is(err, context.DeadlineExceeded),
		isCanceled: errors.Is(err, context.Canceled),
	})
	return resp, err
}

// newFailsafeLimiter records timeouts and responses. The limiter reads only latency, so
// other failures are dropped.
func newFailsafeLimiter() acquireFunc {
	adaptive := adaptivelimiter.NewBuilder[any]().WithLimits(1, peerMaxLimit, 20).Build()
	return func(ctx context.Context) (func(attemptEnd), error) {
		permit, err := adaptive.AcquirePermit(ctx)
		return func(end attemptEnd) {
			if end.isFailure && !end.isTimeout {
				permit.Drop()
			} else {
				permit.Record()
			}
		}, err
	}
}

// newNetflixLimiter puts a FIFO queue before a limiter of go-concurrency-limits. The
// library's own queue lets new calls overtake the waiting ones.
func newNetflixLimiter(algorithm core.Limit) acquireFunc {
	const window, minLatency, windowSize = time.Second, 100 * time.Microsecond, 100 // the defaults
	delegate, err := limiter.NewDefaultLimiter(algorithm, int64(window), int64(window), int64(minLatency), windowSize,
		strategy.NewSimpleStrategy(algorithm.EstimatedLimit()), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance)
	if err != nil {
		panic(err)
	}
	front, released := make(chan struct{}, 1), make(chan struct{}, 1)
	return func(ctx context.Context) (func(attemptEnd), error) {
		select {
		case front <- struct{}{}:
			defer func() { <-front }()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		for {
			if listener, ok := delegate.Acquire(ctx); ok {
				return func(end attemptEnd) { releaseNetflixSlot(listener, end, released) }, nil
			}
			select {
			case <-released:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
	}
}

func releaseNetflixSlot(listener core.Listener, end attemptEnd, released chan<- struct{}) {
	switch {
	case end.isCanceled:
		listener.OnIgnore()
	case end.isFailure:
		listener.OnDropped()
	default:
		listener.OnSuccess()
	}
	select {
	case released <- struct{}{}:
	default:
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

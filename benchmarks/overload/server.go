package overload

import (
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"
)

// A Server has a fixed pool of workers and a FIFO queue. It also processes the requests
// whose clients have stopped waiting.
type Server struct {
	// WorkerCount is the size of the pool. 0 is no bound.
	WorkerCount int
	// Latency is the median time that a worker takes, and Sigma the shape parameter of its
	// log-normal distribution. SlowShare of the requests take 50 times as long.
	Latency          time.Duration
	Sigma, SlowShare float64
	// RejectsWhenBusy replaces the queue with status 429.
	RejectsWhenBusy bool
	// ErrorRate is the fraction of responses that are 500, whatever the load.
	ErrorRate float64

	// From ChangeAt on, the pool has LaterWorkerCount workers and the median latency is
	// LaterLatency, where those are set.
	ChangeAt, LaterLatency time.Duration
	LaterWorkerCount       int
}

const (
	slowFactor       = 50
	rejectionLatency = time.Millisecond
)

// GetMeanLatency returns the mean time that a worker takes before ChangeAt.
func (s Server) GetMeanLatency() time.Duration {
	return time.Duration(float64(s.Latency) * math.Exp(s.Sigma*s.Sigma/2) * (1 + s.SlowShare*(slowFactor-1)))
}

// A serverTransport is a running Server.
type serverTransport struct {
	Server
	start time.Time

	mu        sync.Mutex
	rng       *rand.Rand
	freeTimes []time.Duration // when each worker finishes its queued requests, in order
}

func (s Server) newTransport(seed uint64) *serverTransport {
	return &serverTransport{Server: s, start: time.Now(), rng: rand.New(rand.NewPCG(seed, 2)), freeTimes: make([]time.Duration, s.WorkerCount)}
}

func (t *serverTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	status, delay := t.scheduleRequest()
	timer := time.NewTimer(delay)
	defer timer.Stop()
	select {
	case <-timer.C:
		return &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody, Request: req}, nil
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
}

// scheduleRequest gives a request to the first worker that is free, and returns the
// response and the time until it.
func (t *serverTransport) scheduleRequest() (status int, delay time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Since(t.start)
	if t.ChangeAt > 0 && now >= t.ChangeAt {
		t.applyChange()
	}
	delay = time.Duration(float64(t.Latency) * math.Exp(t.Sigma*t.rng.NormFloat64()))
	if t.rng.Float64() < t.SlowShare {
		delay *= slowFactor
	}
	if len(t.freeTimes) > 0 {
		if t.RejectsWhenBusy && t.freeTimes[0] > now {
			return http.StatusTooManyRequests, rejectionLatency
		}
		end := max(t.freeTimes[0], now) + delay
		index, _ := slices.BinarySearch(t.freeTimes[1:], end)
		t.freeTimes, delay = slices.Insert(t.freeTimes[1:], index, end), end-now
	}
	if t.rng.Float64() < t.ErrorRate {
		return http.StatusInternalServerError, delay
	}
	return http.StatusOK, delay
}

func (t *serverTransport) applyChange() {
	if t.LaterLatency > 0 {
		t.Latency = t.LaterLatency
	}
	if t.LaterWorkerCount > 0 {
		workers := append(make([]time.Duration, max(t.LaterWorkerCount-t.WorkerCount, 0)), t.freeTimes...)
		t.freeTimes = workers[len(workers)-t.LaterWorkerCount:]
	}
	t.ChangeAt = 0
}

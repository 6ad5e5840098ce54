// Nginx runs workers against nginx's limit_req on loopback, and prints each
// result beside the model's. A cell is the percent of jobs that succeeded, the
// attempts for each, and the time for all.
//
// It needs nginx on the PATH, as from Debian's package. It starts one of its
// own, with a port for each cell, and runs all the cells at once.
package main

import (
	"cmp"
	"context"
	"flag"
	"math"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/internal/table"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/benchmarks/throttling"
	"github.com/retry/retry/retrysim/internal/model"
)

var (
	workers = flag.Int("workers", 50, "in each cell")
	jobs    = flag.Int("jobs", 600, "that the workers of a cell share")
)

// A cell is one client at one setting of limit_req.
type cell struct {
	client        scenario.Client
	burst, status int

	address    string
	measured   model.Result
	roundTrips []time.Duration // of every attempt
}

func main() {
	scenario.Main(func(t *testing.T) {
		if *workers < 1 || *jobs < 1 {
			t.Fatal("-workers and -jobs must be at least 1")
		}
		var cells []*cell
		for _, burst := range []int{0, 20} {
			for _, status := range []int{http.StatusServiceUnavailable, http.StatusTooManyRequests} {
				for _, client := range throttling.Clients {
					cells = append(cells, &cell{client: client, burst: burst, status: status})
				}
			}
		}
		if err := measure(cells); err != nil {
			t.Fatal(err)
		}
		table.Header("limit_req at 20 a second", "Client", "nginx", "Model", "Agree")
		for _, c := range cells {
			modelled := c.model(t)
			table.Row(c.setting(), c.client.Name, throttling.FormatCell(c.measured), throttling.FormatCell(modelled), agreement(c.measured, modelled))
		}
	})
}

func measure(cells []*cell) error {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt)
	defer cancel()
	stop, err := startNginx(ctx, cells)
	if err != nil {
		return err
	}
	defer stop()
	var running sync.WaitGroup
	for _, c := range cells {
		running.Go(func() { c.work(ctx) })
	}
	running.Wait()
	return ctx.Err()
}

func (c *cell) work(ctx context.Context) {
	base := &timedTransport{Transport: http.Transport{MaxIdleConnsPerHost: *workers}}
	defer base.CloseIdleConnections()
	transport := c.client.New(base)
	var begun, succeeded atomic.Int64
	var running sync.WaitGroup
	began := time.Now()
	for range *workers {
		running.Go(func() {
			for begun.Add(1) <= int64(*jobs) {
				if succeeds(ctx, transport, "http://"+c.address) {
					succeeded.Add(1)
				}
			}
		})
	}
	running.Wait()
	c.roundTrips = base.took
	c.measured = model.Result{
		Success:  100 * float64(succeeded.Load()) / float64(*jobs),
		Attempts: float64(len(base.took)) / float64(*jobs),
		Finish:   time.Since(began),
	}
}

// succeeds makes a HEAD request, which leaves no body to drain.
func succeeds(ctx context.Context, transport http.RoundTripper, url string) bool {
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, url, nil)
	if err != nil {
		return false
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}

// model simulates the cell on a fake clock, and returns the run with the median duration.
func (c *cell) model(t *testing.T) model.Result {
	t.Helper()
	// nginx's burst is what it allows beyond the first request.
	spec := model.Workers(*workers, *jobs, c.burst+1, c.status)
	spec.Server.Latency = time.Microsecond
	client := func(base http.RoundTripper) http.RoundTripper {
		return c.client.New(&replayedNetwork{server: base, roundTrips: c.roundTrips})
	}
	runs := make([]model.Result, 9)
	for i := range runs {
		runs[i] = spec.Run(t, client, uint64(i))
	}
	slices.SortFunc(runs, func(a, b model.Result) int { return cmp.Compare(a.Finish, b.Finish) })
	return runs[len(runs)/2]
}

// agreement allows 5 points of success, and a fifth of the attempts and the time.
func agreement(measured, modelled model.Result) string {
	near := func(a, b float64) bool { return math.Abs(a-b) <= b/5 }
	if math.Abs(measured.Success-modelled.Success) <= 5 &&
		near(measured.Attempts, modelled.Attempts) && near(measured.Finish.Seconds(), modelled.Finish.Seconds()) {
		return "yes"
	}
	return "no"
}

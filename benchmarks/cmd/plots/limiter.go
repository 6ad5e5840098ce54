package main

import (
	"fmt"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"

	"github.com/retry/retry/retrysim/benchmarks/overload"
	"github.com/retry/retry/retrysim/internal/format"
)

const limiterChangeAt = 40 * time.Second

func drawLimiter(t *testing.T) figure {
	t.Helper()
	const latency = 200 * time.Millisecond
	shrinking := overload.Scenario{
		CallCount: 22_000, WorkerCount: 300, AttemptTimeout: 2 * time.Second,
		Server: overload.Server{WorkerCount: 60, Latency: latency, Sigma: 0.3, ChangeAt: limiterChangeAt, LaterWorkerCount: 20},
	}
	slowing := overload.Scenario{
		CallCount: 30_000, Rate: 250,
		Server: overload.Server{Latency: latency / 5, Sigma: 0.3, ChangeAt: limiterChangeAt, LaterLatency: latency},
	}
	return stack(
		drawConcurrency(t, "300 workers call a pool that shrinks from 60 to 20", shrinking, "the pool", 60, 20),
		drawConcurrency(t, "A healthy service with 250 calls a second becomes 5 times slower", slowing, "needed", 10.5, 52.3),
	)
}

// drawConcurrency plots each limiter's attempts in flight, and a reference level that
// changes from before to after.
func drawConcurrency(t *testing.T, title string, s overload.Scenario, referenceName string, before, after float64) *plot.Plot {
	t.Helper()
	const seconds = 120
	p := chart(title, "seconds", "attempts in flight")
	p.X.Min = 0
	for i, client := range []overload.Client{overload.Limited, overload.Failsafe, overload.Gradient2} {
		result := s.Run(t, client, 1)
		var points plotter.XYs
		for second, inFlight := range result.InFlight[:seconds-1] {
			points = append(points, plotter.XY{X: float64(second) + 0.5, Y: inFlight})
		}
		label := fmt.Sprintf("%s: done in %s, p99 %s", client.Name, format.Duration(result.Duration), format.Duration(result.P99Latency))
		addLine(t, p, label, palette[i], points)
	}
	changeAt := limiterChangeAt.Seconds()
	reference := addLine(t, p, referenceName, grey, plotter.XYs{{Y: before}, {X: changeAt, Y: before}, {X: changeAt, Y: after}, {X: seconds, Y: after}})
	reference.Width, reference.Dashes = 1, []vg.Length{4, 3}
	return p
}

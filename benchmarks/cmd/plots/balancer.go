package main

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"

	"github.com/retry/retry/retrysim/benchmarks/endpoints"
	"github.com/retry/retry/retrysim/internal/cluster"
)

func drawBalancer(t *testing.T) figure {
	t.Helper()
	return stack(
		drawServerLoad(t, "One of three servers is 20 times slower from 10s to 30s (success, mean latency)", cluster.Behavior{Latency: 2 * time.Second, Sigma: 0.2}),
		drawServerLoad(t, "It returns 500 at once from 10s to 30s", cluster.Behavior{ErrorStatus: http.StatusInternalServerError, ErrorRate: 1}),
	)
}

// drawServerLoad plots the requests that reach a server which has fault for 20s.
func drawServerLoad(t *testing.T, title string, fault cluster.Behavior) *plot.Plot {
	t.Helper()
	const seconds, rate = 70, 300
	healthy := cluster.Server{Latency: 100 * time.Millisecond, Sigma: 0.2}
	spec := cluster.Scenario{
		CallCount: seconds * rate, Rate: rate, Method: http.MethodPost, Cutoff: time.Hour,
		Servers: []cluster.Server{healthy, healthy, healthy},
	}
	spec.Servers[0].Phases = []cluster.Phase{{Start: 10 * time.Second, End: 30 * time.Second, Behavior: fault}}

	p := chart(title, "seconds", "its requests a second")
	p.X.Min = 0
	for i, client := range []endpoints.Client{endpoints.Balancer, endpoints.RoundRobin, endpoints.RestyWeighted} {
		result := spec.Run(t, client.New, 1)
		points := make(plotter.XYs, seconds)
		for second := range points {
			points[second].X = float64(second) + 0.5
			if counts := result.RequestsPerSecond[0]; second < len(counts) {
				points[second].Y = float64(counts[second])
			}
		}
		label := fmt.Sprintf("%s: %.1f%%, %dms", client.Name, result.SuccessPercent, result.MeanLatency.Milliseconds())
		if line := addLine(t, p, label, palette[i], points); client.Name == endpoints.RestyWeighted.Name {
			line.Dashes = []vg.Length{5, 5} // it overlaps the other lines
		}
	}
	return p
}

package main

import (
	"fmt"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/model"
)

func load(t *testing.T) figure {
	t.Helper()
	return stack(
		loadPlot(t, "Outage: the server is down from 0 to 60s", model.Outage()),
		loadPlot(t, "Overload: the server stalls from 0 to 10s", model.Overload(10*time.Second)),
		loadPlot(t, "Restart: the server is down from 0 to 10s (25% spare capacity)", model.Restart()),
	)
}

func loadPlot(t *testing.T, title string, spec model.Scenario) *plot.Plot {
	t.Helper()
	p := chart(title, "seconds", "relative load")
	var lines []*plotter.Line
	for i, c := range []scenario.Client{scenario.Ours, scenario.Retryablehttp, scenario.AWS, scenario.FailsafeBudget, scenario.Cenkalti} {
		result := spec.Run(t, c.New, 1)
		// The seconds after the last call has arrived would look like a recovery.
		seconds := result.Timeline[:(model.WarmUp+spec.Duration)/time.Second]
		label := fmt.Sprintf("%s: %.0f%% succeed", c.Name, result.Success)
		lines = append(lines, addLine(t, p, label, palette[i], overTime(model.Load(seconds, spec.Callers.Rate))))
	}
	p.Add(lines[0]) // ours again, so that no other line hides it
	return p
}

// overTime puts each value of a scenario's timeline in the middle of its second.
func overTime(values []float64) (points plotter.XYs) {
	for i, value := range values {
		points = append(points, plotter.XY{X: float64(i) + 0.5 - model.WarmUp.Seconds(), Y: value})
	}
	return points
}

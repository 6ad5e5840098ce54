package main

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/internal/format"
	"github.com/retry/retry/retrysim/internal/model"
)

func throttle(t *testing.T) figure {
	t.Helper()
	steady := model.Workers(50, 2000, 5, http.StatusTooManyRequests).WithRetryAfter()
	halved := steady
	halved.Callers.Jobs, halved.Fault.ChangesAt, halved.Fault.LaterShare = 1400, 40*time.Second, 0.5
	return stack(
		throttlePlot(t, "50 workers share 2,000 jobs at a limit of 20 a second", steady),
		throttlePlot(t, "They share 1,400 jobs, and the limit halves after 40s", halved),
	)
}

func throttlePlot(t *testing.T, title string, spec model.Scenario) *plot.Plot {
	t.Helper()
	p := chart(title, "seconds", "attempts a second")
	p.X.Min = 0
	for i, c := range []scenario.Client{scenario.Throttled, scenario.Retryablehttp, scenario.Ours} {
		result := spec.Run(t, c.New, 1)
		points := overTime(model.Load(result.Timeline, 1))[model.WarmUp/time.Second:]
		label := fmt.Sprintf("%s: %.1f%% in %s", c.Name, result.Success, format.Duration(result.Finish))
		addLine(t, p, label, palette[i], points)
	}

	limit := plotter.NewFunction(func(second float64) float64 {
		if spec.Fault.ChangesAt > 0 && second >= spec.Fault.ChangesAt.Seconds() {
			return spec.Fault.LaterShare * spec.Callers.Rate
		}
		return spec.Fault.Share * spec.Callers.Rate
	})
	limit.Samples, limit.Color, limit.Dashes = 500, grey, []vg.Length{4, 3}
	p.Add(limit)
	p.Legend.Add("the limit", limit)
	return p
}

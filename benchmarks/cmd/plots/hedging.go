package main

import (
	"fmt"
	"math"
	"net/http"
	"testing"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"

	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim/internal/model"
)

func hedging(t *testing.T) figure {
	t.Helper()
	spec := model.Flaky(0).WithRate(1000)
	spec.Server.Sigma = 1
	p := chart("Hedging at a healthy server whose latency has a heavy tail", "percentile of calls", "latency, ms")
	p.X.Tick.Marker = plot.ConstantTicks{
		{Value: nines(0.5), Label: "50"}, {Value: nines(0.9), Label: "90"}, {Value: nines(0.99), Label: "99"}, {Value: nines(0.999), Label: "99.9"},
	}
	addLine(t, p, "no hedging", palette[1], percentiles(spec.Run(t, hedged(0), 1)))
	for i, extra := range []float64{0.05, 0.2} {
		result := spec.Run(t, hedged(extra), 1)
		label := fmt.Sprintf("Hedge %v: %.1f%% more attempts", extra, 100*(result.Attempts-1))
		addLine(t, p, label, palette[2*i], percentiles(result))
	}
	return stack(p)
}

func hedged(extra float64) model.Wrap {
	return func(base http.RoundTripper) http.RoundTripper { return &retryhttp.Transport{Base: base, Hedge: extra} }
}

// nines spreads the tail out: it is 1 for the 90th percentile, 2 for the 99th, and so on.
func nines(quantile float64) float64 { return -math.Log10(1 - quantile) }

func percentiles(result model.Result) (points plotter.XYs) {
	const steps = 60
	first, last := nines(0.5), nines(0.999)
	for step := range steps + 1 {
		x := first + (last-first)*float64(step)/steps
		quantile := 1 - math.Pow(10, -x)
		wait := result.Waits[int(quantile*float64(len(result.Waits)))]
		points = append(points, plotter.XY{X: x, Y: 1000 * wait.Seconds()})
	}
	return points
}

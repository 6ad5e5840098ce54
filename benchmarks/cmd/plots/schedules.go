package main

import (
	"image/color"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/retry/retry"
	"github.com/retry/retry/retrysim/benchmarks/scenario"
)

func schedules(t *testing.T) figure {
	t.Helper()
	const s = time.Second
	return grid(
		[]*plot.Plot{band(t, retry.Exponential(2).Cap(5*s).Jitter(0.2)), band(t, retry.Exponential(2).Cap(5*s).FullJitter())},
		[]*plot.Plot{band(t, retry.Fibonacci().Floor(s).Cap(5*s).Jitter(0.2)), band(t, retry.Steps(0, 0).Then(retry.Random(s, 3*s)))},
	)
}

// band shows the range of each delay, and some draws from it.
func band(t *testing.T, s retry.Schedule) *plot.Plot {
	t.Helper()
	p := chart(s.String(), "retry", "delay, seconds")
	var outline, draws plotter.XYs
	for n := 1; n <= 12; n++ {
		lo, hi, _ := s.Bounds(n)
		outline = append(append(plotter.XYs{{X: float64(n), Y: lo.Seconds()}}, outline...), plotter.XY{X: float64(n), Y: hi.Seconds()})
		for seed := range uint64(8) {
			d, _ := s.Seed(seed).Delay(n)
			draws = append(draws, plotter.XY{X: float64(n), Y: d.Seconds()})
		}
	}
	area, dots := must(plotter.NewPolygon(outline))(t), must(plotter.NewScatter(draws))(t)
	area.Color, area.LineStyle.Color = color.NRGBA{200, 225, 240, 255}, palette[0]
	dots.Shape, dots.Color, dots.Radius = draw.CircleGlyph{}, palette[0], vg.Points(1.5)
	p.Add(area, dots)
	p.Y.Max = 6
	return p
}

func contention(t *testing.T) figure {
	t.Helper()
	work, wait := chart("Work for the server", "clients", "writes"), chart("Time until all are done", "clients", "seconds")
	for i, b := range scenario.Backoffs {
		var writes, times plotter.XYs
		for clients := 10; clients <= 190; clients += 20 {
			n, done := scenario.Contention(b.Schedule, clients, scenario.Trials(clients))
			writes, times = append(writes, plotter.XY{X: float64(clients), Y: n}), append(times, plotter.XY{X: float64(clients), Y: done.Seconds()})
		}
		addLine(t, work, b.Name, palette[2-i], writes)
		addLine(t, wait, b.Name, palette[2-i], times)
	}
	work.Legend.Left, wait.Legend.Left = true, true
	return grid([]*plot.Plot{work, wait})
}

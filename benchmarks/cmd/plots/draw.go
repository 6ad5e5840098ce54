package main

import (
	"image/color"
	"math"
	"strconv"
	"testing"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// Sizes, in points.
const (
	pageWidth   = 720
	gap         = 12
	legendWidth = 225
)

// These colours stay apart for readers who are colour-blind. Ours is the first.
var palette = []color.NRGBA{{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {230, 159, 0, 255}}

var grey = color.NRGBA{120, 120, 120, 255}

// A figure is the plots of one file.
type figure struct {
	height vg.Length
	draw   func(page draw.Canvas)
}

func tiles(rows, columns int) draw.Tiles {
	return draw.Tiles{Rows: rows, Cols: columns, PadX: 2 * gap, PadY: gap, PadTop: gap, PadBottom: gap, PadLeft: gap, PadRight: gap}
}

// grid lays plots out in rows.
func grid(rows ...[]*plot.Plot) figure {
	return figure{vg.Length(250 * len(rows)), func(page draw.Canvas) {
		for i, row := range plot.Align(rows, tiles(len(rows), len(rows[0])), page) {
			for j, tile := range row {
				rows[i][j].Draw(tile)
			}
		}
	}}
}

// stack lays plots out one above another. Each has its legend beside it, clear of the lines.
func stack(plots ...*plot.Plot) figure {
	return figure{vg.Length(210 * len(plots)), func(page draw.Canvas) {
		var rows [][]*plot.Plot
		for _, p := range plots {
			p.Legend.Left, p.Legend.YOffs = true, -gap/2
			rows = append(rows, []*plot.Plot{p})
		}
		layout := tiles(len(plots), 1)
		layout.PadRight += legendWidth
		for i, row := range plot.Align(rows, layout, page) {
			plots[i].Legend.XOffs = plots[i].DataCanvas(row[0]).Size().X + gap
			plots[i].Draw(row[0])
		}
	}}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// roundTicks marks the multiples of a step of 1, 2 or 5 times a power of ten.
var roundTicks = plot.TickerFunc(func(lo, hi float64) (ticks []plot.Tick) {
	step := math.Pow(10, math.Floor(math.Log10((hi-lo)/3)))
	for _, times := range []float64{2, 2.5, 2} {
		if (hi-lo)/step > 9 {
			step *= times
		}
	}
	for n := math.Ceil(lo / step); n*step <= hi; n++ {
		ticks = append(ticks, plot.Tick{Value: n * step, Label: strconv.Itoa(int(n * step))})
	}
	return ticks
})

func chart(title, x, y string) *plot.Plot {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text, p.Y.Min = title, x, y, 0
	p.Legend.Top, p.Legend.Padding, p.Legend.XOffs = true, 3, 6
	p.X.Tick.Marker, p.Y.Tick.Marker = roundTicks, roundTicks
	return p
}

func addLine(t *testing.T, p *plot.Plot, name string, colour color.Color, points plotter.XYs) *plotter.Line {
	t.Helper()
	line := must(plotter.NewLine(points))(t)
	line.Color, line.Width = colour, vg.Points(1.8)
	p.Add(line)
	p.Legend.Add(name, line)
	return line
}

// Plots draws the figures of the manual from the real library.
package main

import (
	"flag"
	"image/color"
	"os"
	"path/filepath"
	"testing"

	"gonum.org/v1/plot/vg/draw"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
)

var (
	out         = flag.String("out", "../docs/img", "the directory to write to")
	imageFormat = flag.String("format", "svg", "svg or png")
	only        = flag.String("only", "", "draw only the figure with this name, such as load")
)

var figures = map[string]func(*testing.T) figure{
	"schedules": schedules, "contention": contention, "load": load, "throttle": throttle, "hedging": hedging, "balancer": drawBalancer,
	"limiter": drawLimiter,
}

func main() {
	scenario.Main(func(t *testing.T) {
		if *only != "" && figures[*only] == nil {
			t.Fatalf("no figure is named %q", *only)
		}
		for name, build := range figures {
			if *only == "" || *only == name {
				save(t, name, build(t))
			}
		}
	})
}

func save(t *testing.T, name string, fig figure) {
	t.Helper()
	canvas := must(draw.NewFormattedCanvas(pageWidth, fig.height, *imageFormat))(t)
	page := draw.New(canvas)
	page.SetColor(color.White) // or it is unreadable on a dark page
	page.Fill(page.Path())
	fig.draw(page)

	f := must(os.Create(filepath.Join(*out, name+"."+*imageFormat)))(t)
	must(canvas.WriteTo(f))(t)
	must(0, f.Close())(t)
}

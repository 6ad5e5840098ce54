// Package format formats measurements for output.
package format

import (
	"fmt"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
)

// Duration gives a measured time to two or three figures.
func Duration(d time.Duration) string {
	switch {
	case d == model.Never:
		return "never"
	case d >= 10*time.Second:
		return fmt.Sprintf("%.0fs", d.Seconds())
	case d >= time.Second:
		return fmt.Sprintf("%.1fs", d.Seconds())
	default:
		return d.Round(time.Millisecond).String()
	}
}

// Load gives a multiple of the normal load.
func Load(times float64) string { return fmt.Sprintf("%.1fx", times) }

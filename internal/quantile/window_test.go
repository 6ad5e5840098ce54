package quantile_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/quantile"
)

func TestWindow_EmptyHasNoQuantile(t *testing.T) {
	_, ok := new(quantile.Window).GetUpperQuantile(0.05)
	assert.False(t, ok)
}

func TestWindow_QuantileCoversLatestSamples(t *testing.T) {
	var w quantile.Window
	for range 700 {
		w.Add(time.Hour)
	}
	for i := range quantile.WindowSize {
		w.Add(time.Duration(i*7%quantile.WindowSize + 1)) // a permutation of 1 to 500
	}
	for tailFraction, expected := range map[float64]time.Duration{0: 500, 0.05: 475, 0.5: 250, 1: 1} {
		actual, ok := w.GetUpperQuantile(tailFraction)
		assert.True(t, ok)
		assert.Equal(t, expected, actual, "tailFraction %v", tailFraction)
	}
}

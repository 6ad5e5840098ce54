package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTour_PrintsEachStep(t *testing.T) {
	var output strings.Builder
	require.NoError(t, runTour(t.Context(), &output))
	for _, expected := range []string{
		"drawn from 80ms to 120ms", "attempt 3 failed", "closed to open", "half-open to closed", "status 503",
		"is ejected, and gets a probe in 1s", "50 attempts, 0 failures",
	} {
		assert.Contains(t, output.String(), expected)
	}
	assert.Equal(t, 3, strings.Count(output.String(), "got {ID:7 Name:Ada}"))
}

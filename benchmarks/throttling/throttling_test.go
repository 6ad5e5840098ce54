package throttling_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retrysim/benchmarks/scenario"
	"github.com/retry/retry/retrysim/benchmarks/throttling"
)

func TestThrottle_ReachesTargets(t *testing.T) {
	for _, row := range throttling.Rows {
		if row.Target == (scenario.Target{}) {
			continue
		}
		t.Run(row.Name, func(t *testing.T) {
			result := row.Run(t, scenario.Throttled.New, 1)
			assert.Empty(t, row.Target.ListMisses(result), throttling.FormatCell(result))
		})
	}
}

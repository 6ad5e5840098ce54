package hedging_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/retrysim/benchmarks/hedging"
)

func TestHedging_ReducesTailLatencyWithBoundedLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		load := hedging.Load{Calls: 3000, PerSecond: 200}
		plain, err := hedging.Run(hedging.None, load, 1, hedging.Baseline)
		require.NoError(t, err)
		hedged, err := hedging.Run(hedging.Ours, load, 1, hedging.Baseline, hedging.Slowed)
		require.NoError(t, err)
		assert.Less(t, 5*hedged[0].Quantile(0.99), plain[0].Quantile(0.99))
		assert.LessOrEqual(t, hedged[0].Extra, 0.06)
		assert.LessOrEqual(t, hedged[1].Extra, 0.06)
	})
}

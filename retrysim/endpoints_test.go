package retrysim_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retrysim"
	"github.com/retry/retry/retrysim/internal/cluster"
)

func TestRunEndpoints_RoundRobin(t *testing.T) {
	assert.Len(t, retrysim.EndpointScenarios(), 8)
	expected := retrysim.EndpointResult{Success: 0.875, MeanLatency: 1750 * time.Millisecond, P99Latency: 2 * time.Second, Responses: 1600}
	assert.Equal(t, expected, retrysim.RunEndpoints(t, "short outage", cluster.NewRoundRobin, 1))
}

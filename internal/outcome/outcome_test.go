package outcome_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/outcome"
)

func TestOutcome_ZeroValueCountsAgainstNothing(t *testing.T) {
	assert.Equal(t, outcome.Outcome{Class: outcome.Excluded, Health: outcome.Unknown}, outcome.Outcome{})
}

func TestClass_IsResponse(t *testing.T) {
	var responses []outcome.Class
	for class := range outcome.Failure + 1 {
		if class.IsResponse() {
			responses = append(responses, class)
		}
	}
	assert.Equal(t, []outcome.Class{outcome.Success, outcome.ErrorResponse}, responses)
}

// Package scenario holds the clients and the scenarios of the manual's tables.
// The engine that runs them is retrysim's.
package scenario

import (
	"testing"

	"github.com/retry/retry/retrysim/internal/model"
)

// Main parses the flags, runs a program that uses the fake clock, and exits.
func Main(program func(*testing.T)) { model.Main(program) }

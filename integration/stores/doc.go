// Package stores has only tests: groups of real processes, on each of the
// stores, against the real servers.
package stores

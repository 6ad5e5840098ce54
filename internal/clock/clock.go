// Package clock reads the monotonic clock, at half the cost of time.Now, and sleeps
// under a context.
package clock

import "time"

var origin = time.Now()

// Now returns the time since the program began. Inside a synctest bubble that is
// decades below zero, so only the difference between two readings has a meaning.
func Now() time.Duration { return time.Since(origin) }

// Package sharedstate shares a breaker among processes, through a store.
//
// Each process is an instance. It admits calls from its local breaker, which counts
// only its own calls. A [Link] wraps that breaker and syncs it: it reads the stored
// [Record], merges in the local changes, and writes it back with a compare-and-swap.
//
// An instance trusts its own successes over another instance's failures, so the
// local breaker can disagree with the record. The link's syncState says how:
//
//	┌─────────┐        ┌───────────┐  record opens, own calls succeed  ┌───────────┐
//	│ joining │ ─────▶ │           │ ────────────────────────────────▶ │ verifying │
//	└─────────┘  first │           │ ◀──────────────────────────────── └───────────┘
//	             sync  │           │  record closes, or own calls fail       │
//	                   │           │                                         │ own calls
//	                   │           │  own calls open the breaker       ┌─────▼─────┐ open it
//	                   │ following │ ────────────────────────────────▶ │  tripped  │
//	                   │           │ ◀──────────────────────────────── └───────────┘
//	                   │           │  a probe closes the record              │ opening is
//	                   │           │                                         │ overruled
//	                   │           │  record closes, instance unhealthy┌─────▼─────┐
//	                   │           │ ────────────────────────────────▶ │ isolated  │
//	                   │           │ ◀──────────────────────────────── └───────────┘
//	                   └───────────┘  own call succeeds, or record opens
//
// Reset and OpenFor lead from every state to following. Leave leads to detached,
// which is final.
//
// While verifying, each call is a trial. A trial that succeeds overrules the opening,
// which closes the record. An isolated instance has its own cooldown and probes, and
// publishes nothing.
//
// The second dimension is the healthStatus, which only the instance's own calls and
// its own openings change: untested, healthy or unhealthy.
//
// The files are:
//   - link.go: the methods that a breaker calls.
//   - state.go and health.go: the transitions above.
//   - probe.go: which instance gets the next probe.
//   - scheduler.go and semaphore.go: when a sync runs, and who waits for it.
//   - client.go and record.go: one sync, and the stored format.
package sharedstate

package localbreaker

// A State is the state of a breaker, as its callers see it. It converts to retry.State.
type State uint8

// The states.
const (
	Closed State = iota
	Open
	HalfOpen
)

// A Mode is an operator's override of a breaker. It converts to retry.Mode.
type Mode uint8

// The modes.
const (
	Enforce Mode = iota
	ForceOpen
	Disabled
	ObserveOnly
)

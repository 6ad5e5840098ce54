package circuit

// A Precedence resolves the conflict when two copies have both opened or closed.
type Precedence uint8

// The precedences of a local change, lowest first.
const (
	// StoredWins is the default: the local transition is based on older calls.
	StoredWins Precedence = iota
	// LaterWins is for a change made while the store was unreachable. If both
	// copies have opened, the stored one still wins, since it may have probes in flight.
	LaterWins
	// LocalWins is for an operator's command.
	LocalWins
)

// Merge brings into s what has happened to local since it was base. Meanwhile s
// may have changed in other ways. It advances all three to now, and reports
// whether s changed.
func (s *State) Merge(c *Config, now Time, base, local *State, precedence Precedence) (changed bool) {
	local.Advance(c, now)
	s.AdvanceWithLocal(c, now, base, local)
	base.AdvanceWithLocal(c, now, base, local)
	switch {
	case local.Epoch != base.Epoch:
		if !s.AcceptsTransition(base, local, precedence) {
			return false
		}
		epoch := max(local.Epoch, Add(s.Epoch, 1))
		s.CopyFrom(local)
		s.Epoch = epoch
		return true
	case s.IsClosed() && local.IsClosed():
		return s.mergeCounts(c, now, base, local)
	case s.Epoch == local.Epoch:
		return s.mergeProbes(c, now, base, local)
	default:
		return false
	}
}

// AcceptsTransition reports whether local has opened or closed since it was base, in a way
// that wins over what has happened to s.
func (s *State) AcceptsTransition(base, local *State, precedence Precedence) bool {
	switch {
	case local.Epoch == base.Epoch:
		return false
	case s.Epoch == base.Epoch:
		return true
	case s.IsManual: // only a later command ends it early
		return precedence == LocalWins && local.Epoch > s.Epoch
	case precedence == LaterWins:
		return local.Epoch > s.Epoch && (s.IsClosed() || local.IsClosed())
	default:
		return precedence == LocalWins && (local.Epoch != s.Epoch || local.Until != s.Until)
	}
}

// AdvanceWithLocal is Advance for a state that does not include local's calls since base.
// Those calls count as activity, so ForgetAfter does not expire s while local is busy.
func (s *State) AdvanceWithLocal(c *Config, now Time, base, local *State) {
	if s.IsClosed() && local.Epoch == base.Epoch && local.expiryCount == base.expiryCount && base.hasCounts() {
		s.Last = max(s.Last, local.Last)
	}
	s.Advance(c, now)
}

func (s *State) mergeCounts(c *Config, now Time, base, local *State) (changed bool) {
	if s.Epoch != local.Epoch && local.Last < s.Epoch {
		return false // they are from before a change of state that local missed
	}
	for i := range s.Counters {
		merged := s.Counters[i].merge(&base.Counters[i], &local.Counters[i])
		changed = changed || merged
	}
	if changed {
		s.Last = max(s.Last, local.Last)
		s.openIfTripped(c, now)
	}
	return changed
}

func (s *State) mergeProbes(c *Config, now Time, base, local *State) (changed bool) {
	for _, l := range base.Leases {
		if !local.HoldsLease(l.ID) && s.HoldsLease(l.ID) {
			s.ReleaseLease(local.Last, l.ID)
			changed = true
		}
	}
	if successes := local.ProbeSuccesses - base.ProbeSuccesses; successes > 0 {
		s.addProbeSuccesses(c, now, successes)
		changed = true
	}
	for _, l := range local.Leases {
		if !base.HoldsLease(l.ID) {
			isAdded := s.addLease(c, now, l)
			changed = changed || isAdded
		}
	}
	return changed
}

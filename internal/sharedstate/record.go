package sharedstate

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/retry/retry/internal/circuit"
)

// The limits of the format, which docs/reference.md describes.
const (
	Version     = 2 // the newest that can be read
	MaxSize     = 8 << 10
	MaxLeases   = 32
	maxWrites   = 32
	maxCounters = 16
	// Version 1 holds this many counters, none with a window of calls.
	maxCountersV1 = 4
)

// The two ways in which a record can't be read.
var (
	ErrCorrupt      = errors.New("the stored record is damaged, and is replaced")
	ErrNewerVersion = errors.New("the stored record has a newer format, and is not modified")
)

// A Record is what a store holds for one breaker. Its times are on the shared
// clock, which is the fastest of the instances' clocks.
type Record struct {
	Seq     uint64        `json:"seq"`    // how many writes it has had
	Writes  []uint32      `json:"writes"` // the id of each instance's latest, the newest first
	Clock   circuit.Time  `json:"clock"`  // at the latest write
	Lead    time.Duration `json:"lead"`   // of the shared clock over a new instance's
	Expires circuit.Time  `json:"expires"`
	// State has a counter for each window in use, so that instances with different
	// trips keep their counts apart. The last written are first.
	circuit.State
}

// Encode returns the stored form of r: a line with the version and a checksum,
// and then JSON. If that is too large, it leaves out the last counters.
func (r *Record) Encode() ([]byte, error) {
	body, err := json.Marshal(r)
	if err != nil {
		return nil, fmt.Errorf("encoding the record: %w", err)
	}
	data := append([]byte(formatHeader(r.computeVersion(), body)+"\n"), body...)
	if len(data) > MaxSize && len(r.Counters) > 0 {
		smaller := *r
		smaller.Counters = r.Counters[:len(r.Counters)-1]
		return smaller.Encode()
	}
	return data, nil
}

// computeVersion returns the oldest version that can hold r, so that older programs go
// on sharing the record for as long as they can.
func (r *Record) computeVersion() int {
	if len(r.Counters) > maxCountersV1 || slices.ContainsFunc(r.Counters, func(t circuit.WindowCounter) bool { return t.Last > 0 }) {
		return 2
	}
	return 1
}

func formatHeader(version int, body []byte) string {
	return fmt.Sprintf("retry/%d %08x", version, crc32.ChecksumIEEE(body))
}

// Decode reads what Encode wrote. Its errors never quote the data.
func Decode(data []byte) (Record, error) {
	line, body, _ := bytes.Cut(data, []byte("\n"))
	var version int
	_, err := fmt.Sscanf(string(line[:min(len(line), 16)]), "retry/%d", &version)
	if err != nil || version < 1 {
		return Record{}, ErrCorrupt
	}
	if version > Version {
		return Record{}, fmt.Errorf("%w (version %d; this program has %d)", ErrNewerVersion, version, Version)
	}
	if len(data) > MaxSize || string(line) != formatHeader(version, body) {
		return Record{}, ErrCorrupt
	}
	var r Record
	err = json.Unmarshal(body, &r)
	if err != nil || !r.isValid() {
		return Record{}, ErrCorrupt
	}
	return r, nil
}

func (r *Record) isValid() bool {
	return min(r.Clock, r.Lead, r.Epoch, r.Last, r.Until) >= 0 && min(r.Openings, r.ProbeSuccesses) >= 0 &&
		len(r.Leases) <= MaxLeases && !slices.ContainsFunc(r.Counters, func(t circuit.WindowCounter) bool { return !t.IsValid() })
}

// Version 1 has no field for three facts, so they are stored in values that older
// programs preserve:
//   - A manual opening holds the lease with manualLeaseID until its cooldown ends.
//   - A reservation is a lease with another even id. The id of a probe is odd.
//   - An overruled opening leaves the record closed, with Until set.
const manualLeaseID = 0

// overruleOpening closes s, in a way that lets unhealthy instances stay open.
func overruleOpening(s *circuit.State, now circuit.Time) {
	s.Reset(now)
	s.Until = now
}

func isOverruled(s *circuit.State) bool { return s.IsClosed() && s.Until != 0 }

// A reservation gives one instance the exclusive right to probe, until it expires.
type reservation struct {
	id      uint32 // the holder's wait in seconds in the high 16 bits, and its token in the low 16
	expires circuit.Time
}

// newReservationToken returns a random token that is even and not zero.
func newReservationToken() uint16 { return 2 + 2*rand.N[uint16](math.MaxInt16) }

func newReservation(token uint16, wait time.Duration, expires circuit.Time) reservation {
	return reservation{uint32(min(wait/time.Second, math.MaxUint16))<<16 | uint32(token), expires}
}

func (r reservation) isHeldBy(token uint16) bool { return uint16(r.id) == token }

// canReplace reports whether r renews the stored reservation, or has priority over it.
func (r reservation) canReplace(stored reservation, now circuit.Time) bool {
	return now >= stored.expires || stored.isHeldBy(uint16(r.id)) || r.id>>16 > stored.id>>16
}

// loadState returns the state, with the counters of config, and the reservation.
func (r *Record) loadState(config *circuit.Config) (s circuit.State, reserved reservation) {
	s = r.CloneForConfig(config)
	s.Leases = s.Leases[:0]
	for _, lease := range r.Leases {
		switch {
		case lease.ID == manualLeaseID:
			s.IsManual = true
		case lease.ID%2 == 0:
			reserved = reservation{lease.ID, lease.Expires}
		default:
			s.Leases = append(s.Leases, lease)
		}
	}
	return s, reserved
}

// storeState is the inverse of loadState. It keeps the counters of other windows,
// until the next transition.
func (r *Record) storeState(s *circuit.State, reserved reservation) {
	counters, limit := deduplicateCounters(s.Counters), maxCounters
	if len(counters) == 1 && r.computeVersion() == 1 {
		limit = maxCountersV1 // windows from old settings must not raise the version
	}
	if s.Epoch == r.Epoch {
		counters = deduplicateCounters(append(counters, r.Counters...))
		counters = counters[:min(len(counters), limit)]
	}
	r.State = s.Clone()
	r.Counters = counters
	if s.IsManual {
		r.Leases = append(r.Leases, circuit.Lease{ID: manualLeaseID, Expires: s.Until})
	}
	if reserved.id != 0 && len(r.Leases) < MaxLeases {
		r.Leases = append(r.Leases, circuit.Lease{ID: reserved.id, Expires: reserved.expires})
	}
}

// deduplicateCounters returns the first counter of each window.
func deduplicateCounters(counters []circuit.WindowCounter) (first []circuit.WindowCounter) {
	for _, t := range counters {
		if !slices.ContainsFunc(first, func(f circuit.WindowCounter) bool { return f.Window == t.Window }) {
			first = append(first, t)
		}
	}
	return first
}

// Key returns the key of the breaker with this name. It is safe in a path or a
// memcached command, and distinct for distinct names where case is ignored.
func Key(name string) string {
	readable := strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToLower(name))
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%.40s-%x", readable, sum[:16])
}

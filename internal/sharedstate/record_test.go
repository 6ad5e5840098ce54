package sharedstate

import (
	"math"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/circuit"
)

const baseTime = 1_800_000_000 * time.Second

var goldenV1 = Record{
	Seq: 7, Writes: []uint32{11, 22}, Clock: baseTime, Lead: time.Second, Expires: baseTime + time.Hour,
	Epoch: baseTime - time.Minute, Last: baseTime, Until: baseTime - time.Second, Openings: 2, ProbeSuccesses: 1,
	Leases: []circuit.Lease{{ID: 33, Expires: baseTime + 30*time.Second}},
	Counters: []circuit.WindowCounter{
		{Span: time.Minute, Fixed: true, Start: baseTime, Buckets: []circuit.Count{{Calls: 5, Failures: 3}}},
	},
}

func newGoldenV2() Record {
	config := circuit.Config{Rules: []circuit.Rule{
		{MinFailures: 100},
		{MinFailures: 100, Last: 10},
		{MinFailures: 100, Last: 2000},
	}}
	r := Record{Seq: 7, Writes: []uint32{11, 22}, Clock: baseTime, Expires: baseTime + time.Hour, State: circuit.New(&config)}
	for _, outcome := range "fsfssssfssff" {
		r.Count(&config, baseTime, outcome == 'f')
	}
	return r
}

// Every later release must read this file as it is.
func TestRecord_GoldenVersion2(t *testing.T) {
	stored, err := os.ReadFile("testdata/v2.record")
	require.NoError(t, err)
	decoded, err := Decode(stored)
	require.NoError(t, err)
	require.Len(t, decoded.Counters, 3)
	for i, expected := range []circuit.Count{{Calls: 2, Failures: 2}, {Calls: 10, Failures: 4}, {Calls: 12, Failures: 5}} {
		assert.Equal(t, expected, decoded.Counters[i].Total())
	}
	for _, r := range []Record{decoded, newGoldenV2()} {
		encoded, err := r.Encode()
		require.NoError(t, err)
		assert.Equal(t, string(stored), string(encoded))
	}
}

func TestRecord_UsesOldestSufficientVersion(t *testing.T) {
	var r Record
	getWrittenVersion := func(windows ...circuit.Window) int {
		var s circuit.State
		for _, w := range windows {
			s.Counters = append(s.Counters, circuit.NewWindowCounter(w))
		}
		r.storeState(&s, reservation{})
		return r.computeVersion()
	}
	for span := range time.Duration(9) {
		assert.Equal(t, 1, getWrittenVersion(circuit.Window{Span: span}))
	}
	assert.Equal(t, 1, getWrittenVersion(circuit.Window{Span: 8}, circuit.Window{Span: 7}))
	assert.Equal(t, 2, getWrittenVersion(circuit.Window{Span: 10}, circuit.Window{Span: 11}))
	r = Record{}
	assert.Equal(t, 2, getWrittenVersion(circuit.Window{Last: 5}))
}

// Every later release must read this file as it is.
func TestRecord_GoldenVersion1(t *testing.T) {
	stored, err := os.ReadFile("testdata/v1.record")
	require.NoError(t, err)
	decoded, err := Decode(stored)
	require.NoError(t, err)
	assert.Equal(t, goldenV1, decoded)
	encoded, err := goldenV1.Encode()
	require.NoError(t, err)
	assert.Equal(t, string(stored), string(encoded))
	assert.Equal(t, "db_1-c894eff80c6a28d266e9490a3d711d80", Key("DB 1"))
}

func TestDecode_DetectsTruncationAndBitFlips(t *testing.T) {
	data, err := goldenV1.Encode()
	require.NoError(t, err)
	for i := range data {
		_, err := Decode(data[:i])
		require.ErrorIs(t, err, ErrCorrupt)
		flipped := slices.Clone(data)
		flipped[i] ^= 1
		_, err = Decode(flipped)
		require.Error(t, err, i)
	}
}

func TestDecode_RejectsInvalidFields(t *testing.T) {
	for _, r := range []Record{
		{Counters: []circuit.WindowCounter{{}}},
		{Counters: []circuit.WindowCounter{{Last: 9, Buckets: []circuit.Count{{}}, Ring: []byte{0}}}},
		{Openings: -1},
		{Lead: -1},
	} {
		data, err := r.Encode()
		require.NoError(t, err)
		_, err = Decode(data)
		require.ErrorIs(t, err, ErrCorrupt)
	}
}

func TestEncode_LargestRecordKeepsEightWindows(t *testing.T) {
	const maxValue = math.MaxInt64
	// Only a closed breaker has counts, and only a half-open one has leases.
	for leases, count := range map[int]int64{0: maxValue, MaxLeases: 0} {
		r := Record{Seq: math.MaxUint64, Writes: slices.Repeat([]uint32{math.MaxUint32}, maxWrites), Clock: maxValue, Lead: maxValue, Expires: maxValue}
		s := circuit.State{
			Epoch: maxValue, Last: maxValue, Until: maxValue, Openings: math.MaxInt, ProbeSuccesses: math.MaxInt,
			Leases: slices.Repeat([]circuit.Lease{{ID: math.MaxUint32, Expires: maxValue}}, leases),
		}
		for i := range 2 * maxCounters {
			full := circuit.Count{Calls: count, Failures: count}
			s.Counters = append(s.Counters, circuit.WindowCounter{
				Last: math.MaxInt - i, Seen: full, Buckets: slices.Repeat([]circuit.Count{full}, 11),
			})
		}
		r.storeState(&s, reservation{})
		data, err := r.Encode()
		require.NoError(t, err)
		assert.LessOrEqual(t, len(data), MaxSize)
		decoded, err := Decode(data)
		require.NoError(t, err)
		assert.Equal(t, s.Counters[:8], decoded.Counters[:8])
	}
}

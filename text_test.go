package retry_test

import (
	"encoding/json"
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

func TestParseSchedule_IgnoresCaseAndSpace(t *testing.T) {
	const expected = "Steps(0s, 1m30s).Then(Exponential(2).Cap(500ms).Jitter(0.2))"
	for _, text := range []string{
		expected,
		"steps(0,1M30S).THEN(exponential(2.0).jitter(.2).cap(0.5s))",
		"\uFEFF Steps( 0 ,\t1 m30\u00a0s ,\r\n).\r\n  Then (Exponential (2) .Cap(500 ms)\n.Jitter(2e-1))\r\n",
	} {
		s, err := retry.ParseSchedule(text)
		require.NoError(t, err)
		assert.Equal(t, expected, s.String())
	}
}

func TestParseSchedule_BareDurationIsConstant(t *testing.T) {
	for _, text := range []string{"90s", " 1m30s\r\n", "1.5 M"} {
		s, err := retry.ParseSchedule(text)
		require.NoError(t, err)
		assert.Equal(t, retry.Constant(90*sec), s)
	}
	for _, text := range []string{"10", "0", "0s", "-1s", "1s, 2s"} {
		_, err := retry.ParseSchedule(text)
		assert.ErrorContains(t, err, "expected a duration above 0 with a unit")
	}
}

func TestParseSchedule_ErrorHasPositionAndCause(t *testing.T) {
	for text, expected := range map[string]string{
		"Exponentail(2)":                           `column 1: unknown name "Exponentail"; here it can be Exponential,`,
		"Exponential(2)\n  .Cpa(5s)":               `line 2, column 4: unknown name "Cpa"; here it can be From, Cap,`,
		"Cap(5s)":                                  `column 1: unknown name "Cap"`,
		"Func(f)":                                  `column 1: unknown name "Func"`,
		"Exponential(2).Cap(5)":                    `column 20: Cap needs a duration with a unit, such as 500ms or 1m30s, not "5"`,
		"Constant(5 * time.Second)":                `column 10: Constant needs a duration with a unit`,
		"Constant(1 0s)":                           `not "1 0s"`,
		"Steps(1m 30s)":                            `not "1m 30s"`,
		"Constant(1m s)":                           `not "1m s"`,
		"Exponential(2).Jitter(20)":                `column 16: Jitter(20): jitter is a fraction from 0 to 1`,
		"Exponential(2).Jitter(20%)":               `column 23: Jitter needs a number, such as 0.5, not "20%"`,
		"Exponential(2).Jitter(0,2)":               `column 16: Jitter takes 1 argument(s), not 2; if that is a decimal comma, write "0.2"`,
		"Steps(1,5s)":                              `not "1"; if that is a decimal comma, write "1.5s"`,
		"Exponential(0)":                           `column 1: Exponential(0): the factor must be`,
		"Exponential(NaN)":                         `column 1: Exponential(NaN): the factor must be`,
		"Exponential()":                            `column 1: Exponential takes 1 argument(s), not 0`,
		"Fibonacci":                                `column 10: expected "(" after "Fibonacci", but the text ends`,
		"Constant(1s":                              `column 12: expected "," or ")", but the text ends`,
		"Constant(1s) Limit(2)":                    `column 14: expected "." or the end, found "L"`,
		"Constant(1s).Limit(2.5)":                  `column 20: Limit needs a whole number, not "2.5"`,
		"Constant(1s).Limit(99999999999999999999)": `column 20: 99999999999999999999 is out of range for Limit`,
		"Steps(1s,,2s)":                            `column 10: expected a value, found ","`,
		"Max(1s, Constant(1s))":                    `column 5: Max needs a schedule`,
		"Max(Linear(1µs), Constant(x))":            `column 27: Constant needs a duration`,
		"Constant(Constant(1s))":                   `not a call of Constant`,
		"Constant(1s).Then(Constant(2s))":          `column 14: Then(Constant(2s)): Constant(1s) never ends`,
		strings.Repeat(" ", 4097):                  `the text is 4097 bytes long, and the limit is 4096`,
		strings.Repeat("Steps().Then(", 33):        `nested more than 32 levels`,
	} {
		_, err := retry.ParseSchedule(text)
		assert.ErrorContains(t, err, expected)
	}
}

func TestText_WorksWithJSONAndFlags(t *testing.T) {
	type settings struct {
		Schedule, NoSchedule retry.Schedule
		Trip, NoTrip         retry.Trip
	}
	expected := settings{Schedule: retry.Exponential(2).Cap(5 * sec).Jitter(0.2).Limit(10), Trip: retry.Rate(0.5, 10, 15*sec).Fixed()}
	data, err := json.Marshal(expected)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Schedule": "Exponential(2).Cap(5s).Jitter(0.2).Limit(10)", "NoSchedule": "",
		"Trip": "Rate(0.5, 10, 15s).Fixed()", "NoTrip": ""}`, string(data))
	var actual settings
	require.NoError(t, json.Unmarshal(data, &actual))
	assert.Equal(t, expected, actual)

	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.TextVar(&actual.Trip, "trip", retry.Consecutive(5), "")
	require.NoError(t, flags.Parse([]string{"-trip", "failures(3, 1m)"}))
	assert.Equal(t, retry.Failures(3, time.Minute), actual.Trip)

	require.ErrorContains(t, actual.Trip.UnmarshalText([]byte("Rate(0,5, 10, 15s)")), `write "0.5"`)
	require.ErrorContains(t, actual.Trip.UnmarshalText([]byte("Consecutive(5).Fixed()")), "has no window")
	assert.Equal(t, "Failures(3, 1m0s)", actual.Trip.String(), "an error changes nothing")
}

func TestMarshalText_RejectsUnparsableSchedules(t *testing.T) {
	_, err := retry.Steps(sec).Then(retry.Func(func(int) time.Duration { return 0 })).MarshalText()
	require.ErrorContains(t, err, "Func")
	_, err = retry.Steps(make([]time.Duration, 2000)...).MarshalText()
	require.ErrorContains(t, err, "the limit is 4096")
}

func FuzzParse(f *testing.F) {
	f.Add("Exponential(2).From(1s).Cap(5s).Jitter(0.2).Limit(10).Then(Random(1s, 2s)).Seed(3)")
	f.Add("Max(Fibonacci().FullJitter(), Min(Steps(0, 1 s,), DoubleExponential(2).Floor(1h)))")
	f.Add("Rate(0.5, 10, 15s).Fixed()")
	f.Fuzz(func(t *testing.T, text string) {
		var trip, sameTrip retry.Trip
		if trip.UnmarshalText([]byte(text)) == nil {
			require.NoError(t, sameTrip.UnmarshalText([]byte(trip.String())))
			require.Equal(t, trip.String(), sameTrip.String())
		}
		s, err := retry.ParseSchedule(text)
		if err != nil {
			require.ErrorContains(t, err, "column")
			return
		}
		for _, d := range collectDelays(s, 50) {
			require.GreaterOrEqual(t, d, time.Duration(0))
		}
		if printed := s.String(); len(printed) <= 4096 {
			same, err := retry.ParseSchedule(printed)
			require.NoError(t, err)
			require.Equal(t, sampleBounds(s), sampleBounds(same))
		}
	})
}

func TestText_RoundTripKeepsDefaults(t *testing.T) {
	var zero retry.Schedule
	fields, err := retry.Backoff{Initial: sec, Factor: 3}.Schedule()
	require.NoError(t, err)
	for _, s := range []retry.Schedule{zero, zero.Cap(sec), zero.From(20 * sec), zero.Limit(7), zero.Jitter(0).Floor(sec), fields, fields.Cap(5 * sec)} {
		text, err := s.MarshalText()
		require.NoError(t, err)
		parsed, err := retry.ParseSchedule(string(text))
		require.NoError(t, err)
		assert.Equal(t, s, parsed, string(text))
	}
	runInBubble(t, "under MaxElapsed", func(t *testing.T) {
		s := zero.Cap(sec).Jitter(0)
		parsed, err := retry.ParseSchedule(s.String())
		require.NoError(t, err)
		for _, s := range []retry.Schedule{s, parsed} {
			_, err := retry.Do(t.Context(), retry.Policy{Schedule: s, MaxElapsed: time.Minute}, newFakeOp(errBoom).op)
			requireGaveUp(t, err, retry.ErrExhausted, 63)
		}
	})
	for _, text := range []string{"Constant(1s).DefaultCap(5s)", "Exponential(2).Limit(3).DefaultLimit(4)", "Exponential(2).DefaultLimit(-1)"} {
		_, err := retry.ParseSchedule(text)
		assert.ErrorContains(t, err, "only an Exponential", text)
	}
}

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExplain_PrintsRangesAndTotal(t *testing.T) {
	assert.Equal(t, `Exponential(2).From(1s).Cap(5s).Jitter(0.2).Limit(6)

Retry   Delay          Total wait
1       800ms to 1.2s  800ms to 1.2s
2       1.6s to 2.4s   2.4s to 3.6s
3       3.2s to 4.8s   5.6s to 8.4s
4 to 6  4s to 5s       17.6s to 23.4s

It ends after 6 retries, so it makes up to 7 attempts.
The total wait is 17.6s to 23.4s, besides the time that the attempts take.
`, executeSuccessfully(t, "explain", "exponential(2).from(1s).cap(5s).jitter(0.2).limit(6)"))
}

func TestExplain_ReportsUnlimitedOrUncappedSchedule(t *testing.T) {
	for text, expected := range map[string]struct{ isUnlimited, isUncapped bool }{
		"Exponential(2)":                    {true, true},
		"Linear(1ns)":                       {true, true},
		"Linear(1ms).FullJitter()":          {true, true},
		"Fibonacci().Cap(1m)":               {true, false},
		"Constant(1s)":                      {true, false},
		"Exponential(1)":                    {true, false},
		"Min(Exponential(2), Constant(1s))": {true, false},
		"Exponential(2).Cap(1s).Limit(3).Then(Linear(1s))": {true, true},
		"Exponential(2).Limit(5)":                          {false, true},
		"Exponential(2).Limit(500)":                        {false, true},
		"Exponential(2).Cap(1h).Limit(5)":                  {false, false},
		"Random(1s, 2s).Limit(5)":                          {false, false},
		"Steps(1s, 2s)":                                    {false, false},
	} {
		out := executeSuccessfully(t, "explain", text)
		assert.Equal(t, expected.isUnlimited, strings.Contains(out, "never ends"), text)
		assert.Equal(t, expected.isUncapped, strings.Contains(out, "has no cap"), text)
	}
}

func TestExplain_OutputIsBounded(t *testing.T) {
	for text, expected := range map[string]string{
		"Constant(1s).Limit(0)":                   "never retries",
		"Constant(1s)":                            "1 on   1s",
		"Linear(1s).Limit(1000)":                  "The total wait is 5.8 days",
		"DoubleExponential(2).Limit(50)":          "The total wait is over 292 years",
		"Constant(1s).Limit(9223372036854775807)": "The first 1000000 alone wait 11.6 days",
	} {
		out := executeSuccessfully(t, "explain", text)
		assert.Contains(t, out, expected)
		assert.Less(t, strings.Count(out, "\n"), 40, text)
	}
}

package syntax_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/internal/syntax"
)

func TestParse_ReadsCallsLiteralsAndNestedChains(t *testing.T) {
	chain, err := syntax.Parse("\uFEFF A( 1 s ,B().C(x),)\n.D()")
	require.Nil(t, err)
	assert.Equal(t, []syntax.Call{
		{Offset: 4, Name: "A", Args: []syntax.Arg{
			{Offset: 7, Literal: "1 s"},
			{Offset: 12, Chain: []syntax.Call{{Offset: 12, Name: "B"}, {Offset: 16, Name: "C", Args: []syntax.Arg{{Offset: 18, Literal: "x"}}}}},
		}},
		{Offset: 24, Name: "D"},
	}, chain)
}

func TestParse_BlankTextIsAnEmptyChain(t *testing.T) {
	chain, err := syntax.Parse(" \r\n\t")
	require.Nil(t, err)
	assert.Empty(t, chain)
}

func TestParse_ErrorHasPositionAndCause(t *testing.T) {
	for text, expected := range map[string]string{
		"A":                       `column 2: expected "(" after "A", but the text ends`,
		"É(1":                     `column 4: expected "," or ")", but the text ends`,
		"A(,)":                    `column 3: expected a value, found ","`,
		"A()\n B()":               `line 2, column 2: expected "." or the end, found "B"`,
		"A().1":                   `column 5: expected a name, found "1"`,
		strings.Repeat("A(", 40):  "column 65: the text is nested more than 32 levels deep",
		strings.Repeat(" ", 5000): "column 1: the text is 5000 bytes long, and the limit is 4096",
	} {
		_, err := syntax.Parse(text)
		require.NotNil(t, err, text)
		assert.Equal(t, expected, err.FormatPosition(text)+": "+err.Cause)
	}
}

func parseArgs(t *testing.T, text string) *syntax.Args {
	t.Helper()
	chain, err := syntax.Parse(text)
	require.Nil(t, err)
	return syntax.NewArgs(&chain[0])
}

func TestArgs_ReadInOrderAndByType(t *testing.T) {
	args := parseArgs(t, "A(0.5, -3, 7, 1 M30s, B())")
	assert.InDelta(t, 0.5, args.ReadFloat(), 0)
	assert.Equal(t, -3, args.ReadInt())
	assert.Equal(t, uint64(7), args.ReadUint64())
	assert.Equal(t, 90*time.Second, args.ReadDuration())
	assert.Equal(t, "B", args.ReadChain("a chain")[0].Name)
	assert.False(t, args.HasMore())
	assert.Nil(t, args.Finish())
}

func TestArgs_FinishReportsTheLikeliestError(t *testing.T) {
	for text, expected := range map[string]string{
		"A()":       "A takes 1 argument(s), not 0",
		"A(0,5s)":   `A takes 1 argument(s), not 2; if that is a decimal comma, write "0.5s"`,
		"A(1m 30s)": `A needs a duration with a unit, such as 500ms or 1m30s, not "1m 30s"`,
		"A(B())":    "A needs a duration with a unit, such as 500ms or 1m30s, not a call of B",
	} {
		args := parseArgs(t, text)
		args.ReadDuration()
		assert.Equal(t, expected, args.Finish().Cause)
	}
}

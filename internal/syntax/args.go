package syntax

import (
	"errors"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Args reads the arguments of a call, in order and by type. An error is
// kept for Finish, so that a call can be written as one expression.
type Args struct {
	call      *Call
	readCount int
	err       *Error
}

// NewArgs returns the arguments of call.
func NewArgs(call *Call) *Args { return &Args{call: call} }

// HasMore reports whether any arguments are left.
func (a *Args) HasMore() bool { return a.readCount < len(a.call.Args) }

// Fail keeps err, unless there has been an error already.
func (a *Args) Fail(err *Error) {
	if a.err == nil {
		a.err = err
	}
}

// Finish returns the first error. A wrong number of arguments comes before
// any other, since it is likely to be their cause.
func (a *Args) Finish() *Error {
	args := a.call.Args
	if a.readCount == len(args) {
		return a.err
	}
	err := Errorf(a.call.Offset, "%s takes %d argument(s), not %d", a.call.Name, a.readCount, len(args))
	for i := 0; a.readCount < len(args) && i < len(args); i++ {
		if suggestion := a.describeMissingComma(i); suggestion != "" {
			err.Cause += suggestion
			break
		}
	}
	return err
}

// describeMissingComma returns a suggestion if argument i and the next look like "0,2".
func (a *Args) describeMissingComma(i int) string {
	if i+1 >= len(a.call.Args) {
		return ""
	}
	whole, next := a.call.Args[i], a.call.Args[i+1]
	if _, err := strconv.Atoi(whole.Literal); err != nil || next.Offset != whole.Offset+len(whole.Literal)+1 ||
		strings.IndexFunc(next.Literal, unicode.IsDigit) != 0 {
		return ""
	}
	return "; if that is a decimal comma, write " + strconv.Quote(whole.Literal+"."+next.Literal)
}

// ReadChain returns the next argument, which must be a chain.
func (a *Args) ReadChain(expected string) []Call {
	arg := a.readNext()
	if arg.Chain == nil {
		a.Fail(Errorf(arg.Offset, "%s needs %s, not %q", a.call.Name, expected, arg.Literal))
	}
	return arg.Chain
}

// ReadFloat returns the next argument as a number.
func (a *Args) ReadFloat() float64 {
	return readLiteral(a, "a number, such as 0.5", func(s string) (float64, error) { return strconv.ParseFloat(s, 64) })
}

// ReadInt returns the next argument as a whole number.
func (a *Args) ReadInt() int { return readLiteral(a, "a whole number", strconv.Atoi) }

// ReadUint64 returns the next argument as a whole number that is not negative.
func (a *Args) ReadUint64() uint64 {
	return readLiteral(a, "a whole number, 0 or more", func(s string) (uint64, error) { return strconv.ParseUint(s, 10, 64) })
}

// ReadDuration returns the next argument as a duration.
func (a *Args) ReadDuration() time.Duration {
	return readLiteral(a, "a duration with a unit, such as 500ms or 1m30s", ParseDuration)
}

func (a *Args) readNext() Arg {
	a.readCount++
	if a.readCount > len(a.call.Args) {
		return Arg{}
	}
	return a.call.Args[a.readCount-1]
}

func readLiteral[T any](a *Args, expected string, parse func(string) (T, error)) T {
	arg := a.readNext()
	value, err := parse(arg.Literal)
	switch {
	case arg.Chain != nil:
		a.Fail(Errorf(arg.Offset, "%s needs %s, not a call of %s", a.call.Name, expected, arg.Chain[0].Name))
	case errors.Is(err, strconv.ErrRange):
		a.Fail(Errorf(arg.Offset, "%s is out of range for %s", arg.Literal, a.call.Name))
	case err != nil:
		a.Fail(Errorf(arg.Offset, "%s needs %s, not %q%s", a.call.Name, expected, arg.Literal, a.describeMissingComma(a.readCount-1)))
	}
	return value
}

// ParseDuration ignores case, and spaces before a unit. Other spaces are an
// error, since "1m 30s" may be two steps with the comma left out.
func ParseDuration(text string) (time.Duration, error) {
	var joined string
	for field := range strings.FieldsFuncSeq(strings.ToLower(text), IsSpace) {
		if joined != "" && (!isNumeric(joined[len(joined)-1]) || isNumeric(field[0])) {
			joined += " "
		}
		joined += field
	}
	return time.ParseDuration(joined)
}

func isNumeric(b byte) bool { return b == '.' || '0' <= b && b <= '9' }

// Package syntax reads chains of calls, such as
// "Max(Linear(1s), Constant(2s)).Limit(3)". It knows nothing of their meaning.
package syntax

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// The limits on a text.
const (
	MaxBytes = 4 << 10
	MaxDepth = 32
)

// An Error is a syntax error at a byte offset in the text.
type Error struct {
	Offset int
	Cause  string
}

// Errorf returns an Error.
func Errorf(offset int, format string, args ...any) *Error {
	return &Error{offset, fmt.Sprintf(format, args...)}
}

// FormatPosition says where in text the error is, counting characters from 1.
func (e *Error) FormatPosition(text string) string {
	before := text[:e.Offset]
	column := utf8.RuneCountInString(before[strings.LastIndexByte(before, '\n')+1:]) + 1
	if line := strings.Count(before, "\n") + 1; line > 1 {
		return fmt.Sprintf("line %d, column %d", line, column)
	}
	return fmt.Sprintf("column %d", column)
}

// A Call is a name with its arguments.
type Call struct {
	Offset int
	Name   string
	Args   []Arg
}

// An Arg is a chain of calls, or else a literal.
type Arg struct {
	Offset  int
	Chain   []Call
	Literal string // as written, less the spaces around it
}

// Parse reads a whole text as one chain. A blank text gives an empty one.
func Parse(text string) ([]Call, *Error) {
	if len(text) > MaxBytes {
		return nil, Errorf(0, "the text is %d bytes long, and the limit is %d", len(text), MaxBytes)
	}
	p := parser{text: text}
	p.skipSpaces()
	if p.getRemainingText() == "" {
		return nil, nil
	}
	chain, err := p.parseChain(1)
	if err == nil && p.getRemainingText() != "" {
		err = p.newUnexpectedTokenError(`"." or the end`)
	}
	return chain, err
}

// StartsWithNumber reports whether text, if it is within the limit, is meant as a
// literal and not as a chain.
func StartsWithNumber(text string) bool {
	digits := strings.TrimLeft(strings.TrimLeftFunc(text, IsSpace), "+-.")
	return len(text) <= MaxBytes && strings.IndexFunc(digits, unicode.IsDigit) == 0
}

// IsSpace reports whether r is ignored between tokens, as a byte-order mark is.
func IsSpace(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' }

type parser struct {
	text   string
	offset int // always past any spaces
}

func (p *parser) getRemainingText() string { return p.text[p.offset:] }

func (p *parser) skipSpaces() { p.consumeWhile(IsSpace) }

func (p *parser) consumeWhile(in func(rune) bool) string {
	rest := p.getRemainingText()
	taken := rest[:len(rest)-len(strings.TrimLeftFunc(rest, in))]
	p.offset += len(taken)
	return taken
}

func (p *parser) acceptToken(token string) bool {
	if !strings.HasPrefix(p.getRemainingText(), token) {
		return false
	}
	p.offset += len(token)
	p.skipSpaces()
	return true
}

func (p *parser) newUnexpectedTokenError(expected string) *Error {
	if p.getRemainingText() == "" {
		return Errorf(p.offset, "expected %s, but the text ends", expected)
	}
	r, _ := utf8.DecodeRuneInString(p.getRemainingText())
	return Errorf(p.offset, "expected %s, found %q", expected, string(r))
}

func (p *parser) parseChain(depth int) ([]Call, *Error) {
	if depth > MaxDepth {
		return nil, Errorf(p.offset, "the text is nested more than %d levels deep", MaxDepth)
	}
	chain := make([]Call, 0, 4)
	for {
		call, err := p.parseCall(depth)
		if err != nil {
			return nil, err
		}
		chain = append(chain, call)
		if !p.acceptToken(".") {
			return chain, nil
		}
	}
}

func (p *parser) parseCall(depth int) (Call, *Error) {
	call := Call{Offset: p.offset}
	call.Name = p.consumeWhile(unicode.IsLetter)
	if call.Name == "" {
		return call, p.newUnexpectedTokenError("a name")
	}
	p.skipSpaces()
	if !p.acceptToken("(") {
		return call, p.newUnexpectedTokenError(fmt.Sprintf(`"(" after %q`, call.Name))
	}
	for !p.acceptToken(")") {
		arg, err := p.parseArg(depth)
		if err != nil {
			return call, err
		}
		call.Args = append(call.Args, arg)
		if !p.acceptToken(",") && !strings.HasPrefix(p.getRemainingText(), ")") {
			return call, p.newUnexpectedTokenError(`"," or ")"`)
		}
	}
	return call, nil
}

func (p *parser) parseArg(depth int) (arg Arg, err *Error) {
	arg.Offset = p.offset
	literal := p.consumeWhile(func(r rune) bool { return r != ',' && r != '(' && r != ')' })
	if first, _ := utf8.DecodeRuneInString(literal); unicode.IsLetter(first) && strings.HasPrefix(p.getRemainingText(), "(") {
		p.offset = arg.Offset
		arg.Chain, err = p.parseChain(depth + 1)
		return arg, err
	}
	arg.Literal = strings.TrimRightFunc(literal, IsSpace)
	if arg.Literal == "" {
		return arg, p.newUnexpectedTokenError("a value")
	}
	return arg, nil
}

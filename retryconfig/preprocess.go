package retryconfig

import (
	"encoding/json"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// preprocess rewrites the valid YAML 1.2 and JSON that the parser would reject.
// The result is UTF-8 with no byte-order mark, and has the same line numbers.
func preprocess(data []byte) ([]byte, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return joinSurrogates(commentOutDirectives(data)), err
}

var (
	// prologue matches the directives, comments and blank lines before a "---".
	prologue  = regexp.MustCompile(`^(?:(?:%|[ \t]*#)[^\r\n]*[\r\n]|[ \t]*[\r\n])*---`)
	directive = regexp.MustCompile(`%[^\r\n]*`)
	// parserDirective matches those that the parser must see: %TAG, which defines
	// a tag, and a %YAML of another major version, which is an error.
	parserDirective = regexp.MustCompile(`^%(TAG\s|YAML\s+([^1\s]|1[^.]))`)
)

// commentOutDirectives hides "%YAML 1.2" and reserved directives from the parser,
// which accepts only version 1.1. Values are read by their text, so the minor
// version changes nothing.
func commentOutDirectives(data []byte) []byte {
	return prologue.ReplaceAllFunc(data, func(lines []byte) []byte {
		return directive.ReplaceAllFunc(lines, func(line []byte) []byte {
			if parserDirective.Match(line) {
				return line
			}
			return []byte("#")
		})
	})
}

// surrogatePair also matches an escaped backslash, so that the text after one
// isn't taken for an escape.
var surrogatePair = regexp.MustCompile(`\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..`)

// joinSurrogates makes JSON readable as YAML. JSON escapes a character above
// U+FFFF, such as an emoji, as a pair of surrogates, and YAML rejects those.
// Data that isn't JSON is returned as it is.
func joinSurrogates(data []byte) []byte {
	if !json.Valid(data) {
		return data
	}
	return surrogatePair.ReplaceAllFunc(data, func(escape []byte) []byte {
		var character string
		err := json.Unmarshal([]byte(`"`+string(escape)+`"`), &character)
		if err != nil || character == `\` {
			return escape
		}
		return []byte(character)
	})
}

package retryconfig

import (
	"encoding"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
)

// readScalar reads one value by its text, so that quotes make no difference.
func readScalar[T any](v value, target *T, expected string, parse func(string) (T, bool)) error {
	if v.node.Kind == yaml.ScalarNode && !isNull(v.node) {
		if parsed, ok := parse(v.node.Value); ok {
			*target = parsed
			return nil
		}
	}
	return v.errorf("expected %s, found %s", expected, describeNode(v.node))
}

func (v value) readString(target *string) error {
	return readScalar(v, target, "a name", func(s string) (string, bool) { return s, true })
}

var booleans = map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}

func parseBool(text string) (b, ok bool) {
	b, ok = booleans[strings.ToLower(text)]
	return b, ok
}

func (v value) readBool(target *bool) error {
	return readScalar(v, target, "true or false", parseBool)
}

func (v value) readNegatedBool(target *bool) error {
	err := v.readBool(target)
	*target = !*target
	return err
}

func (v value) readDuration(target *time.Duration) error {
	return readScalar(v, target, "a duration of 0 or more with a unit, such as 500ms or 1m30s", func(s string) (time.Duration, bool) {
		d, err := time.ParseDuration(s)
		return d, err == nil && d >= 0
	})
}

// readDurationOrKeyword reads a field to which a negative duration gives a special
// meaning. The keyword stands for a negative duration.
func (v value) readDurationOrKeyword(target *time.Duration, keyword string) error {
	return readScalar(v, target, "a duration with a unit, such as 500ms or 1m30s, or "+keyword, func(s string) (time.Duration, bool) {
		if matchesKeyword(s, keyword) {
			return -1, true
		}
		d, err := time.ParseDuration(s)
		return d, err == nil
	})
}

// matchesKeyword ignores letter case. It accepts false for off, since a tool that
// reads YAML 1.1 rewrites one as the other.
func matchesKeyword(text, keyword string) bool {
	return strings.EqualFold(text, keyword) || keyword == "off" && strings.EqualFold(text, "false")
}

func (v value) readNumber(target *float64) error {
	return readScalar(v, target, "a number of 0 or more, such as 0.5", func(s string) (float64, bool) {
		f, err := strconv.ParseFloat(s, 64)
		return f, err == nil && f >= 0 && f <= math.MaxFloat64
	})
}

func (v value) readInteger(target *int, minimum int) error {
	return readScalar(v, target, fmt.Sprintf("an integer of %d or more", minimum), func(s string) (int, bool) {
		n, err := strconv.Atoi(strings.TrimSuffix(s, ".0"))
		return n, err == nil && n >= minimum
	})
}

// readExpression reads a schedule or a trip.
func (v value) readExpression(target encoding.TextUnmarshaler, example string) error {
	var text string
	err := readScalar(v, &text, "text such as "+example, func(s string) (string, bool) { return s, true })
	if err != nil {
		return err
	}
	if v.inFlow && v.node.Style == 0 && strings.Count(text, "(") > strings.Count(text, ")") {
		return v.errorf("%q ends at a comma; between braces, quote the expression", text)
	}
	err = target.UnmarshalText([]byte(text))
	return v.wrapError(err)
}

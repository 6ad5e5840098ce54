package retryconfig

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
)

// A value is a node with its location in the file, for messages. Walking the nodes,
// rather than decoding into structs, lets every error name its line and field.
type value struct {
	node    *yaml.Node
	key     string
	line    int
	service string
	section string // the key of the mapping that it is in, below the service
	inFlow  bool   // between braces, where a comma ends a value

	schedules map[*yaml.Node]retry.Schedule // those parsed so far, in the whole file
}

func (v value) errorf(format string, args ...any) error {
	location := fmt.Sprint("line ", cmp.Or(v.line, v.node.Line))
	if v.service != "" {
		location += fmt.Sprintf(": service %q", v.service)
	}
	if path := v.formatPath(); path != "" {
		location += ": " + path
	}
	return fmt.Errorf("retryconfig: %s: %s", location, fmt.Sprintf(format, args...))
}

// wrapError gives an error from package retry the location of v. It returns nil for nil.
func (v value) wrapError(err error) error {
	if err == nil {
		return nil
	}
	return v.errorf("%s", strings.TrimPrefix(err.Error(), "retry: "))
}

func (v value) formatPath() string { return strings.Trim(v.section+"."+v.key, ".") }

func (v value) asService() value {
	return value{node: v.node, line: v.line, service: v.key, schedules: v.schedules}
}

func isNull(n *yaml.Node) bool { return n.ShortTag() == "!!null" }

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// listEntries returns the entries of a mapping, with those that "<<" merges in.
//
// The YAML library merges only while it decodes into a Go map. That loses the
// line of each key, and takes quadratic time to find a repeated one.
func (v value) listEntries() ([]value, error) {
	n := resolveAlias(v.node)
	if isNull(n) {
		return nil, nil
	}
	if n.Kind != yaml.MappingNode {
		return nil, v.errorf("expected keys with values, found %s", describeNode(n))
	}
	entries, lines := make([]value, 0, len(n.Content)/2), map[string]int{}
	inFlow := n.Style&yaml.FlowStyle != 0
	var merged []*yaml.Node
	for pair := range slices.Chunk(n.Content, 2) {
		key := resolveAlias(pair[0])
		at := v.withNode(key)
		if key.Kind != yaml.ScalarNode {
			return nil, at.errorf("expected a key, found %s", describeNode(key))
		}
		// Between braces, YAML parses a JavaScript-style comment as the start
		// of the next key. That would hide a service.
		if inFlow && key.Style == 0 && (strings.HasPrefix(key.Value, "//") || strings.HasPrefix(key.Value, "/*")) {
			return nil, at.errorf("a comment starts with #, not %.2s", key.Value)
		}
		if first, repeated := lines[key.Value]; repeated {
			return nil, at.errorf("the key %q is repeated; it is first on line %d", key.Value, first)
		}
		lines[key.Value] = key.Line
		switch {
		case key.Tag != "!!merge":
			entries = append(entries, value{
				node: resolveAlias(pair[1]), key: key.Value, line: key.Line,
				service: v.service, section: v.formatPath(), inFlow: inFlow,
				schedules: v.schedules,
			})
		case resolveAlias(pair[1]).Kind == yaml.SequenceNode:
			merged = resolveAlias(pair[1]).Content
		default:
			merged = pair[1:]
		}
	}
	for _, source := range merged {
		mergedEntries, err := v.withNode(source).listEntries()
		if err != nil {
			return nil, err
		}
		for _, e := range mergedEntries {
			if _, isPresent := lines[e.key]; !isPresent {
				entries = append(entries, e)
				lines[e.key] = e.line
			}
		}
	}
	return entries, nil
}

// withNode returns a value for n, with the service and key of v.
func (v value) withNode(n *yaml.Node) value {
	v.node, v.line = resolveAlias(n), n.Line
	return v
}

func describeNode(n *yaml.Node) string {
	switch {
	case n.Kind == yaml.SequenceNode:
		return "a list"
	case n.Kind == yaml.MappingNode:
		return "keys with values"
	case isNull(n):
		return "no value"
	default:
		return fmt.Sprintf("%.60q", n.Value)
	}
}

type field struct {
	key  string
	read func(value) error
}

// readFields reads a mapping. A key that is not among fields is an error.
func (v value) readFields(fields ...field) error {
	entries, err := v.listEntries()
	if err != nil {
		return err
	}
	for _, e := range entries {
		i := slices.IndexFunc(fields, func(f field) bool { return f.key == e.key })
		if i < 0 {
			return v.newUnknownKeyError(e, fields)
		}
		err := fields[i].read(e)
		if err != nil {
			return err
		}
	}
	return nil
}

func (v value) newUnknownKeyError(e value, fields []field) error {
	v.line = e.line
	if e.inFlow && strings.IndexAny(e.key, "0123456789") == 0 {
		return v.errorf("%q follows a comma; a decimal takes a point, not a comma", e.key)
	}
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.key
	}
	return v.errorf("unknown key %q; here it can be %s", e.key, strings.Join(keys, ", "))
}

func (v value) readNames() ([]string, error) {
	if v.node.Kind != yaml.SequenceNode {
		return nil, v.errorf("expected a list, such as [db, cache], found %s", describeNode(v.node))
	}
	return readList(v, value.readString)
}

// readList reads each item of a sequence.
func readList[T any](v value, read func(value, *T) error) ([]T, error) {
	items := make([]T, len(v.node.Content))
	for i, item := range v.node.Content {
		err := read(v.withNode(item), &items[i])
		if err != nil {
			return nil, err
		}
	}
	return items, nil
}

package retryconfig

import (
	"encoding/json"
	"errors"

	"go.yaml.in/yaml/v4"
)

// UnmarshalJSON reads a File that is a field of a JSON document, as [Load] does.
// Line numbers in errors count from the start of the field.
func (f *File) UnmarshalJSON(data []byte) error { return f.parse(data) }

// UnmarshalYAML reads a File that is a field of a YAML document, as [Load] does.
// It needs go.yaml.in/yaml/v4. Older YAML libraries call it too, and get an
// error that says so.
func (f *File) UnmarshalYAML(decode func(any) error) error {
	var field nodeCapture
	err := decode(&field)
	if err != nil {
		return err
	}
	if field.node == nil {
		return errors.New("retryconfig: as a field of a YAML document, a File needs go.yaml.in/yaml/v4")
	}
	return f.read(field.node)
}

type nodeCapture struct{ node *yaml.Node }

func (c *nodeCapture) UnmarshalYAML(node *yaml.Node) error {
	c.node = node
	return nil
}

// MarshalYAML returns the settings as they were read, without comments or aliases.
func (f File) MarshalYAML() (any, error) {
	if f.source == nil {
		return struct{}{}, nil
	}
	return value{node: f.source}.toEncodable()
}

// MarshalJSON is [File.MarshalYAML] for JSON.
func (f File) MarshalJSON() ([]byte, error) {
	plain, err := f.MarshalYAML()
	if err != nil {
		return nil, err
	}
	return json.Marshal(plain)
}

// toEncodable returns v as the maps, slices and scalars that encoders take.
func (v value) toEncodable() (any, error) {
	switch n := v.node; {
	case isNull(n):
		return struct{}{}, nil
	case n.Kind == yaml.SequenceNode:
		return v.readNames()
	case n.Kind == yaml.MappingNode:
		return v.toEncodableMap()
	case n.Tag != "!!str" && v.key != "store" && json.Valid([]byte(n.Value)):
		var typed any // a number or a bool
		err := n.Decode(&typed)
		return typed, err
	default:
		return n.Value, nil
	}
}

func (v value) toEncodableMap() (map[string]any, error) {
	entries, err := v.listEntries()
	if err != nil {
		return nil, err
	}
	mapping := make(map[string]any, len(entries))
	for _, e := range entries {
		mapping[e.key], err = e.toEncodable()
		if err != nil {
			return nil, err
		}
	}
	return mapping, nil
}

package retryconfig

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
)

// A File holds settings that have been read and checked. Get one from [Load], or
// make it a field of your own configuration and read that with
// go.yaml.in/yaml/v4 or encoding/json. The zero File gives every service the
// library's defaults.
type File struct {
	disabled bool
	fallback service             // "*"
	services []*service          // in the order of the file
	byName   map[string]*service // by normalized name
	source   *yaml.Node
}

// Load reads a YAML or JSON file. An error gives the line, the service and the key
// of the first invalid entry. Only the names of stores are left for [File.Build]
// to check.
//
// The file may be UTF-8, or UTF-16 with a byte-order mark. Directives, aliases and
// "<<" are accepted. These limits bound the time and memory that a file can take:
//
//   - The file is at most 1 MiB, or 4 MiB and 64 levels with its aliases expanded.
//   - The settings of "*", counted once for each service, are at most 32 MiB.
//   - One depends_on has at most 64 names.
//   - The links of depends_on, followed to their ends from every service, number
//     at most 1,000,000. A single chain reaches that at about 1,400 services.
func Load(r io.Reader) (File, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxBytes+1))
	if err != nil {
		return File{}, fmt.Errorf("retryconfig: %w", err)
	}
	var f File
	err = f.parse(data)
	return f, err
}

func (f *File) parse(data []byte) error {
	if len(data) > maxBytes {
		return errors.New("retryconfig: the file is larger than the limit of 1 MiB")
	}
	data, err := preprocess(data)
	if err != nil {
		return fmt.Errorf("retryconfig: %w", err)
	}
	// A failed copy leaves an empty file, which must not load as the defaults.
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("retryconfig: the file is empty; for the defaults, write {}")
	}
	var documents []yaml.Node
	err = yaml.Load(data, &documents, yaml.WithAllDocuments())
	if err != nil {
		return formatSyntaxError(err, data)
	}
	var root *yaml.Node
	for _, document := range documents {
		switch {
		case len(document.Content) == 0 || isNull(document.Content[0]):
		case root != nil:
			return fmt.Errorf("retryconfig: line %d: a second document begins, and there must be just one", document.Line)
		default:
			root = document.Content[0]
		}
	}
	return f.read(root)
}

// read replaces f with the settings under root. On an error, f is unchanged.
func (f *File) read(root *yaml.Node) error {
	read := File{source: root, byName: map[string]*service{}}
	if root != nil {
		if err := checkExpansion(root); err != nil {
			return err
		}
		err := value{node: root, schedules: map[*yaml.Node]retry.Schedule{}}.readFields(
			field{"enabled", func(v value) error { return v.readNegatedBool(&read.disabled) }},
			field{"services", read.readServices},
		)
		if err != nil {
			return err
		}
	}
	*f = read
	return nil
}

func (f *File) readServices(v value) error {
	entries, err := v.listEntries()
	if err != nil {
		return err
	}
	// The other services inherit from "*", so it is read first.
	hasFallback := false
	for _, e := range entries {
		if e.key == "*" {
			hasFallback = true
			if err := checkInheritance(e, len(entries)); err != nil {
				return err
			}
			err := f.fallback.read(e.asService())
			if err != nil {
				return err
			}
		}
	}
	for _, e := range entries {
		if e.key != "*" {
			if err := f.readService(e); err != nil {
				return err
			}
		}
	}
	return f.linkDependencies(hasFallback)
}

// readService adds the service of one entry of "services".
func (f *File) readService(entry value) error {
	location := value{node: entry.node, line: entry.line, key: "services"} // without the name, which may hold a secret
	name, err := parseName(entry.key)
	switch {
	case err != nil:
		return location.wrapError(err)
	case name == "":
		return location.errorf("a service needs a name")
	case f.byName[name] != nil:
		return location.errorf("the origin %q is repeated in another spelling; it is first on line %d", name, f.byName[name].line)
	}
	entry.key = name
	s := f.addService(name)
	s.line = entry.line
	return s.read(entry.asService())
}

// addService gives f a service that starts as a copy of "*".
func (f *File) addService(name string) *service {
	s := f.fallback
	s.name = name
	if slices.Contains(s.dependsOn, name) {
		s.dependsOn = nil // all others depend on it
	}
	f.services = append(f.services, &s)
	f.byName[name] = &s
	return &s
}

// findService returns the settings that apply to a normalized name.
func (f *File) findService(name string) *service {
	return cmp.Or(f.byName[name], &f.fallback)
}

// listServices returns "*" and then the named services.
func (f *File) listServices() []*service {
	return append([]*service{&f.fallback}, f.services...)
}

// isBreakerDisabled reports whether the breaker of s must admit every call.
func (f *File) isBreakerDisabled(s *service) bool { return f.disabled || s.isBreakerDisabled }

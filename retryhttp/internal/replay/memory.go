package replay

import (
	"bytes"
	"io"
	"net/http"
	"reflect"
	"strings"
)

var (
	nopCloserType         = reflect.TypeOf(io.NopCloser(nil))
	nopCloserWriterToType = reflect.TypeOf(io.NopCloser(new(bytes.Reader)))
)

// unwrapNopCloser returns the reader inside any number of calls of io.NopCloser.
func unwrapNopCloser(reader io.Reader) io.Reader {
	if t := reflect.TypeOf(reader); t != nopCloserType && t != nopCloserWriterToType {
		return reader
	}
	inner, _ := reflect.TypeAssert[io.Reader](reflect.ValueOf(reader).Field(0))
	return unwrapNopCloser(inner)
}

// takeSnapshot returns a function that opens the unread bytes of body, or nil if body
// is not a standard in-memory reader. Only exact types count: a type that embeds one
// may transform the bytes in its own Read.
func takeSnapshot(body io.Reader) func() io.Reader {
	switch reader := unwrapNopCloser(body).(type) {
	case *bytes.Reader:
		snapshot := *reader
		return func() io.Reader { return new(snapshot) }
	case *strings.Reader:
		snapshot := *reader
		return func() io.Reader { return new(snapshot) }
	case *bytes.Buffer:
		unread := reader.Bytes()
		return func() io.Reader { return bytes.NewReader(unread) }
	case *io.SectionReader:
		switch outer, _, _ := reader.Outer(); outer.(type) {
		case *bytes.Reader, *strings.Reader:
			snapshot := *reader
			return func() io.Reader { return new(snapshot) }
		}
	}
	if body == http.NoBody {
		return func() io.Reader { return http.NoBody }
	}
	return nil
}

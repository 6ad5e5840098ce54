package resultctx

import (
	"errors"
	"fmt"
	"io"
	"reflect"
	"sync"
)

var (
	readCloserType = reflect.TypeFor[io.ReadCloser]()
	bodyIndexCache sync.Map // from reflect.Type to []int, because FieldByName is slow
)

// findBodyIndex returns the index of the reader field named Body in t or *t, or nil.
func findBodyIndex(t reflect.Type) []int {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	if cached, ok := bodyIndexCache.Load(t); ok {
		return cached.([]int)
	}
	var index []int
	if field, ok := t.FieldByName("Body"); ok && field.Type.Implements(readCloserType) {
		index = field.Index
	}
	bodyIndexCache.Store(t, index)
	return index
}

// getReader returns the reader in value, or nil.
func getReader[T any](value T) io.ReadCloser {
	if isPlainData(reflect.TypeFor[T]()) {
		return nil
	}
	reader, _ := findReader(reflect.ValueOf(value))
	return reader
}

// findReader returns the reader in v, or nil, and the variable or field that holds it.
func findReader(v reflect.Value) (reader io.ReadCloser, slot reflect.Value) {
	if isEmpty(v) {
		return nil, slot
	}
	if v.Type().Implements(readCloserType) {
		slot = v
	} else {
		v = unwrapInterface(v)
	}
	if index := findBodyIndex(v.Type()); index != nil {
		var err error
		slot, err = reflect.Indirect(v).FieldByIndexErr(index)
		if err != nil || isEmpty(slot) { // the error is for an embedded nil pointer
			return nil, slot
		}
	} else if !slot.IsValid() {
		slot = v
	}
	reader, _ = reflect.TypeAssert[io.ReadCloser](slot)
	return reader, slot
}

func unwrapInterface(v reflect.Value) reflect.Value {
	if v.Kind() == reflect.Interface {
		return v.Elem()
	}
	return v
}

// isEmpty reports whether v holds nothing, or a zero value such as a nil pointer
// or http.NoBody. That has nothing to read from, and may not be safe to close.
func isEmpty(v reflect.Value) bool {
	v = unwrapInterface(v)
	return !v.IsValid() || v.IsZero()
}

// isHandle reports whether v has a Close method and is not a pointer. The zero
// value of such a type may be valid, as the descriptor 0 is.
func isHandle(v reflect.Value) bool {
	v = unwrapInterface(v)
	return v.IsValid() && v.Kind() != reflect.Pointer && v.MethodByName("Close").IsValid()
}

// getStructAddress returns the address of the struct that reader points to. It
// returns nil for other readers, and for a struct of plain data, which may be
// outside the Go heap.
func getStructAddress(reader io.ReadCloser) *byte {
	v := reflect.ValueOf(reader)
	if v.Kind() != reflect.Pointer || v.Elem().Kind() != reflect.Struct || isPlainData(v.Type().Elem()) {
		return nil
	}
	return (*byte)(v.UnsafePointer())
}

// replaceReader stores reader in slot, and reports whether the slot's type allows that.
func replaceReader(slot reflect.Value, reader io.ReadCloser) bool {
	if !slot.CanSet() || !reflect.TypeOf(reader).AssignableTo(slot.Type()) {
		return false
	}
	slot.Set(reflect.ValueOf(reader))
	return true
}

// wrapReader returns reader with a Close that also cancels ctx.
func wrapReader(reader io.ReadCloser, ctx *attemptContext) io.ReadCloser {
	wrapper := cancelingReader{reader, ctx}
	if writer, ok := reader.(io.Writer); ok {
		return &cancelingConn{wrapper, writer}
	}
	return &wrapper
}

type cancelingReader struct {
	io.ReadCloser
	ctx *attemptContext
}

func (r *cancelingReader) Close() error {
	defer r.ctx.cancel()
	return r.ReadCloser.Close()
}

func (r *cancelingReader) cancelContext() { r.ctx.cancel() }

// A cancelingConn keeps the writing side of a reader such as the body of 101
// Switching Protocols.
type cancelingConn struct {
	cancelingReader
	io.Writer
}

func (c *cancelingConn) CloseWrite() error {
	if conn, ok := c.Writer.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", errors.ErrUnsupported)
}

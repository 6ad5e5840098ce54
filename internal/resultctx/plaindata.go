package resultctx

import (
	"reflect"
	"sync"
)

var plainDataCache sync.Map // from reflect.Type to bool

// isPlainData reports whether no value of type t can use a context. Such a type
// is a protobuf message, or consists only of booleans, numbers and strings, and of
// pointers, slices, arrays, maps and structs of those.
//
// A Close method marks a handle, and a lock or an atomic value marks state that a
// goroutine may still be updating, so neither is plain data.
func isPlainData(t reflect.Type) bool {
	if cached, ok := plainDataCache.Load(t); ok {
		return cached.(bool)
	}
	isPlain := checkPlainData(t, map[reflect.Type]bool{})
	plainDataCache.Store(t, isPlain)
	return isPlain
}

func checkPlainData(t reflect.Type, visited map[reflect.Type]bool) bool {
	if visited[t] {
		return true
	}
	visited[t] = true

	_, hasClose := t.MethodByName("Close")
	switch {
	case t.Kind() != reflect.Interface && t.Implements(reflect.TypeFor[interface{ ProtoMessage() }]()):
		return true
	case hasClose, t.PkgPath() == "sync", t.PkgPath() == "sync/atomic":
		return false
	}
	switch t.Kind() {
	case reflect.Chan, reflect.Func, reflect.Interface, reflect.UnsafePointer:
		return false
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return checkPlainData(t.Elem(), visited)
	case reflect.Map:
		return checkPlainData(t.Key(), visited) && checkPlainData(t.Elem(), visited)
	case reflect.Struct:
		for field := range t.Fields() {
			if !checkPlainData(field.Type, visited) {
				return false
			}
		}
	}
	return true
}

package balancing

import (
	"fmt"
	"net/url"
	"reflect"
	"strings"
)

// FormatEndpoint returns the text that identifies the attempt's endpoint in events.
//
// That is the endpoint's value if it is a string, an integer or a fmt.Stringer,
// without a URL's user info, query or fragment. Any other endpoint, and any text that may
// still hold a secret, becomes its type and the order in which it was added: "*sql.DB#2".
func (a *Attempt[E]) FormatEndpoint() string {
	if text := RedactEndpoint(formatValue(a.endpoint.value)); text != "" && text != redacted {
		return text
	}
	return fmt.Sprintf("%T#%d", a.endpoint.value, a.endpoint.id)
}

// formatValue returns "" for a value that has no text of its own.
func formatValue(value any) string {
	switch value := value.(type) {
	case url.URL:
		return value.String()
	case fmt.Stringer:
		return fmt.Sprint(value) // which recovers from a nil receiver
	}
	if v := reflect.ValueOf(value); v.Kind() == reflect.String || v.CanInt() || v.CanUint() {
		return fmt.Sprint(value)
	}
	return ""
}

const redacted = "[redacted]"

// RedactEndpoint returns a URL or a data source name without its user info, query and
// fragment. It doesn't parse the text, because passwords often aren't escaped. It
// returns "[redacted]" for what it can't delimit, such as "host=db password=x".
func RedactEndpoint(text string) string {
	scheme, rest := "", text
	if index := strings.Index(text, "://"); index >= 0 && !strings.ContainsAny(text[:index], "@?#") {
		scheme, rest = text[:index+len("://")], text[index+len("://"):]
	}
	if end := strings.IndexAny(rest, "?#"); end >= 0 {
		if strings.Contains(rest[end:], "@") {
			return redacted
		}
		rest = rest[:end]
	}
	if strings.ContainsAny(scheme+rest, `={"`) {
		return redacted
	}
	return scheme + rest[strings.LastIndex(rest, "@")+1:]
}

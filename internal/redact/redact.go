// Package redact keeps the two secret parts of a URL, its user info and its
// query, out of names and messages.
package redact

import (
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// userInfo matches "//user@" and "user:password@", but not a name such as
// "ann@example.com".
var userInfo = regexp.MustCompile(`(//)[^/\s]+@|[^/\s"]+:[^/\s]+@`)

// Name returns a key, a target or a name without its user info, and without
// everything from its first question mark on.
func Name(name string) string {
	name, _, _ = strings.Cut(name, "?")
	if !strings.Contains(name, "@") {
		return name
	}
	return userInfo.ReplaceAllString(name, "$1")
}

// Text is [Name] for the message of an error about a request for u, which may
// be nil. Where the message quotes the query of u, the rest of it is kept.
// The end of any other query is unknown, so the message is truncated at its start.
func Text(text string, u *url.URL) string {
	if u == nil || u.RawQuery == "" {
		return Name(text)
	}
	for _, query := range listEncodings(u.RawQuery) {
		for _, end := range []string{`"`, " ", ": "} {
			text = strings.ReplaceAll(text, "?"+query+end, end)
		}
	}
	text = Name(text)

	// A server may also echo a parameter on its own.
	for parameter := range strings.SplitSeq(u.RawQuery, "&") {
		if _, value, _ := strings.Cut(parameter, "="); value == "" {
			continue
		}
		for _, encoding := range listEncodings(parameter) {
			text = strings.ReplaceAll(text, encoding, "")
		}
	}
	return text
}

// listEncodings returns the ways in which a message may show part of a query: as
// it was sent or decoded, and each of those as %q prints it.
func listEncodings(raw string) []string {
	plain := []string{raw}
	if decoded, err := url.QueryUnescape(raw); err == nil {
		plain = append(plain, decoded)
	}
	var all []string
	for _, text := range plain {
		quoted := strconv.Quote(text)
		all = append(all, text, quoted[1:len(quoted)-1])
	}
	return all
}

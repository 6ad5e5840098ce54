package retryconfig

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// normalizeName returns the one spelling that stands for all spellings of an HTTP
// origin. For a usual URL, that is the result of retryhttp.DefaultKey. Any other
// name, such as a gRPC target, is returned unchanged.
//
// It runs on every lookup, so it allocates only if it changes the name.
func normalizeName(name string) string {
	scheme, host, isURL := strings.Cut(name, "://")
	if !isURL {
		return name
	}
	scheme, host = strings.ToLower(scheme), strings.TrimRight(host, "/")
	defaultPort, isHTTP := defaultPorts[scheme]
	if !isHTTP || strings.ContainsAny(host, "/?#@") {
		return name
	}
	port := defaultPort
	if colon := strings.LastIndexByte(host, ':'); colon > strings.LastIndexByte(host, ']') {
		host, port = host[:colon], strings.TrimLeft(host[colon+1:], "0")
	}

	origin := append(append(make([]byte, 0, 512), scheme...), "://"...)
	origin = appendHost(origin, host)
	if port != defaultPort && port != "" {
		origin = append(append(origin, ':'), port...)
	}
	if string(origin) == name {
		return name
	}
	return string(origin)
}

// appendHost appends an IPv6 literal in its shortest form, or any other host in
// lower case and without a final dot.
func appendHost(origin []byte, host string) []byte {
	host = strings.ToLower(host)
	if strings.HasPrefix(host, "[") {
		if address, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
			return append(address.AppendTo(append(origin, '[')), ']')
		}
	}
	return append(origin, strings.TrimSuffix(host, ".")...)
}

// httpURLPrefix matches the start of an HTTP URL, even a mistyped one.
var httpURLPrefix = regexp.MustCompile(`(?i)^\s*https?(:\s*[/\\]|//)`)

// parseName returns the normalized form of a service's name in a file. It rejects
// an HTTP URL that is not an origin, since no request would match it. No error
// repeats the user info or the query, which may be secret.
func parseName(name string) (string, error) {
	if !httpURLPrefix.MatchString(name) {
		return name, nil
	}
	u, err := url.Parse(name)
	if err != nil || u.Hostname() == "" || strings.ContainsAny(u.Host, ",;") {
		return "", errors.New("the name is not a valid URL; expected one origin, such as https://api.example.com:8443")
	}
	if strings.Contains(name, "@") {
		return "", errors.New("the URL has user info, so no request would match it; expected only scheme://host[:port]")
	}
	origin := normalizeName(u.Scheme + "://" + u.Host)
	var invalidPart string
	switch port, err := strconv.ParseUint(u.Port(), 10, 16); {
	case u.Port() != "" && (err != nil || port == 0):
		return "", fmt.Errorf("the URL has port %s; expected 1 to 65535", u.Port())
	case strings.Contains(u.Host, "*"):
		return "", fmt.Errorf(`%q has a wildcard, so no request would match it; list each origin, or use the service "*"`, origin)
	case strings.Trim(u.Path, "/") != "":
		invalidPart = "path"
	case u.RawQuery != "":
		invalidPart = "query"
	case u.Fragment != "":
		invalidPart = "fragment"
	default:
		return origin, nil
	}
	return "", fmt.Errorf("the URL has a %s, so no request would match it; expected the origin %q", invalidPart, origin)
}

package resume

import (
	"net/http"
	"regexp"
	"strconv"
)

// unknown stands for a length or an offset that no header gives.
const unknown = -1

// getLength returns the length of the body of resp. It takes 0 as unknown, since a
// RoundTripper may leave ContentLength unset.
func getLength(resp *http.Response) int64 {
	if resp.ContentLength <= 0 {
		return unknown
	}
	return resp.ContentLength
}

// lengthsConflict reports whether two lengths are both known, and differ.
func lengthsConflict(a, b int64) bool { return a != unknown && b != unknown && a != b }

// A contentRange is the position of a body in a resource of total bytes. end is
// exclusive, and total may be unknown.
type contentRange struct{ start, end, total int64 }

var contentRangeSyntax = regexp.MustCompile(`^(?i:bytes) (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)$`)

// parseContentRange returns the Content-Range of resp, if it has exactly one, which is
// valid and agrees with its length.
func parseContentRange(resp *http.Response) (r contentRange, ok bool) {
	values := resp.Header["Content-Range"]
	if len(values) != 1 || resp.Uncompressed {
		return r, false
	}
	match := contentRangeSyntax.FindStringSubmatch(values[0])
	if match == nil {
		return r, false
	}
	r.start, _ = strconv.ParseInt(match[1], 10, 64)
	last, _ := strconv.ParseInt(match[2], 10, 64)
	r.end, r.total = last+1, unknown
	if match[3] != "*" {
		r.total, _ = strconv.ParseInt(match[3], 10, 64)
	}
	isValid := r.start < r.end && (r.total == unknown || r.end <= r.total)
	return r, isValid && !lengthsConflict(getLength(resp), r.end-r.start)
}

package resume

import (
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// A version is what the first response said about its body. It is copied from the
// headers, which the caller is free to change.
type version struct {
	status       int
	etag         string
	encoding     string
	contentRange string
	headerHash   uint64 // of the representation headers, if there is no strong ETag

	start  int64 // of the body in the resource; 0 unless the caller sent a Range
	length int64 // of the body; may be unknown
	total  int64 // the length of the resource; may be unknown

	hasStrongETag bool // which identifies the delivered bytes, so they weren't decompressed
	supportsRange bool
	mayBeFeed     bool // it has no length and no validator
}

// parseVersion returns the version of resp, and whether its body can be resumed.
func parseVersion(req *http.Request, resp *http.Response) (v version, isResumable bool) {
	if req.Method != http.MethodGet && req.Method != "" {
		return v, false
	}
	v = version{
		status: resp.StatusCode, length: getLength(resp), total: getLength(resp),
		etag: resp.Header.Get("Etag"), encoding: getEncoding(resp), contentRange: resp.Header.Get("Content-Range"),
	}
	v.hasStrongETag = isStrongETag(v.etag) && !resp.Uncompressed && !isFixedTimeETag(v.etag, resp.Header.Get("Last-Modified"))
	// The trailer of a range wouldn't be that of the whole body.
	v.supportsRange = v.hasStrongETag && len(resp.Trailer) == 0
	isRangeRequest := req.Header.Get("Range") != ""
	switch resp.StatusCode {
	case http.StatusOK:
		// Some servers send a range with status 200. Its position is then unproven.
		mayBeRange := v.contentRange != "" || isRangeRequest && v.length == unknown
		v.supportsRange = v.supportsRange && !mayBeRange
	case http.StatusPartialContent:
		r, ok := parseContentRange(resp)
		if !ok || !isRangeRequest {
			return v, false
		}
		v.start, v.length, v.total = r.start, r.end-r.start, r.total
	default:
		return v, false
	}
	v.mayBeFeed = !hasLength(resp) && !hasValidator(resp.Header)
	if !v.hasStrongETag {
		v.headerHash = hashRepresentationHeaders(resp.Header)
	}
	return v, !isEventStream(resp.Header.Get("Content-Type"), v.mayBeFeed)
}

func isStrongETag(etag string) bool {
	return len(etag) > len(`""`) && strings.HasPrefix(etag, `"`) && strings.HasSuffix(etag, `"`)
}

// isFixedTimeETag reports whether etag is nginx's "time-size" in hexadecimal, for a time
// before 2002. Reproducible builds give every file such a time, so two builds of one size
// have the same ETag, which then proves no more than Last-Modified.
func isFixedTimeETag(etag, lastModified string) bool {
	hexTime, _, hasSize := strings.Cut(etag[1:], "-")
	if !hasSize || lastModified == "" {
		return false
	}
	modified, err := http.ParseTime(lastModified)
	return err == nil && modified.Year() < 2002 && hexTime == strconv.FormatInt(modified.Unix(), 16)
}

// hasValidator reports whether h describes a stored resource, and so not a feed.
func hasValidator(h http.Header) bool { return h.Get("Etag") != "" || h.Get("Last-Modified") != "" }

func getEncoding(resp *http.Response) string {
	encoding := strings.ToLower(resp.Header.Get("Content-Encoding"))
	if encoding == "identity" {
		return ""
	}
	return encoding
}

// isEventStream reports whether a body is a stream whose reader has its own way to
// reconnect. A sequence of records is one only if it may be a feed.
func isEventStream(contentType string, mayBeFeed bool) bool {
	mediaType, parameters, _ := strings.Cut(strings.ToLower(contentType), ";")
	switch strings.TrimSpace(mediaType) {
	case "text/event-stream", "multipart/x-mixed-replace":
		return true
	case "application/x-ndjson", "application/ndjson", "application/jsonl", "application/json-seq", "application/stream+json":
		return mayBeFeed
	default:
		return strings.Contains(parameters, "stream=watch")
	}
}

// newRangeHeader returns a copy of h that requests the body from offset.
func (v *version) newRangeHeader(h http.Header, offset int64) http.Header {
	if offset == v.length {
		offset-- // only the end marker is missing, and a range can't be empty
	}
	byteRange := fmt.Sprintf("bytes=%d-", v.start+offset)
	if v.status == http.StatusPartialContent {
		byteRange += strconv.FormatInt(v.start+v.length-1, 10)
	}
	header := http.Header{}
	maps.Copy(header, h)
	header.Set("Range", byteRange)
	header.Set("If-Range", v.etag)
	return header
}

// locateRange sets the position of s, the response to a request with newRangeHeader. It
// returns an error if the version is unavailable, and false if s proves nothing.
func (v *version) locateRange(s *segment, offset int64) (isProven bool, err error) {
	resp := s.response
	etag, encoding := resp.Header.Get("Etag"), getEncoding(resp)
	isOK := resp.StatusCode == http.StatusOK
	switch {
	case resp.StatusCode == http.StatusRequestedRangeNotSatisfiable:
		return false, nil
	case !isOK && resp.StatusCode != http.StatusPartialContent:
		return false, newStatusError(resp.StatusCode, http.StatusPartialContent)
	case etag != v.etag && isStrongETag(etag):
		return false, newHeaderError("ETag", etag, v.etag)
	case etag != v.etag:
		return false, nil
	}

	r, isValid := parseContentRange(resp)
	switch {
	case isOK && getLength(resp) == unknown:
		return false, nil // only a length shows whether a 200 is the range or the resource
	case isOK && getLength(resp) == v.total && resp.Header.Get("Content-Range") == "":
		r = contentRange{end: v.total, total: v.total} // the server ignored Range
	case !isValid || lengthsConflict(r.total, v.total):
		return false, nil
	}
	// A 206 may omit Content-Encoding. Then only the total shows that it isn't a range of
	// the unencoded resource, which compressing proxies serve under the same ETag.
	if encoding != v.encoding && (encoding != "" || v.total == unknown || r.total != v.total) {
		return false, nil
	}

	length := v.length
	if length == unknown {
		length = r.total
	}
	s.start, s.end, s.isPartial = r.start-v.start, r.end-v.start, true
	isEndMissing := offset == length && s.end == length
	coversOffset := s.start <= offset && (offset < s.end || isEndMissing)
	if !coversOffset || length != unknown && offset > length || v.total != unknown && r.end > v.total {
		return false, nil
	}
	v.length, v.total = length, max(v.total, r.total)
	return true, nil
}

// locateRepeat sets the position of s, the response to a repeat of the caller's request.
// It returns an error if the headers show another version.
func (v *version) locateRepeat(s *segment) error {
	resp := s.response
	switch etag, contentRange := resp.Header.Get("Etag"), resp.Header.Get("Content-Range"); {
	case resp.StatusCode != v.status:
		return newStatusError(resp.StatusCode, v.status)
	case etag != v.etag:
		return newHeaderError("ETag", etag, v.etag)
	case contentRange != v.contentRange:
		return newHeaderError("Content-Range", contentRange, v.contentRange)
	case getEncoding(resp) != v.encoding:
		return newHeaderError("Content-Encoding", getEncoding(resp), v.encoding)
	case lengthsConflict(getLength(resp), v.length):
		return fmt.Errorf("response has Content-Length %d, expected %d", resp.ContentLength, v.length)
	case !v.hasStrongETag && hashRepresentationHeaders(resp.Header) != v.headerHash:
		return errors.New("response has a different content type, version, checksum or pagination header")
	case s.isCloseDelimited && !v.provesEnd(resp):
		return errors.New("response has no length and ends by closing the connection, so its end can't be verified")
	}
	s.start, s.end = 0, max(v.length, getLength(resp))
	return nil
}

// provesEnd reports whether the end of resp, a close-delimited repeat, can be told from a
// truncation. The first response's length holds for it only under a strong ETag.
func (v *version) provesEnd(resp *http.Response) bool {
	hasGzipTrailer := resp.Uncompressed
	return hasGzipTrailer || v.status == http.StatusPartialContent || v.hasStrongETag && v.length != unknown
}

func newStatusError(actual, expected int) error {
	status := strings.TrimSpace(fmt.Sprint(actual, " ", http.StatusText(actual)))
	return fmt.Errorf("response has status %s, expected %d", status, expected)
}

func newHeaderError(name, actual, expected string) error {
	return fmt.Errorf("response has %s %s, expected %s", name, formatHeaderValue(actual), formatHeaderValue(expected))
}

// formatHeaderValue quotes and shortens a server's text. The quotes of a strong ETag
// aren't doubled.
func formatHeaderValue(value string) string {
	if isStrongETag(value) {
		value = value[1 : len(value)-1]
	}
	return fmt.Sprintf("%.100q", value)
}

// isRepresentationHeader reports whether a header says what a body is, or which part or
// version of the data it holds. Others, such as Date or a request ID, differ from one
// response to the next.
func isRepresentationHeader(name string) bool {
	switch name {
	case "Content-Disposition", "Content-Language", "Content-Location", "Content-Type":
		return true
	case "Last-Modified", "X-Amz-Version-Id", "X-Consul-Index", "X-Goog-Generation":
		return true
	case "Content-Digest", "Content-Md5", "Digest", "Docker-Content-Digest", "Repr-Digest", "X-Goog-Hash":
		return true
	case "Link", "X-Ms-Continuation", "X-Page":
		return true
	}
	return slices.ContainsFunc(representationPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// representationPrefixes start the names that APIs give to checksums and pagination.
var representationPrefixes = []string{"X-Amz-Checksum-", "X-Checksum", "X-Cursor", "X-Next-", "X-Pagination", "X-Total"}

var headerSeed = maphash.MakeSeed()

// hashRepresentationHeaders sums the headers' hashes, so that their order doesn't matter.
func hashRepresentationHeaders(h http.Header) (sum uint64) {
	for name, values := range h {
		if !isRepresentationHeader(name) {
			continue
		}
		for _, value := range values {
			sum += maphash.Comparable(headerSeed, [2]string{name, value})
		}
	}
	return sum
}

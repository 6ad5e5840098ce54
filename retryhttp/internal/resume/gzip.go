package resume

import (
	"bufio"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
)

// AcceptGzip gives req a copy of its Header with Accept-Encoding, if base would add that
// itself. It reports whether it did, and the response must then be passed to [Decompress].
//
// When net/http decompresses a body, it removes the Content-Length, and one Read can block
// for 32 KiB of output while bytes arrive. Stall detection needs the length and those bytes.
// Any other type of base may disable compression, or read the body, so req is unchanged.
func AcceptGzip(req *http.Request, base http.RoundTripper) bool {
	transport, isStandard := base.(*http.Transport)
	if !isStandard || transport.DisableCompression || req.Method == http.MethodHead ||
		req.Header == nil || req.Header["Accept-Encoding"] != nil || req.Header["Range"] != nil {
		return false
	}
	req.Header = maps.Clone(req.Header)
	req.Header["Accept-Encoding"] = []string{"gzip"}
	return true
}

// Decompress changes a compressed response as net/http does when it has asked for gzip.
func Decompress(resp *http.Response) {
	if !hasContent(resp) || !strings.EqualFold(resp.Header.Get("Content-Encoding"), "gzip") {
		return
	}
	resp.Body = &gzipBody{source: resp.Body, closer: resp.Body, hasLength: resp.ContentLength > 0}
	resp.Header.Del("Content-Encoding")
	resp.Header.Del("Content-Length")
	resp.ContentLength, resp.Uncompressed = -1, true
}

// findGzipBody returns the gzipBody that body is or wraps, or nil. A wrapper has an Unwrap
// method, which returns nil unless all further bytes come from one body.
func findGzipBody(body io.ReadCloser) *gzipBody {
	switch body := body.(type) {
	case *gzipBody:
		return body
	case interface{ Unwrap() io.ReadCloser }:
		return findGzipBody(body.Unwrap())
	default:
		return nil
	}
}

// A gzipBody decompresses source. Close may be called during a Read.
type gzipBody struct {
	source    io.Reader // a segment inserts its stallReader here
	closer    io.Closer
	hasLength bool // the response had a Content-Length

	decoder  *gzipDecoder // from the first Read until err is set
	err      error
	isClosed atomic.Bool
}

// A gzipDecoder is pooled, like net/http's, because it holds over 40 KiB.
type gzipDecoder struct {
	input  bufio.Reader
	output gzip.Reader
}

var gzipDecoderPool = sync.Pool{New: func() any { return new(gzipDecoder) }}

// A sourceReader reads from the current source of its body.
type sourceReader struct{ body *gzipBody }

func (r sourceReader) Read(p []byte) (int, error) { return r.body.source.Read(p) }

func (b *gzipBody) Read(p []byte) (n int, err error) {
	switch {
	case b.isClosed.Load():
		return 0, http.ErrBodyReadAfterClose
	case b.err != nil:
		return 0, b.err
	case b.decoder == nil:
		b.decoder, _ = gzipDecoderPool.Get().(*gzipDecoder)
		b.decoder.input.Reset(sourceReader{b})
		b.err = b.decoder.output.Reset(&b.decoder.input)
	}
	if b.err == nil {
		n, b.err = b.decoder.output.Read(p)
	}
	if b.err != nil {
		b.decoder.input.Reset(nil)
		gzipDecoderPool.Put(b.decoder)
		b.decoder = nil
	}
	return n, b.err
}

func (b *gzipBody) Close() error {
	b.isClosed.Store(true)
	return b.closer.Close()
}

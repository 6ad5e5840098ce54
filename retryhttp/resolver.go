package retryhttp

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/retry/retry/internal/balancing"
)

// An Endpoint is one destination for the requests to a host.
type Endpoint struct {
	// URL has the scheme and host that replace the request's, such as
	// "https://10.0.0.7:8443", and nothing else. The Host header and TLS verification use
	// that host, unless the request sets its own Host header. "" keeps the request's.
	URL string
	// Addr is the host:port to dial, keeping the Host header and the TLS server name. ""
	// dials the URL's host. An Addr needs a Base that is an [*http.Transport], without
	// DialTLSContext for https. It is ignored for a request that goes through a proxy.
	Addr string
}

// A Resolver returns the endpoints for a request's URL. It is called for each attempt,
// concurrently, so it should cache. With no endpoints, the request is sent as it is. An
// error fails the attempt, and is retried as a dial error would be.
//
// A Transport keeps state for each scheme and host, and drops that of an endpoint which
// is no longer returned. So the result should not depend on the rest of the URL. Neither
// target nor a returned slice may be modified.
type Resolver func(ctx context.Context, target *url.URL) ([]Endpoint, error)

// NewStaticResolver returns a Resolver that maps one logical host to base URLs, such as
// "users" to "http://10.0.0.1:8080" and "http://10.0.0.2:8080". A request for any other
// host or port is sent as it is. A host without a port matches the scheme's default port.
//
// A base URL is http or https, with a host and no path, query or user info. If one is
// invalid, each request for host gets an error that names it.
func NewStaticResolver(host string, baseURLs ...string) Resolver {
	logical, err := url.Parse("//" + host)
	if err != nil || logical.Hostname() == "" || logical.Host != host {
		err := newResolverError("NewStaticResolver has invalid host %q: expected a host or host:port", balancing.RedactEndpoint(host))
		return func(context.Context, *url.URL) ([]Endpoint, error) { return nil, err }
	}
	endpoints := make([]Endpoint, len(baseURLs))
	var errs []error
	for i, baseURL := range baseURLs {
		_, err := parseBaseURL(baseURL)
		endpoints[i], errs = Endpoint{URL: baseURL}, append(errs, err)
	}
	if err = errors.Join(errs...); err != nil {
		endpoints = nil
	}
	return func(_ context.Context, target *url.URL) ([]Endpoint, error) {
		if !strings.EqualFold(target.Hostname(), logical.Hostname()) || getPort(target, target.Scheme) != getPort(logical, target.Scheme) {
			return nil, nil
		}
		return endpoints, err
	}
}

// getPort returns the port of u, or else the default port of scheme.
func getPort(u *url.URL, scheme string) string {
	switch {
	case u.Port() != "":
		return u.Port()
	case strings.EqualFold(scheme, "https"):
		return "443"
	default:
		return "80"
	}
}

// parseBaseURL parses the URL of an Endpoint.
func parseBaseURL(baseURL string) (*url.URL, error) {
	u, err := url.Parse(baseURL)
	var problem string
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		problem = "expected http://host[:port] or https://host[:port]"
	case !isValidPort(getPort(u, u.Scheme)):
		problem = "the port must be from 1 to 65535"
	case u.User != nil:
		problem = "it has user info, which belongs in the request"
	case u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		problem = "it has a path, a query or a fragment, which belongs in the request's URL"
	default:
		return u, nil
	}
	return nil, newResolverError("invalid endpoint URL %q: %s", balancing.RedactEndpoint(baseURL), problem)
}

func isValidPort(port string) bool {
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number != 0
}

// newResolverError returns an error in the configuration, which is not retried.
func newResolverError(format string, args ...any) error {
	return withErrorKind(fmt.Errorf("retryhttp: "+format, args...), errorLocal)
}

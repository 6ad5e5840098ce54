package balancer

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

const serviceName = "users.test"

var addresses = []string{"127.0.0.1", "127.0.0.2", "127.0.0.3"}

// A service has a server on the same port of each address.
type service struct {
	port     string
	roots    *x509.CertPool
	replicas []*replica
	writes   sync.Map // the body of each POST that a server has applied
}

type replica struct {
	address                     string
	certificate                 tls.Certificate
	server                      *http.Server
	requestCount, openConnCount atomic.Int64
}

// startService starts the servers. Each has a certificate only for its entry of names.
func startService(t *testing.T, names ...string) *service {
	s := &service{port: "0", roots: x509.NewCertPool()}
	for i, address := range addresses {
		r := &replica{address: address, certificate: newCertificate(t, names[i])}
		s.roots.AddCert(r.certificate.Leaf)
		s.replicas = append(s.replicas, r)
		s.startReplica(t, r)
	}
	return s
}

func newCertificate(t *testing.T, name string) tls.Certificate {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, publicKey, privateKey)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: privateKey, Leaf: leaf}
}

func (s *service) startReplica(t *testing.T, r *replica) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", net.JoinHostPort(r.address, s.port))
	if err != nil && strings.Contains(err.Error(), "assign requested address") {
		t.Skip("this system has only one loopback address:", err)
	}
	require.NoError(t, err)
	if s.port == "0" {
		_, s.port, _ = net.SplitHostPort(listener.Addr().String())
	}
	server := &http.Server{
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{r.certificate}},
		ErrorLog:  slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			r.requestCount.Add(1)
			if body, err := io.ReadAll(req.Body); err == nil && req.Method == http.MethodPost {
				_, isDuplicate := s.writes.Swap(string(body), true)
				assert.False(t, isDuplicate, "write %s was applied twice", body)
			}
			_, _ = fmt.Fprint(w, req.Proto, " ", req.Host, " ", req.TLS.ServerName)
			if req.URL.Path == "/stream" {
				_ = http.NewResponseController(w).Flush()
				<-req.Context().Done()
			}
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			r.openConnCount.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
		},
	}
	r.server = server
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
}

// newTransport returns a Transport that resolves every name to the service's addresses.
func (s *service) newTransport(t *testing.T, protocol string) *retryhttp.Transport {
	base := &http.Transport{TLSClientConfig: new(tls.Config)}
	if protocol == "HTTP/2.0" {
		// HTTP/2 is on only implicitly, which a copy with its own dialer must preserve.
		base = new(http.Transport)
		base.CloseIdleConnections() // initializes TLSClientConfig
	}
	base.TLSClientConfig.RootCAs = s.roots
	lookupHost := func(context.Context, string) ([]string, error) { return addresses, nil }
	transport := &retryhttp.Transport{Base: base, Resolver: retryhttp.NewDNSResolver(lookupHost)}
	t.Cleanup(transport.CloseIdleConnections)
	return transport
}

func (s *service) getHost() string { return net.JoinHostPort(serviceName, s.port) }

func (s *service) sendRequest(transport http.RoundTripper, method, path string) (*http.Response, error) {
	var body io.Reader
	if method == http.MethodPost {
		body = strings.NewReader(rand.Text())
	}
	req, err := http.NewRequestWithContext(context.Background(), method, "https://"+s.getHost()+path, body)
	if err != nil {
		return nil, err
	}
	return (&http.Client{Transport: transport}).Do(req)
}

func (s *service) fetchText(transport http.RoundTripper, method string) (string, error) {
	resp, err := s.sendRequest(transport, method, "/")
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return string(text), err
}

func runForEachProtocol(t *testing.T, test func(t *testing.T, protocol string)) {
	t.Parallel()
	for _, protocol := range []string{"HTTP/1.1", "HTTP/2.0"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			test(t, protocol)
		})
	}
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 30*time.Second, 5*time.Millisecond, description)
}

func TestDNSResolver_ServerStopsAndRestarts(t *testing.T) {
	runForEachProtocol(t, func(t *testing.T, protocol string) {
		s := startService(t, serviceName, serviceName, serviceName)
		transport := s.newTransport(t, protocol)
		var unknownCount atomic.Int64
		ctx, stopCallers := context.WithCancel(t.Context())
		var callers sync.WaitGroup
		defer callers.Wait()
		defer stopCallers()
		for _, method := range []string{http.MethodGet, http.MethodGet, http.MethodPost, http.MethodPost} {
			callers.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
					text, err := s.fetchText(transport, method)
					if err != nil && method == http.MethodPost {
						unknownCount.Add(1) // it was in flight when the server stopped
					} else if assert.NoError(t, err) {
						assert.Equal(t, protocol+" "+s.getHost()+" "+serviceName, text)
					}
				}
			})
		}

		for _, r := range s.replicas {
			waitUntil(t, r.address+" gets requests", func() bool { return r.requestCount.Load() > 20 })
		}
		stopped := s.replicas[1]
		getStats := func() retry.EndpointStats[retryhttp.Endpoint] {
			return transport.EndpointStats()["https://"+s.getHost()][1]
		}
		require.NoError(t, stopped.server.Close())
		waitUntil(t, "the stopped server is ejected", func() bool { return getStats().Ejected })

		requestCount := stopped.requestCount.Load()
		s.startReplica(t, stopped)
		waitUntil(t, "the restarted server gets requests", func() bool { return stopped.requestCount.Load() > requestCount+10 })
		assert.False(t, getStats().Ejected)
		assert.LessOrEqual(t, unknownCount.Load(), int64(4))
	})
}

func TestDNSResolver_CertificateForAnotherName(t *testing.T) {
	runForEachProtocol(t, func(t *testing.T, protocol string) {
		s := startService(t, "other.test", serviceName, "other.test")
		transport := s.newTransport(t, protocol)
		transport.Policy.Schedule, transport.DisableBudget = retry.Constant(time.Millisecond).Limit(2), true
		for range 10 {
			_, err := s.fetchText(transport, http.MethodPost)
			require.NoError(t, err)
		}
		assert.EqualValues(t, 10, s.replicas[1].requestCount.Load())
	})
}

func TestResolver_RemovedAddressClosesConnectionAfterStream(t *testing.T) {
	runForEachProtocol(t, func(t *testing.T, protocol string) {
		s := startService(t, serviceName, serviceName, serviceName)
		transport, address := s.newTransport(t, protocol), addresses[0]
		transport.Resolver = func(context.Context, *url.URL) ([]retryhttp.Endpoint, error) {
			return []retryhttp.Endpoint{{Addr: net.JoinHostPort(address, s.port)}}, nil
		}
		stream, err := s.sendRequest(transport, http.MethodGet, "/stream")
		require.NoError(t, err)

		address = addresses[1]
		_, err = s.fetchText(transport, http.MethodGet)
		require.NoError(t, err)
		assert.EqualValues(t, 1, s.replicas[1].requestCount.Load())
		assert.EqualValues(t, 1, s.replicas[0].openConnCount.Load())

		require.NoError(t, stream.Body.Close())
		waitUntil(t, "the connection is closed", func() bool { return s.replicas[0].openConnCount.Load() == 0 })
	})
}

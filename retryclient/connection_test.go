package retryclient_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/retryclient"
)

func TestClassifyConnection_ErrorAndMessageAgree(t *testing.T) {
	newAlert := func(code tls.AlertError) error { return &net.OpError{Op: "remote error", Err: code} }
	for kind, errs := range map[retryclient.ErrorKind][]error{
		retryclient.Transient: {
			io.EOF, newAlert(80), newAlert(20), &net.DNSError{Err: "server misbehaving", Name: "api.test"},
			&net.OpError{Op: "socks connect", Err: errors.New("unknown error host unreachable")},
		},
		retryclient.Persistent: {
			newAlert(40), newAlert(116), &net.DNSError{Err: "no such host", Name: "api.test", IsNotFound: true},
			&tls.CertificateVerificationError{Err: x509.UnknownAuthorityError{}}, new(tls.ECHRejectionError),
			tls.RecordHeaderError{Msg: "first record does not look like a TLS handshake"},
			&net.OpError{Op: "socks connect", Err: errors.New("username/password authentication failed")},
		},
		retryclient.InvalidAddress: {&net.AddrError{Err: "missing port in address", Addr: "api.test"}},
	} {
		for _, err := range errs {
			wrapped := fmt.Errorf("dialing: %w", &net.OpError{Op: "proxyconnect", Err: err})
			assert.Equal(t, kind, retryclient.ClassifyConnectionError(wrapped), err)
			assert.Equal(t, kind, retryclient.ClassifyConnectionMessage(wrapped.Error()), err)
		}
	}
	assert.Equal(t, retryclient.InvalidAddress, retryclient.ClassifyConnectionError(&net.DNSError{Name: "a b", IsNotFound: true}))
}

package retryhttp_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// A balancedServer is a TCP load balancer. Connections that it accepted before
// failAcceptedConnections reach a backend that returns 503.
type balancedServer struct {
	*testServer
	failingAddrs sync.Map
	failureCount atomic.Int32
}

func newBalancedServer(t *testing.T, protocol string, poolSize int) *balancedServer {
	t.Helper()
	b := new(balancedServer)
	b.testServer = newTestServer(t, protocol, func(n int, w http.ResponseWriter, r *http.Request) {
		time.Sleep(time.Millisecond)
		status := 200
		if _, isFailing := b.failingAddrs.Load(r.RemoteAddr); isFailing {
			b.failureCount.Add(1)
			status = 503
		}
		respondWith(status)(n, w, r)
	})
	b.getBase().MaxIdleConnsPerHost = poolSize
	var requests sync.WaitGroup
	for range poolSize {
		requests.Go(func() { assert.NoError(t, b.sendGet().err) })
	}
	requests.Wait()
	b.failAcceptedConnections()
	return b
}

func (b *balancedServer) failAcceptedConnections() {
	for addr := range b.usedConnAddrs.Range {
		b.failingAddrs.Store(addr, true)
	}
}

func TestConnection_IsReplacedAfterTwoServerErrors(t *testing.T) {
	text := strings.Repeat("x", 100<<10)
	for _, protocol := range protocols {
		for _, poolSize := range []int{1, 12} {
			for method, body := range map[string]string{"GET": "", "PUT": text} {
				runInBubble(t, fmt.Sprintf("%s/%d connections/%s", protocol, poolSize, method), func(t *testing.T) {
					b := newBalancedServer(t, protocol, poolSize)
					requireResult(t, result{200, "echo:" + body, nil}, b.send(b.newRequest(method, strings.NewReader(body))))
					assert.LessOrEqual(t, b.failureCount.Load(), int32(2))
				})
			}
		}
	}
}

func TestConnection_IsReplacedWithoutRetries(t *testing.T) {
	for _, protocol := range protocols {
		runInBubble(t, protocol, func(t *testing.T) {
			b := newBalancedServer(t, protocol, 3)
			for _, expected := range []int{503, 503, 200, 200} {
				assert.Equal(t, result{expected, "echo:order", nil}, b.send(b.newRequest("POST", strings.NewReader("order"))))
			}
			assert.EqualValues(t, 3+4, b.requestCount.Load())
		})
	}
}

func TestConnection_ReplacementIsRateLimited(t *testing.T) {
	forEachProtocol(t, "every connection fails", respondWith(503), func(t *testing.T, s *testServer) {
		s.Policy.Schedule = retry.Steps()
		for range 200 {
			require.Equal(t, 503, s.sendGet().status)
			time.Sleep(50 * time.Millisecond)
		}
		assert.LessOrEqual(t, s.usedConnCount.Load(), int32(1+4+2))
	})
}

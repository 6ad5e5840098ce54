package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/overload"
)

// haproxyConfig queues the requests that exceed maxconn. It accepts connections on an
// inherited socket, so it needs no free port and no wait for it to start.
const haproxyConfig = `
global
	maxconn 2000
	nbthread 1
listen pool
	mode http
	bind fd@3
	timeout connect 5s
	timeout client 30s
	timeout server 30s
	timeout queue 30s
	server backend %s maxconn 10
`

// printHAProxy runs one client at a time, each for about 15s and at most 2 minutes.
func printHAProxy(t *testing.T) {
	t.Helper()
	s := overload.Scenario{Name: "200 workers, maxconn 10, 50ms, timeout 500ms", CallCount: 3000, WorkerCount: 200, AttemptTimeout: 500 * time.Millisecond}
	var results []overload.Result
	for _, client := range overload.Clients {
		results = append(results, runAtHAProxy(t, s, client))
	}
	printHeader("haproxy, at least 15s")
	printRow(s.Name, results)
}

func runAtHAProxy(t *testing.T, s overload.Scenario, client overload.Client) overload.Result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(50 * time.Millisecond) }))
	defer backend.Close()
	address, stop, err := startHAProxy(ctx, t.TempDir(), backend.Listener.Addr())
	if err != nil {
		t.Fatal("cannot start haproxy: ", err)
	}
	defer stop()
	base := &http.Transport{MaxIdleConnsPerHost: s.WorkerCount}
	defer base.CloseIdleConnections()
	return s.RunAt(ctx, base, "http://"+address+"/", client, *firstSeed)
}

func startHAProxy(ctx context.Context, directory string, backend net.Addr) (address string, stop func(), err error) {
	configPath := filepath.Join(directory, "haproxy.cfg")
	if err := os.WriteFile(configPath, fmt.Appendf(nil, haproxyConfig, backend), 0o600); err != nil {
		return "", nil, err
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return "", nil, err
	}
	defer func() { _ = listener.Close() }()
	socket, err := listener.File()
	if err != nil {
		return "", nil, err
	}
	defer socket.Close()

	haproxy := exec.CommandContext(ctx, "haproxy", "-db", "-f", configPath)
	haproxy.ExtraFiles, haproxy.Stderr = []*os.File{socket}, os.Stderr
	stop = func() {
		_ = haproxy.Process.Kill()
		_ = haproxy.Wait()
	}
	return listener.Addr().String(), stop, haproxy.Start()
}

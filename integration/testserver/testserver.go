// Package testserver runs real Redis, memcached and nginx servers on loopback, for
// tests and benchmarks.
package testserver

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A Server is a process that ends with the test that started it.
type Server struct {
	Addr string

	tb      testing.TB
	command []string
	cmd     *exec.Cmd
}

// Redis starts redis-server, with nothing saved to disk.
func Redis(tb testing.TB, args ...string) *Server {
	tb.Helper()
	port := FreePort(tb)
	return startServer(tb, port, append([]string{"redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tb.TempDir()}, args...))
}

// Memcached starts memcached.
func Memcached(tb testing.TB, args ...string) *Server {
	tb.Helper()
	port := FreePort(tb)
	// It refuses to run as root without -u, which it otherwise ignores.
	return startServer(tb, port, append([]string{"memcached", "-l", "127.0.0.1", "-p", port, "-U", "0", "-u", "nobody"}, args...))
}

// nginxConfig runs one process that keeps its files in its prefix directory.
const nginxConfig = `daemon off; master_process off; pid nginx.pid; events {}
http {
	access_log off;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	server { listen 127.0.0.1:%s; %s }
}`

// Nginx starts nginx with one server block, which has these directives.
func Nginx(tb testing.TB, directives string) *Server {
	tb.Helper()
	port, directory := FreePort(tb), tb.TempDir()
	path := filepath.Join(directory, "nginx.conf")
	if err := os.WriteFile(path, fmt.Appendf(nil, nginxConfig, port, directives), 0o600); err != nil {
		tb.Fatal(err)
	}
	return startServer(tb, port, []string{"nginx", "-p", directory, "-c", path, "-e", "stderr"})
}

// FreePort returns a loopback port that nothing listens on.
func FreePort(tb testing.TB) string {
	tb.Helper()
	// A process that another test forks would keep the listener open until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	l, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	defer l.Close()
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}

func startServer(tb testing.TB, port string, command []string) *Server {
	tb.Helper()
	if _, err := exec.LookPath(command[0]); err != nil {
		stop := tb.Skipf
		if os.Getenv("CI") == "true" {
			stop = tb.Fatalf
		}
		stop("%s is not on the PATH; on Debian, run: apt-get install %[1]s", command[0])
	}
	s := &Server{Addr: "127.0.0.1:" + port, tb: tb, command: command}
	tb.Cleanup(s.Kill)
	s.Restart()
	return s
}

// Restart starts the server with no data on the same port, and waits until it listens.
func (s *Server) Restart() {
	s.tb.Helper()
	s.Kill()
	var output strings.Builder
	s.cmd = exec.CommandContext(context.Background(), s.command[0], s.command[1:]...)
	s.cmd.Stdout, s.cmd.Stderr = &output, &output
	if err := s.cmd.Start(); err != nil {
		s.tb.Fatal(err)
	}
	for range 2000 {
		if conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", s.Addr); err == nil {
			_ = conn.Close()
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
	s.Kill()
	s.tb.Fatalf("%s did not start: %s", s.command[0], &output)
}

// Signal sends a signal to the server.
func (s *Server) Signal(signal os.Signal) {
	s.tb.Helper()
	if err := s.cmd.Process.Signal(signal); err != nil {
		s.tb.Fatal(err)
	}
}

// Kill sends SIGKILL to the server, and waits for it to exit.
func (s *Server) Kill() {
	if s.cmd != nil && s.cmd.Process != nil {
		_ = s.cmd.Process.Kill()
		_ = s.cmd.Wait()
	}
	s.cmd = nil
}

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// configuration runs nginx as one process that keeps all its files in its own
// directory. The zone's key is the port, so each cell has a limit of its own.
const configuration = `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events { worker_connections 8192; }
http {
	access_log off;
	client_body_temp_path temp;
	proxy_temp_path temp;
	fastcgi_temp_path temp;
	uwsgi_temp_path temp;
	scgi_temp_path temp;
	limit_req_zone $server_port zone=cells:1m rate=20r/s;
%s}
`

// server is the cell's block. It serves empty_gif because "return" would respond
// before the limit is applied.
func (c *cell) server() string {
	burst := ""
	if c.burst > 0 {
		burst = fmt.Sprintf(" burst=%d nodelay", c.burst)
	}
	return fmt.Sprintf("\tserver { listen %s; limit_req zone=cells%s; limit_req_status %d; location / { empty_gif; } }\n",
		c.address, burst, c.status)
}

func (c *cell) setting() string { return fmt.Sprintf("burst %d, %d", c.burst, c.status) }

// startNginx gives each cell an address, and returns once nginx is listening.
func startNginx(ctx context.Context, cells []*cell) (stop func(), err error) {
	if err := assignAddresses(ctx, cells); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "retry-nginx")
	if err != nil {
		return nil, err
	}
	nginx, err := launch(ctx, dir, cells)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	stop = func() {
		_ = nginx.Process.Kill()
		_ = nginx.Wait()
		os.RemoveAll(dir)
	}
	if err := awaitListening(ctx, cells[len(cells)-1].address); err != nil {
		stop()
		return nil, fmt.Errorf("nginx didn't start: %w", err)
	}
	return stop, nil
}

// assignAddresses finds free ports. It holds each until it has them all, so that they differ.
func assignAddresses(ctx context.Context, cells []*cell) error {
	for _, c := range cells {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		defer listener.Close()
		c.address = listener.Addr().String()
	}
	return nil
}

func launch(ctx context.Context, dir string, cells []*cell) (*exec.Cmd, error) {
	var servers strings.Builder
	for _, c := range cells {
		servers.WriteString(c.server())
	}
	path := filepath.Join(dir, "nginx.conf")
	if err := os.WriteFile(path, fmt.Appendf(nil, configuration, servers.String()), 0o600); err != nil {
		return nil, err
	}
	nginx := exec.CommandContext(ctx, "nginx", "-p", dir, "-c", path, "-e", "stderr")
	nginx.Stderr = os.Stderr
	return nginx, nginx.Start()
}

func awaitListening(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err == nil {
			return conn.Close()
		}
		if ctx.Err() != nil {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}

//go:build integration && unix

package postgres

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/integration/testserver"
)

// The signals that stop PostgreSQL.
const (
	smartShutdown     = syscall.SIGTERM // refuses new sessions, and waits for the others
	fastShutdown      = syscall.SIGINT  // ends each session with 57P01
	immediateShutdown = syscall.SIGQUIT // drops each connection
)

// A postgresServer is a server on loopback that ends with the test.
type postgresServer struct {
	bin, dir, port string
	owner          *syscall.Credential
	process        *exec.Cmd
}

func startPostgres(t *testing.T) *postgresServer {
	t.Helper()
	initdbPaths, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(initdbPaths) == 0 {
		stop := t.Skip
		if os.Getenv("CI") == "true" {
			stop = t.Fatal
		}
		stop("PostgreSQL is not installed; on Debian, run: apt-get install postgresql")
	}
	dir, err := os.MkdirTemp("", "postgres") // another user can't enter t.TempDir
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	p := &postgresServer{bin: filepath.Dir(initdbPaths[0]), dir: dir, port: testserver.FreePort(t)}
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		p.owner = lookUpCredential(t, "nobody")
		require.NoError(t, os.Chown(dir, int(p.owner.Uid), int(p.owner.Gid)))
	}
	output, err := p.newCommand("initdb", "--username=test", "--auth=trust", "--no-sync", "--no-locale").CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Cleanup(func() { p.stop(t, immediateShutdown) })
	p.start(t)
	return p
}

func lookUpCredential(t *testing.T, name string) *syscall.Credential {
	t.Helper()
	u, err := user.Lookup(name)
	require.NoError(t, err)
	uid, err := strconv.ParseUint(u.Uid, 10, 32)
	require.NoError(t, err)
	gid, err := strconv.ParseUint(u.Gid, 10, 32)
	require.NoError(t, err)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}

func (p *postgresServer) newCommand(name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), filepath.Join(p.bin, name), append([]string{"-D", p.dir}, args...)...)
	cmd.Dir = p.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.owner}
	return cmd
}

func (p *postgresServer) getURL(database string) string {
	return fmt.Sprintf("postgres://test@127.0.0.1:%s/%s?sslmode=disable", p.port, database)
}

// start returns once the server accepts queries.
func (p *postgresServer) start(t *testing.T) {
	t.Helper()
	p.process = p.newCommand("postgres", "-h", "127.0.0.1", "-p", p.port, "-k", "", "-F", "-c", "deadlock_timeout=20ms")
	require.NoError(t, p.process.Start())
	require.Eventually(t, func() bool {
		conn, err := pgx.Connect(t.Context(), p.getURL("postgres"))
		return err == nil && conn.Close(t.Context()) == nil
	}, time.Minute, 20*time.Millisecond)
}

func (p *postgresServer) stop(t *testing.T, signal syscall.Signal) {
	t.Helper()
	if p.process == nil || p.process.Process == nil {
		return
	}
	require.NoError(t, p.process.Process.Signal(signal))
	require.NoError(t, p.process.Wait())
	p.process = nil
}

func (p *postgresServer) newPool(t *testing.T, database string) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(t.Context(), p.getURL(database)+"&pool_max_conns=8")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

//go:build integration && unix

package stores

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
)

// settings configure an instance: a child process that runs this test binary.
// The environment variable, commands and output lines match those of firstRelease.
type settings struct {
	Kind, Addr, Name string
	Trip             retry.Trip
	Cooldown         time.Duration
	Mode             retry.Mode `json:",omitzero"`

	program string // in place of this one
}

const probes, probeTimeout = 2, 3 * time.Second

func (s settings) newBreaker() *retry.Breaker {
	return &retry.Breaker{
		Name: s.Name, Trip: s.Trip, Cooldown: retry.Constant(s.Cooldown), Probes: probes, ProbeTimeout: probeTimeout,
		Store: openStore(s.Kind, s.Addr),
	}
}

func TestMain(m *testing.M) {
	text := os.Getenv("RETRY_MEMBER")
	if text == "" {
		m.Run()
		return
	}
	var s settings
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		log.Fatal(err)
	}
	b := s.newBreaker()
	b.SetMode(s.Mode)
	serveCommands(b)
}

var errService = errors.New("the service failed")

// serveCommands executes the commands on standard input, and reports on standard output.
func serveCommands(b *retry.Breaker) {
	ctx := context.Background()
	b.OnEvent = func(_ context.Context, e retry.Event) {
		switch e.Kind {
		case retry.StoreFailed:
			fmt.Println("store failed")
		case retry.StateChanged:
			fmt.Println(e.To)
		default:
		}
	}
	fail := b.Guard(func(context.Context) error { return errService })
	var service service
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); fmt.Println("did", commands.Text()) {
		switch commands.Text() {
		case "fail once":
			fmt.Println(fail(ctx))
		case "fail until open":
			for !errors.Is(fail(ctx), retry.ErrOpen) {
				time.Sleep(time.Microsecond)
			}
		case "fail 400 times":
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() {
					for range 50 {
						_ = b.Guard(func(context.Context) error { time.Sleep(5 * time.Millisecond); return errService })(ctx)
						_ = b.Sync(ctx) // far more often than usual, for the contention
					}
				})
			}
			wg.Wait()
		case "sync":
			if err := retry.Run(ctx, retry.Constant(50*time.Millisecond).Limit(200), b.Sync); err != nil {
				fmt.Println(err)
			}
		case "keep busy":
			go callContinuously(ctx, b, &service)
		case "lose the service":
			service.isDown.Store(true)
		case "find the service":
			service.isDown.Store(false)
		case "hang probes":
			service.isHanging.Store(true)
		case "answer probes":
			service.isHanging.Store(false)
		}
	}
}

// A service is what a busy instance calls.
type service struct{ isDown, isHanging atomic.Bool }

func callContinuously(ctx context.Context, b *retry.Breaker, s *service) {
	var rejected bool
	reportBusy := sync.OnceFunc(func() { fmt.Println("busy") })
	for range time.Tick(10 * time.Millisecond) {
		err := b.Guard(func(context.Context) error {
			if rejected && s.isHanging.Load() {
				fmt.Println("probing")
				time.Sleep(time.Hour)
			}
			if s.isDown.Load() {
				return errService
			}
			return nil
		})(ctx)
		reportBusy()
		open := errors.Is(err, retry.ErrOpen)
		if err != nil && !open && !errors.Is(err, errService) {
			fmt.Println("a call failed")
		} else if open && !rejected {
			rejected = true
			fmt.Println("rejecting")
		}
	}
}

type instance struct {
	t        *testing.T
	cmd      *exec.Cmd
	commands io.WriteCloser
	exited   chan struct{}

	mu    sync.Mutex
	lines []string
}

func (s settings) startInstances(t *testing.T, size int) (instances []*instance) {
	t.Helper()
	text, err := json.Marshal(s)
	require.NoError(t, err)
	for range size {
		m := &instance{t: t, cmd: exec.CommandContext(t.Context(), cmp.Or(s.program, os.Args[0])), exited: make(chan struct{})}
		m.cmd.Env = append(os.Environ(), "RETRY_MEMBER="+string(text), "GORACE=atexit_sleep_ms=0 halt_on_error=1")
		m.commands, err = m.cmd.StdinPipe()
		require.NoError(t, err)
		out, err := m.cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, m.cmd.Start())
		go m.readOutput(out)
		t.Cleanup(func() { <-m.exited })
		instances = append(instances, m)
	}
	return instances
}

// startBusyInstances starts instances, and waits until each has had a call succeed.
func (s settings) startBusyInstances(t *testing.T, size int) []*instance {
	t.Helper()
	instances := s.startInstances(t, size)
	sendCommand(t, instances, "sync")
	sendCommand(t, instances, "keep busy")
	waitForLine(t, instances, "busy", time.Minute)
	return instances
}

// isOneShotAdmitted runs a program that makes one call, and reports whether the
// breaker admitted it. The call fails.
func (s settings) isOneShotAdmitted(t *testing.T) bool {
	t.Helper()
	program := s.startInstances(t, 1)
	for _, command := range []string{"sync", "fail once", "sync"} { // a loaded machine may need more than 100ms
		sendCommand(t, program, command)
	}
	program[0].exit()
	return countLines(program, errService.Error()) == 1
}

func (m *instance) readOutput(out io.Reader) {
	defer close(m.exited)
	for lines := bufio.NewScanner(out); lines.Scan(); {
		m.mu.Lock()
		m.lines = append(m.lines, lines.Text())
		m.mu.Unlock()
	}
	_ = m.cmd.Wait()
}

func (m *instance) countLines(line string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(m.lines), func(l string) bool { return l != line }))
}

func (m *instance) exit() {
	require.NoError(m.t, m.commands.Close())
	<-m.exited
	require.True(m.t, m.cmd.ProcessState.Success())
}

// sendCommand sends command to every instance, and waits until each has executed it.
func sendCommand(t *testing.T, instances []*instance, command string) {
	t.Helper()
	before := countLines(instances, "did "+command)
	for _, m := range instances {
		_, err := fmt.Fprintln(m.commands, command)
		require.NoError(t, err)
	}
	require.Eventually(t, func() bool { return countLines(instances, "did "+command) == before+len(instances) }, time.Minute, 5*time.Millisecond, command)
}

func countLines(instances []*instance, line string) (count int) {
	for _, m := range instances {
		count += m.countLines(line)
	}
	return count
}

func waitForLine(t *testing.T, instances []*instance, line string, timeout time.Duration) {
	t.Helper()
	lacksLine := func(m *instance) bool { return m.countLines(line) == 0 }
	require.Eventually(t, func() bool { return !slices.ContainsFunc(instances, lacksLine) }, timeout, 5*time.Millisecond, "not every instance printed %q", line)
}

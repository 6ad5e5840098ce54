// Package speed times each interface of retry beside its peers, each used in
// its fastest documented way, and beside the floor: the least work that the job
// needs, with no library.
package speed

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
)

// A Row is one job. Its first contender is ours.
type Row struct {
	Name       string
	Contenders []Contender

	goroutines int // for each core; 0 is serial
}

// A Contender is one way to do a job.
type Contender struct {
	Name string
	job  job
}

// Bench times c at this row's job.
func (r Row) Bench(c Contender) func(*testing.B) {
	return func(b *testing.B) {
		work := c.job(b)
		b.ReportAllocs()
		b.ResetTimer()
		// RunParallel's counters can share a cache line with a contender's closure.
		goroutines := max(r.goroutines*runtime.GOMAXPROCS(0), 1)
		var wg sync.WaitGroup
		for i := range goroutines {
			wg.Go(func() {
				for range (b.N + i) / goroutines {
					work()
				}
			})
		}
		wg.Wait()
	}
}

// Floor is the name of the contender that uses no library.
const Floor = "floor"

// Rows returns all the jobs.
func Rows() []Row {
	return slices.Concat(doRows(), opsRows(), scheduleRows(), breakerRows(), httpRows(), grpcRows(), storeRows(), settingsRows())
}

func row(name string, contenders ...Contender) Row { return Row{Name: name, Contenders: contenders} }

// withParallel follows each row with the same on every core at once.
func withParallel(serial ...Row) (rows []Row) {
	for _, r := range serial {
		rows = append(rows, r, Row{r.Name + ", parallel", r.Contenders, 1})
	}
	return rows
}

// Functions that make a contender's closures are marked noinline. The compiler
// inlines nothing into a closure that it has copied, which would slow that
// contender in a way that its users don't see.

// A job is set up once for a run, and returns the work to repeat. Every
// contender pays for the one indirect call, the floor too.
type job = func(*testing.B) func()

func newOurContender(j job) Contender { return newContender("retry", j) }

func newContender(name string, j job) Contender { return Contender{name, j} }

// newPlainJob returns a job that needs no setup.
func newPlainJob(work func()) job { return func(*testing.B) func() { return work } }

var (
	ctx     = context.Background()
	errFail = errors.New("failed")
	epoch   = time.Now() // for the floors that read the clock

	// These are variables so that no contender gets them inlined.
	succeed      = func(context.Context) (int, error) { return 1, nil }
	succeedPlain = func() (int, error) { return 1, nil }
	succeedError = func() error { return nil }
	succeedRun   = func(context.Context) error { return nil }
)

// failingOp fails n times with err, succeeds once, and starts over.
type failingOp struct {
	n, calls int
	err      error
}

func (f *failingOp) run() error {
	f.calls++
	if f.calls > f.n {
		f.calls = 0
		return nil
	}
	return f.err
}

func (f *failingOp) get() (int, error)               { return 1, f.run() }
func (f *failingOp) op(context.Context) (int, error) { return 1, f.run() }

// must stops a benchmark whose contender doesn't do the job.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func mustSucceed[T any](_ T, err error) { must(err) }

func mustFail[T any](_ T, err error) {
	if err == nil {
		panic("the call should have failed")
	}
}

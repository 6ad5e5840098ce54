package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

// Retry a call to a typed result.
func ExampleDo() {
	calls := 0
	fetchName := func(context.Context) (string, error) {
		calls++
		if calls < 3 {
			return "", errors.New("connection reset")
		}
		return "Ada", nil
	}

	s := retry.Exponential(2).From(time.Millisecond).Cap(5 * time.Second).Jitter(0.2).Limit(10)
	name, err := retry.Do(context.Background(), s, fetchName)
	fmt.Println(name, err)
	// Output: Ada <nil>
}

// Look at a schedule, or sleep your own way.
func ExampleSchedule_Delays() {
	for n, delay := range retry.Exponential(2).Cap(500 * time.Millisecond).Limit(4).Delays() {
		fmt.Println(n, delay)
	}
	// Output:
	// 1 100ms
	// 2 200ms
	// 3 400ms
	// 4 500ms
}

// Write the loop yourself, and let the schedule do the sleeping.
func ExampleSchedule_Attempts() {
	var err error
	for attempt, waited := range retry.Linear(time.Millisecond).Limit(2).Attempts(context.Background()) {
		fmt.Println("attempt", attempt, "after", waited)
		if _, err = io.ReadFull(io.MultiReader(), make([]byte, 1)); err == nil {
			break
		}
	}
	fmt.Println(err)
	// Output:
	// attempt 1 after 0s
	// attempt 2 after 1ms
	// attempt 3 after 2ms
	// EOF
}

// Declare a policy once, and use it for every call to a service.
func ExamplePolicy() {
	storage := retry.Policy{
		Name:       "storage",
		Schedule:   retry.Constant(time.Millisecond).Limit(2),
		If:         func(err error) bool { return !errors.Is(err, fs.ErrNotExist) },
		MaxElapsed: time.Minute,
		Breaker:    &retry.Breaker{Name: "storage"},
	}
	for _, failure := range []error{fs.ErrNotExist, io.ErrUnexpectedEOF} {
		fmt.Println(retry.Run(context.Background(), storage, func(context.Context) error { return failure }))
	}
	// Output:
	// file does not exist
	// retry: "storage" gave up after 3 attempts (retry limit reached): unexpected EOF
}

// A reconnect loop, whose backoff starts again after a connection that worked.
func ExampleProgress() {
	messages := []int{0, 0, 12, 0, 0} // that each connection delivers
	policy := retry.Policy{
		Schedule: retry.Exponential(2).From(time.Millisecond).Limit(3),
		OnEvent: func(_ context.Context, e retry.Event) {
			if e.Kind == retry.RetryStarted {
				fmt.Println("reconnecting after", e.Delay)
			}
		},
	}
	_ = retry.Run(context.Background(), policy, func(context.Context) error {
		if len(messages) == 0 {
			return nil
		}
		received := messages[0]
		messages = messages[1:]
		if received > 0 {
			return retry.Progress(io.ErrUnexpectedEOF)
		}
		return io.ErrUnexpectedEOF
	})
	// Output:
	// reconnecting after 1ms
	// reconnecting after 2ms
	// reconnecting after 1ms
	// reconnecting after 2ms
	// reconnecting after 4ms
}

// Wait for a job to finish.
func ExamplePoll() {
	percent := 0
	getProgress := func(context.Context) (int, error) { percent += 25; return percent, nil }

	fmt.Println(retry.Poll(context.Background(), retry.Constant(time.Millisecond), getProgress, func(p int) bool { return p == 100 }))
	// Output: 100 <nil>
}

// A job queue keeps its own count, and asks when to run a failed job again.
func ExamplePolicy_Next() {
	policy := retry.Policy{Schedule: retry.Steps(time.Minute, time.Hour)}
	for attempt := 1; ; attempt++ {
		delay, shouldRetry := policy.Next(attempt, errors.New("mailbox full"))
		if !shouldRetry {
			fmt.Println("to the dead-letter queue")
			break
		}
		fmt.Println("run again in", delay)
	}
	// Output:
	// run again in 1m0s
	// run again in 1h0m0s
	// to the dead-letter queue
}

// A supervisor restarts a worker, more slowly the more often it exits.
func ExamplePacer() {
	pacer := retry.Pacer{Schedule: retry.Exponential(2).From(time.Millisecond).Limit(2)}
	for pacer.Wait(context.Background()) == nil {
		fmt.Println("start", pacer.Count())
	}
	// Output:
	// start 1
	// start 2
	// start 3
}

// A budget is shared by every call to one service. Here the service is down. Without
// the budget, these 100 calls would make 500 attempts.
func ExampleBudget() {
	var attempts atomic.Int32
	callService := func(context.Context) error {
		attempts.Add(1)
		return errors.New("connection refused")
	}

	users := retry.Policy{
		Schedule:   retry.Constant(time.Millisecond).Limit(4),
		MaxElapsed: 200 * time.Millisecond, // also limits the wait for a token
		Budget:     new(retry.Budget),
	}
	var callers sync.WaitGroup
	for range 100 {
		callers.Go(func() { _ = retry.Run(context.Background(), users, callService) })
	}
	callers.Wait()

	fmt.Println("fewer than 200 attempts:", attempts.Load() < 200)
	// Output: fewer than 200 attempts: true
}

func ExampleParseSchedule() {
	fmt.Println(retry.ParseSchedule("exponential(2).cap(5s).limit(10)"))
	_, err := retry.ParseSchedule("Exponential(2).Cap(5)")
	fmt.Println(err)
	// Output:
	// Exponential(2).Cap(5s).Limit(10) <nil>
	// retry: bad schedule at column 20: Cap needs a duration with a unit, such as 500ms or 1m30s, not "5"
}

func ExampleThrottle() {
	// The API rejects the third call. A rejection is an error with a Retry-After delay, even of 0.
	var calls atomic.Int32
	callAPI := func(context.Context) error {
		if calls.Add(1) == 3 {
			return retry.After(0, errors.New("too many requests"))
		}
		return nil
	}

	// All the workers share one Throttle.
	policy := retry.Policy{Throttle: new(retry.Throttle)}
	var workers sync.WaitGroup
	for range 5 {
		workers.Go(func() {
			if err := retry.Run(context.Background(), policy, callAPI); err != nil {
				fmt.Println(err)
			}
		})
	}
	workers.Wait()

	_, limiting := policy.Throttle.Rate()
	fmt.Println("attempts:", calls.Load())
	fmt.Println("limiting:", limiting)
	// Output:
	// attempts: 6
	// limiting: true
}

func ExampleFailover() {
	readPrimary := func(context.Context) (string, error) { return "", errors.New("connection refused") }
	readStandby := func(context.Context) (string, error) { return "from the standby", nil }

	// Once its breaker has opened, the primary is skipped without a call.
	read := retry.Failover(
		retry.Guard(&retry.Breaker{Name: "primary"}, readPrimary),
		retry.Guard(&retry.Breaker{Name: "standby"}, readStandby),
	)
	fmt.Println(read(context.Background()))
	// Output: from the standby <nil>
}

func ExampleFallback() {
	fetchPrice := func(context.Context) (int, error) { return 0, errors.New("pricing is down") }
	readCachedPrice := func(_ context.Context, err error) (int, error) {
		fmt.Println("using the cache:", err)
		return 42, nil
	}
	fmt.Println(retry.Fallback(fetchPrice, readCachedPrice)(context.Background()))
	// Output:
	// using the cache: pricing is down
	// 42 <nil>
}

func ExampleHedge() {
	readHungReplica := func(ctx context.Context) (string, error) {
		<-ctx.Done()
		return "", ctx.Err()
	}
	readHealthyReplica := func(context.Context) (string, error) { return "from the second replica", nil }

	// After 10ms a hedged attempt starts, at the next replica.
	read := retry.Hedge(retry.Steps(10*time.Millisecond), retry.Failover(readHungReplica, readHealthyReplica), nil)
	fmt.Println(read(context.Background()))
	// Output: from the second replica <nil>
}

func ExampleHedger() {
	hang := make(chan struct{}, 1) // makes one attempt hang
	search := func(ctx context.Context) (string, error) {
		select {
		case <-hang:
			<-ctx.Done()
			return "", ctx.Err()
		default:
			return "found", nil
		}
	}

	// Keep the Hedger, since it learns from every call. An Extra this high is only
	// to keep the example short: the default of 0.05 suits most services.
	hedged := retry.Hedge(&retry.Hedger{Extra: 1}, search, nil)
	fmt.Println(hedged(context.Background()))

	hang <- struct{}{}
	fmt.Println(hedged(context.Background()))
	// Output:
	// found <nil>
	// found <nil>
}

// Test your own code under synctest, where three hours of backoff take no time.
func Example_synctest() {
	// In a file of your own, this is func TestUploadGivesUp(t *testing.T).
	testUploadGivesUp = func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			err := retry.Run(t.Context(), retry.Linear(time.Hour).Limit(2), func(context.Context) error { return errors.New("offline") })
			if !errors.Is(err, retry.ErrExhausted) || time.Since(start) != 3*time.Hour {
				t.Errorf("got %v after %v", err, time.Since(start))
			}
		})
	}
}

var testUploadGivesUp func(*testing.T)

// An example has no *testing.T, so this runs the test that it shows.
func TestSynctestExample_Passes(t *testing.T) {
	Example_synctest()
	testUploadGivesUp(t)
}

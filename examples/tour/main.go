// Tour demonstrates the library. It starts a flaky service on loopback, calls it in
// several ways, and exits after a few seconds.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryhttp"
)

func main() {
	if err := runTour(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

type user struct {
	ID   int    `json:"id"`
	Name string `json:"name"`
}

// A tour is both the flaky service and the calls to it.
type tour struct {
	output            io.Writer
	serviceURL        string
	remainingFailures atomic.Int32 // the service fails requests while this is positive
}

func runTour(ctx context.Context, output io.Writer) error {
	t := &tour{output: output}
	service := httptest.NewServer(t)
	defer service.Close()
	t.serviceURL = service.URL
	for _, runStep := range []func(context.Context) error{t.showSchedule, t.showDo, t.showBreaker, t.showClient, t.showBalancer} {
		if err := runStep(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (t *tour) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	if t.remainingFailures.Add(-1) >= 0 {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	_ = json.NewEncoder(w).Encode(user{7, "Ada"})
}

// newFetchOp returns an op that gets the user from url through client.
func newFetchOp(client *http.Client, url string) retry.Op[user] {
	return func(ctx context.Context) (u user, err error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return u, retry.Permanent(err)
		}
		resp, err := client.Do(req)
		if err != nil {
			return u, err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return u, errors.New(resp.Status)
		}
		err = json.NewDecoder(resp.Body).Decode(&u)
		return u, err
	}
}

func (t *tour) printLine(format string, args ...any) {
	_, _ = fmt.Fprintf(t.output, format+"\n", args...)
}

func (t *tour) printEvent(_ context.Context, e retry.Event) {
	switch e.Kind {
	case retry.Retrying:
		t.printLine("   attempt %d failed (%v); waiting %v", e.Attempt, e.Err, e.Delay.Round(time.Millisecond))
	case retry.StateChanged:
		t.printLine("   the breaker goes from %v to %v", e.From, e.To)
	case retry.EndpointEjected:
		t.printLine("   %s is ejected, and gets a probe in %v", e.Endpoint, e.Delay)
	default:
	}
}

var schedule = retry.Exponential(2).Cap(time.Second).Jitter(0.2).Limit(6)

func (t *tour) showSchedule(context.Context) error {
	t.printLine("1. A schedule gives the delay before each retry: %v", schedule)
	for n, delay := range schedule.Delays() {
		minDelay, maxDelay, _ := schedule.Bounds(n)
		t.printLine("   retry %d waits %v, drawn from %v to %v", n, delay.Round(time.Millisecond), minDelay, maxDelay)
	}
	return nil
}

func (t *tour) showDo(ctx context.Context) error {
	t.printLine("\n2. Do retries a call until it succeeds")
	t.remainingFailures.Store(3)
	u, err := retry.Do(ctx, retry.Policy{Schedule: schedule, OnEvent: t.printEvent}, newFetchOp(http.DefaultClient, t.serviceURL))
	t.printLine("   got %+v", u)
	return err
}

func (t *tour) showBreaker(ctx context.Context) error {
	t.printLine("\n3. A breaker rejects calls while the service is down, and closes when it recovers")
	t.remainingFailures.Store(3)
	breaker := &retry.Breaker{
		Name:     "users",
		Trip:     retry.Consecutive(2),
		Cooldown: retry.Constant(400 * time.Millisecond),
		OnEvent:  t.printEvent,
	}
	guarded := retry.Guard(breaker, newFetchOp(http.DefaultClient, t.serviceURL))
	for call := range retry.Constant(250 * time.Millisecond).Limit(20).Attempts(ctx) {
		u, err := guarded(ctx)
		if err == nil {
			t.printLine("   call %d: got %+v", call, u)
			return nil
		}
		t.printLine("   call %d: %v", call, err)
	}
	return errors.New("the breaker never closed")
}

func (t *tour) showClient(ctx context.Context) error {
	t.printLine("\n4. The HTTP client retries by itself")
	t.remainingFailures.Store(2)
	client := &http.Client{Transport: &retryhttp.Transport{Policy: retry.Policy{OnEvent: t.printEvent}}}
	u, err := newFetchOp(client, t.serviceURL)(ctx)
	t.printLine("   got %+v", u)
	return err
}

func (t *tour) showBalancer(ctx context.Context) error {
	t.printLine("\n5. With a Resolver, a retry goes to another endpoint, and a failing endpoint is ejected")
	failingReplica := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer failingReplica.Close()
	transport := &retryhttp.Transport{
		Policy:   retry.Policy{OnEvent: t.printEvent},
		Resolver: retryhttp.NewStaticResolver("users", t.serviceURL, failingReplica.URL),
	}
	fetchUser := newFetchOp(&http.Client{Transport: transport}, "http://users")
	const callCount = 50
	for range callCount {
		if _, err := fetchUser(ctx); err != nil {
			return err
		}
	}
	t.printLine("   all %d calls succeeded", callCount)
	for _, stats := range transport.EndpointStats()["http://users"] {
		t.printLine("   %s: %d attempts, %d failures", stats.Endpoint.URL, stats.Attempts, stats.Failures)
	}
	return nil
}

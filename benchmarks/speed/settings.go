package speed

import (
	"bytes"
	"fmt"
	"net/http"
	"testing"

	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retryhttp"
)

func settingsFile(services int) []byte {
	text := []byte("services:\n  \"*\": {budget: {burst: 20}}\n")
	for i := range services {
		text = fmt.Appendf(text, `  service%d:
    schedule: Exponential(2).Cap(5s).Jitter(0.2).Limit(%[1]d)
    max_elapsed: 20s
    breaker:
      trip: Rate(0.5, 10, 15s)
      cooldown: {initial: 1s, max: 1m}
`, i)
	}
	return text
}

func settingsRows() []Row {
	text := newDefaultSchedule().String()
	rows := []Row{row("ParseSchedule", newOurContender(newPlainJob(func() { mustSucceed(retry.ParseSchedule(text)) })))}
	for _, services := range []int{10, 1000} {
		data := settingsFile(services)
		rows = append(rows, row(fmt.Sprintf("Load, %d services", services),
			newOurContender(newPlainJob(func() { mustSucceed(retryconfig.Load(bytes.NewReader(data))) })),
			newContender(Floor, newPlainJob(func() { must(yaml.Load(data, new(yaml.Node))) })),
		), updateRow(services))
	}
	for _, name := range []string{"service7", "unlisted"} {
		rows = append(rows, row("Registry.Policy and Breaker, "+name, newOurContender(func(*testing.B) func() {
			registry := buildRegistry(settingsFile(1000))
			return func() { Sink = registry.Policy(name).MaxElapsed + registry.Breaker(name).SlowCall }
		})))
		rows = append(rows, policyForRow(name))
	}
	return rows
}

func loadSettings(data []byte) retryconfig.File {
	file, err := retryconfig.Load(bytes.NewReader(data))
	must(err)
	return file
}

func buildRegistry(data []byte) *retryconfig.Registry {
	registry, err := loadSettings(data).Build(retryconfig.Options{})
	must(err)
	return registry
}

// updateRow goes back and forth between two files that differ in every service.
// Every breaker is in use.
func updateRow(services int) Row {
	return row(fmt.Sprintf("Registry.Update, %d services", services), newOurContender(func(*testing.B) func() {
		data := settingsFile(services)
		registry := buildRegistry(data)
		for _, breaker := range registry.Breakers().All() {
			must(breaker.Guard(succeedRun)(ctx))
		}
		current, next := loadSettings(data), loadSettings(bytes.ReplaceAll(data, []byte("15s"), []byte("30s")))
		return func() {
			must(registry.Update(next))
			current, next = next, current
		}
	}))
}

// policyForRow times a request whose policy comes from a registry of 1,000
// services. The floor is the same transport with that policy fixed.
func policyForRow(name string) Row {
	request := func(setPolicy func(*retryhttp.Transport, *retryconfig.Registry)) job {
		return func(b *testing.B) func() {
			_, req := httpJob{method: "GET"}.setUp(b)
			transport := &retryhttp.Transport{
				Base: &fixedResponse{StatusCode: http.StatusOK, Body: http.NoBody},
				Key:  func(*http.Request) string { return name },
			}
			setPolicy(transport, buildRegistry(settingsFile(1000)))
			return func() { closeResponse(transport.RoundTrip(req)) }
		}
	}
	return row("HTTP GET with PolicyFor, "+name,
		newOurContender(request(func(t *retryhttp.Transport, r *retryconfig.Registry) { t.PolicyFor = r.Policy })),
		newContender(Floor, request(func(t *retryhttp.Transport, r *retryconfig.Registry) { t.Policy = r.Policy(name) })),
	)
}

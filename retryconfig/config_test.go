package retryconfig_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	yamlv3 "go.yaml.in/yaml/v3"
	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/store/filestore"
)

func readSample(t *testing.T) string {
	t.Helper()
	data, err := os.ReadFile("testdata/services.yaml")
	require.NoError(t, err)
	return string(data)
}

func buildRegistry(t *testing.T, f retryconfig.File) *retryconfig.Registry {
	t.Helper()
	r, err := f.Build(retryconfig.Options{Stores: map[string]retry.Store{"local": filestore.New(t.TempDir())}})
	require.NoError(t, err)
	return r
}

func parseFile(t testing.TB, text string) retryconfig.File {
	t.Helper()
	f, err := retryconfig.Load(strings.NewReader(text))
	require.NoError(t, err)
	return f
}

func loadRegistry(t *testing.T, text string) *retryconfig.Registry {
	t.Helper()
	return buildRegistry(t, parseFile(t, text))
}

// formatSettings prints all that a file can set for a name.
func formatSettings(r *retryconfig.Registry, name string) string {
	p, b := r.Policy(name), r.Breaker(name)
	text := fmt.Sprintln(p.Name, p.Schedule, p.MaxElapsed, p.AttemptTimeout, p.MaxRetryAfter, p.WaitWhenOpen,
		"|", b.Name, b.Trip, b.Cooldown, b.Probes, b.ProbeTimeout, b.SlowCall, b.ForgetAfter, b.Store != nil)
	for _, dependency := range b.DependsOn {
		text += "needs " + dependency.Name + "\n"
	}
	if p.Budget != nil {
		text += fmt.Sprintln("budget", p.Budget.Ratio, p.Budget.PerSecond, p.Budget.Burst)
	}
	return text
}

func assertIsSample(t *testing.T, r *retryconfig.Registry) {
	t.Helper()
	assert.Equal(t, `other Exponential(2).Cap(5s).Jitter(0.2).Limit(4) 20s 0s 0s false | other Consecutive(5) Steps(1s, 2s, 5s, 30s, 1m0s) 0 0s 0s 1h0m0s true
payments Exponential(2).From(50ms).Cap(2s).Jitter(0.2).Limit(5) 20s 0s 0s false | payments Rate(0.5, 10, 15s) Steps(1s, 2s, 5s, 30s, 1m0s) 0 0s 0s 1h0m0s true
needs db
búsqueda Exponential(2).Cap(5s).Jitter(0.2).Limit(4) 20s 2s 30s true | búsqueda Consecutive(5) Steps(1s, 2s, 5s, 30s, 1m0s) 3 10s 1.5s 1h0m0s true
budget 0.25 2 1000
`, formatSettings(r, "other")+formatSettings(r, "payments")+formatSettings(r, "búsqueda"))
	require.NoError(t, r.Breaker("db").Sync(t.Context()))
	assert.Equal(t, retry.Disabled, r.Breaker("db").Stats().Mode)
}

func TestLoad_AcceptsCommonEncodingsAndStyles(t *testing.T) {
	clean := readSample(t)
	encodeUTF16 := func(order binary.ByteOrder, text string) string {
		data, err := binary.Append(nil, order, utf16.Encode([]rune("\uFEFF"+text)))
		require.NoError(t, err)
		return string(data)
	}
	for name, text := range map[string]string{
		"clean":                   clean,
		"CRLF and a BOM":          "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-16":                  encodeUTF16(binary.LittleEndian, clean),
		"YAML 1.1":                "%YAML 1.1\n---\n" + clean,
		"YAML 1.2":                "%YAML 1.2\n---\n" + clean + "...\n",
		"YAML 1.2 in UTF-16":      encodeUTF16(binary.BigEndian, "%YAML 1.2\n---\n"+clean),
		"YAML 1.2 after comments": "\uFEFF# 100% valid\r\n\r\n%YAML  1.2 # version\r\n--- # start\r\n" + clean,
		"other directives":        "%TAG !y! tag:yaml.org,2002:\n%RESERVED a b\n%YAML 1.2\n--- !y!map\n" + clean,
		"blank lines":             strings.ReplaceAll(clean, "\n", "  \n\n# note\n"),
		"markers":                 "---\n" + clean + "---\n",
		"quoted":                  strings.NewReplacer("true", `"true"`, "false", `'no'`, "20s", `"20s"`, "1000", `"1000"`, "0.25", `'0.25'`).Replace(clean),
		"aliases":                 strings.NewReplacer("max: 2s", "max: &two 2s", "timeout: 2s", "timeout: *two", "{probes: 3,", "{<<: [{probes: 3, slow_call: 9s}, {probes: 4}],").Replace(clean),
	} {
		t.Run(name, func(t *testing.T) { assertIsSample(t, loadRegistry(t, text)) })
	}
}

func TestFile_RoundTripsAsEmbeddedField(t *testing.T) {
	type config struct{ Retry retryconfig.File }
	var first, second, third config
	text := []byte("retry:\n  " + strings.ReplaceAll(readSample(t), "\n", "\n  "))
	require.NoError(t, yaml.Load(text, &first, yaml.WithKnownFields()))
	asJSON, err := json.MarshalIndent(first, "", "\t")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(asJSON, &second))
	asYAML, err := yaml.Dump(second)
	require.NoError(t, err)
	require.NoError(t, yaml.Load(asYAML, &third))
	for _, c := range []config{first, second, third} {
		assertIsSample(t, buildRegistry(t, c.Retry))
	}
	require.ErrorContains(t, yaml.Load([]byte("\nretry:\n  service: {}"), &first), `line 3: unknown key "service"`)
	require.ErrorContains(t, yamlv3.Unmarshal(text, &first), "needs go.yaml.in/yaml/v4")
}

func TestInheritance_ZeroOrFalseOverrides(t *testing.T) {
	r := loadRegistry(t, `
services:
  a:
    schedule: {jitter: 0, retries: 0}
    max_elapsed: 0
    wait_when_open: false
    budget: {enabled: false}
    breaker: {enabled: true, probes: 0, slow_call: 0s, store: "", depends_on: [], trip: ""}
  "*":
    schedule: {initial: 1s, jitter: 0.5, retries: 9}
    max_elapsed: 1m
    wait_when_open: true
    budget: {}
    breaker: {enabled: false, probes: 2, slow_call: 1s, store: local, depends_on: [db, cache], trip: Consecutive(1), cooldown: Steps(1s)}
`)
	assert.Equal(t, "a Exponential(2).From(1s).DefaultCap(10s).Limit(0) 0s 0s 0s false | a Consecutive(10) Steps(1s) 0 0s 0s 0s false\n", formatSettings(r, "a"))
	assert.Equal(t, retry.Enforce, r.Breaker("a").Stats().Mode)
	assert.Contains(t, formatSettings(r, "b"), "Limit(9) 1m0s")
	assert.Same(t, r.Breaker("db"), r.Breaker("b").DependsOn[0])
	assert.Empty(t, r.Breaker("db").DependsOn)
	budget := r.Policy("b").Budget
	assert.Same(t, budget, r.Policy("b").Budget)
	assert.NotSame(t, budget, r.Policy("c").Budget)
	assert.Nil(t, r.Breaker("").Store)
}

func TestScheduleFields_StartFromInheritedOrDefault(t *testing.T) {
	r := loadRegistry(t, `
services:
  "*": {schedule: Exponential(3).From(1s).Limit(2)}
  a: {schedule: {retries: 8}, breaker: {cooldown: {max: 5m}}}
  b: {schedule: {max: 1m}, breaker: {cooldown: {initial: 2m}}}
`)
	assert.Equal(t, "Exponential(3).From(1s).Limit(8)", r.Policy("a").Schedule.String())
	assert.Equal(t, "Exponential(3).From(1s).Cap(1m0s).Limit(2)", r.Policy("b").Schedule.String())
	assert.Equal(t, "Exponential(2).From(5s).Cap(5m0s).Jitter(0.2)", r.Breaker("a").Cooldown.String())
	assert.Equal(t, "Exponential(2).From(2m0s).Cap(16m0s).Jitter(0.2)", r.Breaker("b").Cooldown.String())
}

func TestLoad_ErrorsNameLocationAndCause(t *testing.T) {
	const a = "services:\n  a:\n    "
	for text, expected := range map[string]string{
		"service: {}":                                        `line 1: unknown key "service"; here it can be enabled, services`,
		"\r\n":                                               `the file is empty`,
		"enabled:\u00a0true\nservices: {}":                   `no-break spaces`,
		"%YAML 2.0\n---\n{}":                                 `line 1: found incompatible YAML document (expected %YAML 1.x)`,
		"%YAML 1.2\nenabled: true":                           `a line of --- must follow a directive`,
		"%YAML 1.2\n---\nenabled: maybe":                     `line 3: enabled: expected true or false`,
		"\xff\xfe":                                           `the file is empty`,
		"- a":                                                `line 1: expected keys with values, found a list`,
		"enabled: maybe":                                     `line 1: enabled: expected true or false, found "maybe"`,
		`enabled: "null"`:                                    `line 1: enabled: expected true or false`,
		"enabled: true\n---\nenabled: false":                 `line 2: a second document begins`,
		"services:\n  *: {}":                                 `the name "*" needs its quotes`,
		"services:\n\ta: {}":                                 `indent with spaces`,
		"services: {caf\xe9: {}}":                            `save the file as UTF-8`,
		"services:\n  a: {}\n  a: {}":                        `line 3: services: the key "a" is repeated; it is first on line 2`,
		`services: {"": {}}`:                                 `a service needs a name`,
		"```yaml\nenabled: true\n```":                        "line 1: found character that cannot start any token (remove the ``` lines",
		"{\n  // all off\n  \"enabled\": false\n}":           `a comment starts with #, not //`,
		"services:\n  a: {probes: 1\n  b: {}":                `line 3: did not find expected ',' or '}', while parsing a flow mapping that starts on line 2`,
		`{"services": {/* new */ "a": {}}}`:                  `line 1: services: a comment starts with #, not /*`,
		"{\n  \"enabled\": false,\n  // \"services\": {}\n}": `line 3: a comment starts with #, not //`,
		"// settings\n{\"enabled\": false}":                  `a comment starts with #, not //`,
		a + "max_elapsd: 1s":                                 `line 3: service "a": unknown key "max_elapsd"`,
		a + "breaker:\n    trip: x":                          `line 4: service "a": unknown key "trip"`,
		a + "breaker: false":                                 `line 3: service "a": breaker: expected keys with values, found "false"`,
		a + "max_elapsed: 20":                                `line 3: service "a": max_elapsed: expected a duration of 0 or more with a unit`,
		a + "max_elapsed: -1s":                               `found "-1s"`,
		a + "max_elapsed:":                                   `found no value`,
		a + "schedule: Exponential(2).Cap(5)":                `line 3: service "a": schedule: bad schedule at column 20`,
		a + "schedule:\n      factor: 0":                     `line 4: service "a": schedule.factor: it must be above 0`,
		a + "schedule:\n      jitter: 20":                    `line 4: service "a": schedule.jitter: Backoff.Jitter: Jitter(20)`,
		a + "schedule: {jitter: 0,2}":                        `a decimal takes a point`,
		a + "schedule: {retries: 2.5}":                       `schedule.retries: expected an integer of -1 or more`,
		a + "schedule: {initial: 3s, max: 2s}":               `initial is 3s, which is above the max of 2s`,
		a + "schedule: {retries: 8}\n  '*': {schedule: Constant(30s)}": `line 3: service "a": schedule: the inherited Constant(30s) has no such fields`,
		a + "breaker: {cooldown: {retries: 0}}":                        `breaker.cooldown: it has no delays`,
		a + "breaker: {cooldown: []}":                                  `breaker.cooldown: it has no delays`,
		a + "breaker: {cooldown: 10}":                                  `breaker.cooldown: bad schedule at column 1: expected a duration above 0 with a unit`,
		a + "breaker: {cooldown: -10s}":                                `breaker.cooldown: bad schedule at column 1: expected a duration above 0 with a unit`,
		a + "breaker: {cooldown: 0s}":                                  `breaker.cooldown: bad schedule at column 1: expected a duration above 0 with a unit`,
		a + "schedule: 3":                                              `schedule: bad schedule at column 1: expected a duration above 0 with a unit`,
		a + "schedule:\n    - 1s\n    - 2":                             `line 5: service "a": schedule: expected a duration`,
		a + "breaker: {trip: 5}":                                       `breaker.trip: expected a trip, such as Consecutive(5)`,
		a + "breaker: {trip: 50%}":                                     `or Rate(0.5, 10, 15s) for a failure rate, found "50%"`,
		a + "max_queue_wait: off":                                      `max_queue_wait: expected a duration with a unit, such as 500ms or 1m30s, or never, found "off"`,
		a + "stall_timeout: 30":                                        `stall_timeout: expected a duration with a unit, such as 500ms or 1m30s, or off, found "30"`,
		a + "hedge: 5":                                                 `hedge: expected a fraction from 0 to 1, such as 0.05, or off, found "5"`,
		a + "hedge: true":                                              `hedge: expected a fraction`,
		a + "hedge: 50ms":                                              `hedge: expected a fraction`,
		a + "hedge: NaN":                                               `hedge: expected a fraction`,
		a + "limiter: 20":                                              `limiter: expected true, false or bounds such as {min: 1, max: 100}, found "20"`,
		a + "limiter:":                                                 `limiter: expected true, false or bounds`,
		a + "limiter: {max: -1}":                                       `limiter.max: expected an integer of 0 or more`,
		a + "limiter: {min: 9, max: 2}":                                `line 3: service "a": limiter: min is 9, which is above the max of 2`,
		a + "limiter: {min: 9}\n  '*': {limiter: {max: 2}}":            `line 3: service "a": limiter: min is 9, which is above the max of 2`,
		a + "throttle: 20":                                             `throttle: expected true or false, found "20"`,
		a + "budget: {ratio: NaN}":                                     `budget.ratio: expected a number`,
		a + "breaker: {probes: 1, probes: 2}":                          `service "a": breaker: the key "probes" is repeated`,
		a + "breaker: {cooldown: {max: 0}}":                            `breaker.cooldown.max: it must be above 0`,
		a + "breaker: {trip: Failures(3, 1s)}":                         `breaker.trip: "Failures(3" ends at a comma`,
		a + "breaker: {depends_on: db}":                                `breaker.depends_on: expected a list`,
		a + "breaker: {depends_on: [bd]}":                              `line 3: service "a": breaker.depends_on: there is no service "bd"`,
		a + "breaker: {depends_on: [b]}\n  b: {breaker: {depends_on: [a]}}": `line 4: service "b": breaker.depends_on: there is a cycle: ["a" "b" "a"]`,
		"services: &s {a: *s}":            `aliases expanded`,
		strings.Repeat("#", 1<<20) + "\n": `larger than the limit of 1 MiB`,
	} {
		_, err := retryconfig.Load(strings.NewReader(text))
		assert.ErrorContains(t, err, expected, "%.80s", text)
	}
}

func TestBuild_RejectsUnknownStore(t *testing.T) {
	f, err := retryconfig.Load(strings.NewReader(readSample(t)))
	require.NoError(t, err)
	_, err = f.Build(retryconfig.Options{Stores: map[string]retry.Store{"redis": nil}})
	require.EqualError(t, err, `retryconfig: line 10: service "*": breaker.store: unknown store "local"; the program has ["redis"]`)
}

func TestRegistry_BreakersAreStableAndBounded(t *testing.T) {
	r := loadRegistry(t, "enabled: false\nservices: {a: {breaker: {trip: Consecutive(1)}}}")
	a := r.Breakers().Get("a")
	for i := range 20_000 {
		r.Breaker(strconv.Itoa(i))
	}
	assert.LessOrEqual(t, len(maps.Collect(r.Breakers().All())), 10_000)
	assert.Same(t, a, r.Breaker("a"))
	assert.Same(t, r.Breakers().Get("b"), r.Breaker("b"))
	for range 20 {
		for _, name := range []string{"a", "b"} {
			require.ErrorIs(t, r.Breaker(name).Guard(func(context.Context) error { return errors.ErrUnsupported })(t.Context()), errors.ErrUnsupported)
		}
	}
}

func TestOnEvent_AppliesToEveryPolicyAndBreaker(t *testing.T) {
	f, err := retryconfig.Load(strings.NewReader("services:\n  a:"))
	require.NoError(t, err)
	var names []string
	r, err := f.Build(retryconfig.Options{OnEvent: func(_ context.Context, e retry.Event) {
		if e.Kind != retry.BreakerStarted {
			names = append(names, e.Name)
		}
	}})
	require.NoError(t, err)
	for _, name := range []string{"a", "b"} {
		r.Breaker(name).SetMode(retry.ForceOpen)
		_ = retry.Run(t.Context(), r.Policy(name), func(context.Context) error { return retry.After(time.Hour, errors.ErrUnsupported) })
	}
	assert.Equal(t, []string{"a", "a", "b", "b"}, names)
}

func TestRegistry_LookupDoesNotAllocate(t *testing.T) {
	r := loadRegistry(t, `services: {"*": {budget: {}, limiter: true}, a: {}}`)
	for _, name := range []string{"a", "b", "https://a-rather-long-host-name.example.test:8443", "http://[::1]", "dns:///users:443"} {
		assert.Zero(t, testing.AllocsPerRun(100, func() { r.Policy(name); r.Breaker(name) }))
	}
}

func FuzzLoad(f *testing.F) {
	f.Add("services:\n  \"*\": &a {schedule: {jitter: 0}, breaker: {depends_on: [db], trip: Consecutive(5)}}\n  b: {<<: *a, budget: {burst: 2}}")
	f.Fuzz(func(t *testing.T, text string) {
		file, err := retryconfig.Load(strings.NewReader(text))
		if err != nil {
			require.ErrorContains(t, err, "retryconfig: ")
			return
		}
		if r, err := file.Build(retryconfig.Options{}); err == nil {
			require.NoError(t, r.Update(file))
			require.Equal(t, retry.Closed, r.Breaker("b").State())
		}
		require.Contains(t, file.Describe(), "services:")
	})
}

package cluster

import (
	"fmt"
	"net/http"
	"strings"
	"time"
)

const ms = time.Millisecond

// Catalog holds eight scenarios of the simulation in github.com/palantir/dialogue
// at commit 6291a1d8. Their POSTs may be resent after 429 or 503.
var Catalog = []Scenario{
	{
		Name: "uneven", CallCount: 13_200, Rate: 11, ClientCount: 10, Method: http.MethodPost, Cutoff: time.Hour,
		Servers: []Server{{Latency: 600 * ms}, {Latency: 800 * ms}, {Latency: time.Second}},
	},
	{
		Name: "fast 503", CallCount: 45_000, Rate: 500, ClientCount: 10, Method: http.MethodPost, Cutoff: 10 * time.Minute,
		Servers: newPair(Behavior{Latency: 120 * ms},
			Phase{Start: 3 * time.Second, End: time.Minute, ErrorStatus: http.StatusServiceUnavailable, ErrorRate: 1}),
	},
	{
		Name: "fast 400", CallCount: 6_000, Rate: 100, ClientCount: 10, Method: http.MethodPost, Cutoff: 10 * time.Minute,
		Servers: newPair(Behavior{Latency: 120 * ms},
			Phase{Start: 3 * time.Second, End: 30 * time.Second, Latency: 20 * ms, ErrorStatus: http.StatusBadRequest, ErrorRate: 1}),
	},
	{
		Name: "short outage", CallCount: 1_600, Rate: 20, ClientCount: 1, Method: http.MethodPost, Cutoff: 3 * time.Minute,
		Servers: newPair(Behavior{Latency: 2 * time.Second},
			Phase{Start: 30 * time.Second, End: 50 * time.Second, ErrorStatus: http.StatusInternalServerError, ErrorRate: 1}),
	},
	{
		Name: "slowdown", CallCount: 4_000, Rate: 200, ClientCount: 10, Method: http.MethodPost, Cutoff: 10 * time.Minute,
		Servers: newPair(Behavior{Latency: 60 * ms, RampLimit: 60},
			Phase{Start: 3 * time.Second, End: 10 * time.Second, Latency: 10 * time.Second, RampLimit: 60}),
	},
	{
		Name: "unresponsive", CallCount: 2_000, Rate: 200, ClientCount: 10, Method: http.MethodPost, Cutoff: 30 * time.Second,
		Servers: newPair(Behavior{Latency: 600 * ms}, Phase{Start: 3 * time.Second, End: Forever, Latency: Forever}),
	},
	{
		Name: "overload", CallCount: 10_000, Rate: 500, ClientCount: 10, Method: http.MethodGet, Cutoff: 10 * time.Minute,
		Servers: []Server{
			{Latency: 600 * ms, RampLimit: 30, Capacity: 40, OverloadStatus: http.StatusInternalServerError},
			{Latency: 800 * ms, RampLimit: 30, Capacity: 40, OverloadStatus: http.StatusInternalServerError},
			{Latency: time.Second, RampLimit: 30, Capacity: 40, OverloadStatus: http.StatusInternalServerError},
		},
	},
	{
		Name: "spike", CallCount: 1_000, Rate: 30_000, ClientCount: 1, Method: http.MethodPost, Cutoff: 10 * time.Second,
		Servers: newPair(Behavior{Latency: 150 * ms, Capacity: 100, OverloadStatus: http.StatusTooManyRequests}),
	},
}

// newPair returns two servers with the same behavior. The second also has phases.
func newPair(behavior Behavior, phases ...Phase) []Server {
	return []Server{{Behavior: behavior}, {Behavior: behavior, Phases: phases}}
}

// ListNames returns the names of the scenarios in the Catalog.
func ListNames() (names []string) {
	for _, scenario := range Catalog {
		names = append(names, scenario.Name)
	}
	return names
}

// FindScenario returns the scenario in the Catalog with the given name.
func FindScenario(name string) (Scenario, error) {
	for _, scenario := range Catalog {
		if scenario.Name == name {
			return scenario, nil
		}
	}
	return Scenario{}, fmt.Errorf("unknown scenario %q; the scenarios are %s", name, strings.Join(ListNames(), ", "))
}

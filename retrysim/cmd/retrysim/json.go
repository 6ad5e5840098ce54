package main

import (
	"encoding/json"
	"math"

	"github.com/retry/retry/retrysim"
)

// The JSON that run writes. Its times are in seconds.
type (
	jsonReport struct {
		Policy    string           `json:"policy"`
		Rate      float64          `json:"rate"`
		Clients   int              `json:"clients"`
		Latency   float64          `json:"latency"`
		Seed      uint64           `json:"seed"`
		Scenarios []jsonComparison `json:"scenarios"`
		Warnings  []string         `json:"warnings"`
	}
	jsonComparison struct {
		Name      string     `json:"name"`
		User      jsonResult `json:"yours"`
		NoRetries jsonResult `json:"no_retries"`
		Default   jsonResult `json:"default"`
	}
	jsonResult struct {
		Success     float64   `json:"success"`
		Attempts    float64   `json:"attempts"`
		MedianWait  float64   `json:"median_wait"`
		P99Wait     float64   `json:"p99_wait"`
		FailureWait float64   `json:"failure_wait"`
		Recovery    *float64  `json:"recovery"` // null for never
		Finish      float64   `json:"finish"`
		Storm       bool      `json:"storm"`
		Load        []float64 `json:"load"`
	}
)

func printJSON(out *outputBuffer, r report) error {
	whole := jsonReport{
		Policy: r.policy, Rate: r.size.Rate, Clients: r.size.Clients, Latency: r.size.Latency.Seconds(), Seed: r.seed,
		Warnings: append([]string{}, r.listWarnings()...), // [] and not null, for scripts
	}
	for _, t := range r.comparisons {
		whole.Scenarios = append(whole.Scenarios, jsonComparison{t.scenario.Name, toJSON(t.user), toJSON(t.noRetries), toJSON(t.defaultClient)})
	}
	return json.NewEncoder(out).Encode(whole)
}

func toJSON(r retrysim.Result) jsonResult {
	round := func(x float64) float64 { return math.Round(x*1e6) / 1e6 }
	result := jsonResult{
		Success: round(r.Success), Attempts: round(r.Attempts),
		MedianWait: round(r.MedianWait.Seconds()), P99Wait: round(r.P99Wait.Seconds()), FailureWait: round(r.FailureWait.Seconds()),
		Finish: round(r.Finish.Seconds()), Storm: r.Storm,
	}
	if r.Recovery != retrysim.Never {
		result.Recovery = new(round(r.Recovery.Seconds()))
	}
	for _, load := range r.Load {
		result.Load = append(result.Load, round(load))
	}
	return result
}

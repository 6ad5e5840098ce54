package model

import (
	"math"
	"slices"
	"time"
)

// A Result is what the callers and the server saw.
type Result struct {
	// Success is the percent of the measured calls that succeeded.
	Success float64
	// Attempts is the mean number for each measured call.
	Attempts float64
	// MedianWait and P99Wait are how long the measured calls took, however they ended.
	MedianWait, P99Wait time.Duration
	// Waits has all of those times, in order.
	Waits []time.Duration `json:"-"`
	// FailureWait is the median of those that failed, or 0 if none did.
	FailureWait time.Duration
	// Finish is when the last measured call ended.
	Finish time.Duration
	// Recovery is the time from the end of the fault to the last first attempt
	// that failed. It is Never if they were still failing near the end of the scenario.
	Recovery time.Duration
	// Peak is the highest load after the end of the fault, as a multiple of the
	// Rate. It is taken over a second, or over the time of 20 calls if that is longer.
	Peak float64
	// Storm is set if the scenario was stopped early. The other figures then cover
	// only the calls that had begun.
	Storm bool `json:",omitempty"`
	// Timeline has each second from the start of the warm-up.
	Timeline []Second `json:"-"`
}

// A Second is what happened in one second, as a mean over the runs.
type Second struct {
	Calls     float64       // calls that began
	Attempts  float64       // attempts that reached the server
	Succeeded float64       // calls that ended in success
	Failed    float64       // calls that ended in failure
	Backlog   time.Duration // the most work that the server had waiting
}

type timeline []Second

// getSecond returns the second that holds the given time, adding seconds as needed.
func (l *timeline) getSecond(now time.Duration) *Second {
	i := getSecondIndex(now)
	for len(*l) <= i {
		*l = append(*l, Second{})
	}
	return &(*l)[i]
}

func getSecondIndex(now time.Duration) int { return int((now + WarmUp) / time.Second) }

func summarize(scenario Scenario, runs []*simulation) Result {
	var result Result
	var waits, failureWaits, finishes, recoveries []time.Duration
	attempts := 0
	for _, sim := range runs {
		var finish time.Duration
		for _, c := range sim.calls {
			if !c.isMeasured {
				continue
			}
			attempts += c.attempts
			finish = max(finish, c.end)
			waits = append(waits, c.end-c.start)
			if !c.ok {
				failureWaits = append(failureWaits, c.end-c.start)
			}
		}
		result.Storm = result.Storm || sim.isStorm()
		finishes = append(finishes, finish)
		recoveries = append(recoveries, sim.computeRecovery())
		result.Peak += sim.computePeak() / float64(len(runs))
	}
	if count := float64(len(waits)); count > 0 {
		result.Success = 100 * (1 - float64(len(failureWaits))/count)
		result.Attempts = float64(attempts) / count
	}
	result.MedianWait, result.P99Wait = computeQuantile(waits, 0.5), computeQuantile(waits, 0.99)
	result.Waits = waits
	result.FailureWait = computeQuantile(failureWaits, 0.5)
	result.Finish, result.Recovery = computeQuantile(finishes, 0.5), computeQuantile(recoveries, 0.5)
	result.Timeline = computeMeanTimeline(scenario, runs)
	return result
}

// computeQuantile sorts the values, and returns the one that a share q of them are below.
func computeQuantile(values []time.Duration, q float64) time.Duration {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)))]
}

func (sim *simulation) computeRecovery() time.Duration {
	const endMargin = 5 * time.Second
	switch {
	case sim.scenario.Fault.Length == Never:
		return 0
	case sim.isStorm():
		return Never
	case sim.lastFailure < sim.scenario.Fault.Length:
		return 0
	case sim.lastFailure > sim.calls[len(sim.calls)-1].start-endMargin:
		return Never
	default:
		return sim.lastFailure - sim.scenario.Fault.Length
	}
}

func (sim *simulation) computePeak() float64 {
	if sim.scenario.Fault.Length == Never || sim.scenario.Callers.Jobs > 0 || sim.scenario.Callers.BatchSize > 0 {
		return 0
	}
	const minCallCount = 20
	rate := sim.scenario.Callers.Rate
	faultEnds := min(getSecondIndex(sim.scenario.Fault.Length), len(sim.timeline))
	return Peak(Load(sim.timeline[faultEnds:], rate), int(math.Ceil(float64(max(minCallCount, sim.scenario.Callers.GroupSize))/rate)))
}

// Load returns the attempts in each second, as multiples of the rate.
func Load(seconds []Second, rate float64) []float64 {
	load := make([]float64, len(seconds))
	for i, second := range seconds {
		load[i] = second.Attempts / rate
	}
	return load
}

// Peak returns the highest mean load over a window of seconds.
func Peak(load []float64, window int) (peak float64) {
	sum := 0.0
	for i := range load {
		sum += load[i]
		if i >= window {
			sum -= load[i-window]
		}
		peak = max(peak, sum/float64(window))
	}
	return peak
}

func computeMeanTimeline(scenario Scenario, runs []*simulation) []Second {
	mean := make([]Second, getSecondIndex(scenario.Duration))
	n := float64(len(runs))
	for _, sim := range runs {
		for i, second := range sim.timeline {
			if i == len(mean) {
				mean = append(mean, Second{})
			}
			mean[i].Calls += second.Calls / n
			mean[i].Attempts += second.Attempts / n
			mean[i].Succeeded += second.Succeeded / n
			mean[i].Failed += second.Failed / n
			mean[i].Backlog += second.Backlog / time.Duration(len(runs))
		}
	}
	return mean
}

// Speed times retry beside every peer, and prints the ratios as a Markdown table.
package main

import (
	"flag"
	"fmt"
	"log"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/retry/retry/retrysim/benchmarks/speed"
)

func main() {
	testing.Init()
	match := flag.String("rows", "", "run only the rows whose name matches this expression")
	rounds := flag.Int("rounds", 5, "how many times each contender runs; the median counts")
	if err := flag.Set("test.benchtime", "100ms"); err != nil {
		log.Fatal(err)
	}
	flag.Parse()
	matcher, err := regexp.Compile(*match)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("| Work | retry | Allocations | Floor | Peers, with how many times as long they take |\n|---|---|---|---|---|")
	for _, r := range speed.Rows() {
		if matcher.MatchString(r.Name) {
			report(r.Name, measure(r, max(*rounds, 1)))
		}
	}
}

type result struct {
	name   string
	ns     float64
	allocs int64
}

// measure interleaves the contenders, so that noise affects all equally.
func measure(r speed.Row, rounds int) []result {
	results, times := make([]result, len(r.Contenders)), make([][]float64, len(r.Contenders))
	for range rounds {
		for i, c := range r.Contenders {
			b := testing.Benchmark(r.Bench(c))
			if b.N == 0 {
				log.Fatalf("%s: %s did not run; are redis-server and memcached installed?", r.Name, c.Name)
			}
			times[i] = append(times[i], float64(b.T)/float64(b.N))
			slices.Sort(times[i])
			results[i] = result{c.Name, times[i][len(times[i])/2], b.AllocsPerOp()}
		}
	}
	return results
}

func report(name string, results []result) {
	ours, others := results[0], results[1:]
	slices.SortFunc(others, func(a, b result) int { return int(1000 * (a.ns - b.ns)) })
	var floor string
	var peers []string
	for _, r := range others {
		if r.name == speed.Floor {
			floor = duration(r.ns)
		} else {
			peers = append(peers, fmt.Sprintf("%s %sx", r.name, digits(r.ns/ours.ns)))
		}
	}
	fmt.Printf("| %s | %s | %d | %s | %s |\n", name, duration(ours.ns), ours.allocs, floor, strings.Join(peers, ", "))
}

func duration(ns float64) string {
	switch {
	case ns >= 1e6:
		return digits(ns/1e6) + " ms"
	case ns >= 1e3:
		return digits(ns/1e3) + " µs"
	default:
		return digits(ns) + " ns"
	}
}

func digits(f float64) string {
	switch {
	case f < 2:
		return fmt.Sprintf("%.2f", f)
	case f < 20:
		return fmt.Sprintf("%.1f", f)
	default:
		return fmt.Sprintf("%.0f", f)
	}
}

package main

import (
	"flag"
	"fmt"
	"net/http"

	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retrysim"
	"github.com/retry/retry/retrysim/internal/model"
	"github.com/retry/retry/retrysim/internal/suite"
)

// runFlags are what the user asked of run.
type runFlags struct {
	size            suite.Size
	seed            uint64
	config, service string
	scenario        string
	noBudget        bool
	json, plot      bool
}

func (f *runFlags) newFlagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("run", flag.ContinueOnError)
	defaults, minimum, maximum := suite.DefaultSize, suite.MinSize, suite.MaxSize
	flags.Float64Var(&f.size.Rate, "rate", defaults.Rate, fmt.Sprintf("`calls` a second from all the clients together, %v to %v", minimum.Rate, maximum.Rate))
	flags.IntVar(&f.size.Clients, "clients", defaults.Clients, fmt.Sprintf("the `number` of separate clients that share the calls, up to %v", maximum.Clients))
	flags.DurationVar(&f.size.Latency, "latency", defaults.Latency, fmt.Sprintf("how long a response takes, %v to %v", minimum.Latency, maximum.Latency))
	flags.Uint64Var(&f.seed, "seed", 0, "a `number` that fixes the arrivals and the server's failures, but not the clients' jitter")
	flags.StringVar(&f.config, "config", "", "take the policy from this settings `file`")
	flags.StringVar(&f.service, "service", "", "the `name` of the service in the settings file")
	flags.StringVar(&f.scenario, "scenario", "", "run only the scenario with this `name`")
	flags.BoolVar(&f.noBudget, "no-budget", false, "leave the retry budget out of your policy, as a plain Do does")
	flags.BoolVar(&f.json, "json", false, "write JSON in place of the table")
	flags.BoolVar(&f.plot, "plot", false, "also draw the load on the server over time")
	return flags
}

func formatRunHelp() string {
	var help outputBuffer
	help.printf(`Usage: retrysim run [flags] 'SCHEDULE'
       retrysim run [flags] -config FILE -service NAME

Runs your policy in the HTTP client through these scenarios, beside no retries
and the client's default:

`)
	var rows [][]string
	for _, s := range suite.All {
		rows = append(rows, []string{"  " + s.Name, s.Description})
	}
	help.printColumns(rows)
	help.printf("\n%s\nFlags:\n", modelDisclaimer)
	return help.String()
}

// A report is all that run found.
type report struct {
	policy      string // the user's, in words
	size        suite.Size
	seed        uint64
	comparisons []comparison
}

// A comparison is one scenario, run with each of the three policies.
type comparison struct {
	scenario                       suite.Entry
	user, noRetries, defaultClient retrysim.Result
}

// A labelledResult is one row of the table.
type labelledResult struct {
	label string
	retrysim.Result
}

func (t comparison) listResults() []labelledResult {
	return []labelledResult{{"yours", t.user}, {"no retries", t.noRetries}, {"default", t.defaultClient}}
}

func (a app) run(out *outputBuffer, args []string) error {
	var f runFlags
	operands, err := parseFlags(out, f.newFlagSet(), formatRunHelp(), args)
	if err != nil {
		return err
	}
	if f.json && f.plot {
		return usageError("-plot doesn't go with -json, which has the load of each second already")
	}
	if err := f.size.Check(); err != nil {
		return usageError(err.Error())
	}
	scenarios, err := selectScenarios(f.scenario)
	if err != nil {
		return err
	}
	user, err := selectPolicy(f, operands)
	if err != nil {
		return err
	}

	r := report{policy: user.describe(), size: f.size, seed: f.seed, comparisons: a.runScenarios(f, scenarios, user.wrap)}
	if f.json {
		return printJSON(out, r)
	}
	printReport(out, r, f.plot)
	return nil
}

func selectScenarios(name string) ([]suite.Entry, error) {
	if name == "" {
		return suite.All, nil
	}
	scenario, err := suite.Find(name)
	if err != nil {
		return nil, usageError(err.Error())
	}
	return []suite.Entry{scenario}, nil
}

// runScenarios runs one simulation at a time, which keeps the largest runs within a laptop's memory.
func (a app) runScenarios(f runFlags, scenarios []suite.Entry, user model.Wrap) (comparisons []comparison) {
	noRetries := func(base http.RoundTripper) http.RoundTripper { return base }
	defaultClient := func(base http.RoundTripper) http.RoundTripper { return &retryhttp.Transport{Base: base} }
	options := retrysim.Options{Rate: f.size.Rate, Clients: f.size.Clients, Latency: f.size.Latency, Seed: f.seed}

	progress := startProgress(a.stderr, a.progressDelay)
	defer progress.stop()
	for i, s := range scenarios {
		progress.setStep(fmt.Sprintf("Running %s (%d of %d)...", s.Name, i+1, len(scenarios)))
		comparisons = append(comparisons, comparison{
			scenario:      s,
			user:          retrysim.Play(a.t, s.Name, user, options),
			noRetries:     retrysim.Play(a.t, s.Name, noRetries, options),
			defaultClient: retrysim.Play(a.t, s.Name, defaultClient, options),
		})
	}
	return comparisons
}

// Retrysim shows what a retry policy will do, before you ship it.
//
// Usage:
//
//	retrysim explain 'SCHEDULE'
//	retrysim check FILE...
//	retrysim run [flags] 'SCHEDULE'
//	retrysim run [flags] -config FILE -service NAME
//
// Explain prints the delays of a schedule. Check validates settings files. Run
// simulates a policy in six failure scenarios, beside no retries and the default.
//
// The clients are real, but the servers are models. Use the figures to compare
// policies, not to predict what your service will do.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"testing"
	"time"

	"github.com/retry/retry/retrysim/internal/model"
)

const modelDisclaimer = `The clients are real, but the servers are models. Use the figures to compare
policies, not to predict what your service will do.
`

const usage = `retrysim shows what a retry policy will do, before you ship it.

Usage:
  retrysim explain 'SCHEDULE'               print its delays and its total wait
  retrysim check FILE...                    validate settings, and print them
  retrysim run 'SCHEDULE'                   simulate it in six failure scenarios
  retrysim run -config FILE -service NAME   do the same for a service's settings

Example:
  retrysim run 'Exponential(2).Cap(5s).Jitter(0.2).Limit(4)'

"retrysim run -h" lists the scenarios and the flags.

` + modelDisclaimer

func main() {
	// The arguments are ours, so package testing is given none.
	_ = flag.CommandLine.Parse(nil)
	model.Main(func(t *testing.T) {
		os.Exit(app{t: t, stdout: os.Stdout, stderr: os.Stderr, progressDelay: progressDelay}.main(os.Args[1:]))
	})
}

// An app is one run of the program.
type app struct {
	t              *testing.T // the fake clock needs one
	stdout, stderr io.Writer
	progressDelay  time.Duration // before progress is shown
}

// A usageError is an invalid flag or argument.
type usageError string

func (e usageError) Error() string { return string(e) }

// main returns the exit status: 1 for bad input, and 2 for bad usage.
func (a app) main(args []string) int {
	if len(args) == 0 {
		_, _ = io.WriteString(a.stderr, usage)
		return 2
	}
	// Output is gathered first, so that there is one write to check.
	var out outputBuffer
	err := a.dispatch(&out, args[0], args[1:])
	_, writeErr := io.WriteString(a.stdout, out.String())
	err = errors.Join(err, writeErr)
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if _, ok := errors.AsType[usageError](err); ok {
		_, _ = fmt.Fprintf(a.stderr, "retrysim: %v\nRun \"retrysim help\" for usage.\n", err)
		return 2
	}
	_, _ = fmt.Fprintln(a.stderr, err)
	return 1
}

func (a app) dispatch(out *outputBuffer, command string, args []string) error {
	switch command {
	case "explain":
		return explainSchedule(out, args)
	case "check":
		return checkFiles(out, args)
	case "run":
		return a.run(out, args)
	case "help", "-h", "-help", "--help":
		if len(args) == 1 && args[0] != command {
			return a.dispatch(out, args[0], []string{"-h"})
		}
		out.printf("%s", usage)
		return nil
	default:
		return usageError(fmt.Sprintf("unknown command %q; the commands are explain, check and run", command))
	}
}

// parseFlags reads flags that come before or after the operands, and returns the
// operands. For -h it prints the help and the flags, and returns flag.ErrHelp.
func parseFlags(out *outputBuffer, flags *flag.FlagSet, help string, args []string) (operands []string, _ error) {
	flags.SetOutput(io.Discard)
	for {
		err := flags.Parse(args)
		switch {
		case errors.Is(err, flag.ErrHelp):
			out.printf("%s", help)
			flags.SetOutput(out)
			flags.PrintDefaults()
			return nil, err
		case err != nil:
			return nil, usageError(err.Error())
		case flags.NArg() == 0:
			return operands, nil
		}
		operands, args = append(operands, flags.Arg(0)), flags.Args()[1:]
	}
}

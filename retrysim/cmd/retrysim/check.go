package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/retry/retry/retryconfig"
)

const checkHelp = `Usage: retrysim check FILE...

Validates settings files, and prints each service's settings after inheritance.
For an invalid file it prints the line and the cause, and exits with 1.
It connects to no store, and doesn't check the names of stores.
`

func checkFiles(out *outputBuffer, args []string) error {
	paths, err := parseFlags(out, flag.NewFlagSet("check", flag.ContinueOnError), checkHelp, args)
	if err != nil {
		return err
	}
	if len(paths) == 0 {
		return usageError("check takes the path of a settings file")
	}
	var errs []error
	for _, path := range paths {
		file, err := loadFile(path)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		out.printf("# %q is valid. Settings that are left at their defaults aren't shown.\n%s", path, file.Describe())
	}
	return errors.Join(errs...)
}

func loadFile(path string) (retryconfig.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return retryconfig.File{}, fmt.Errorf("retrysim: %w", err)
	}
	defer f.Close()
	file, err := retryconfig.Load(f)
	if err != nil {
		return retryconfig.File{}, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

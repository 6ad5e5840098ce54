// This program uses retrysim as an outsider would. Play needs a test, so that
// part is in main_test.go.
package main

import (
	"fmt"
	"log"
	"slices"

	"github.com/retry/retry/retrysim"
)

func main() {
	if !slices.Contains(retrysim.Scenarios(), "flaky") {
		log.Panic(retrysim.Scenarios())
	}
	fmt.Println("ok")
}

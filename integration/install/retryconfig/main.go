// This program uses retryconfig as an outsider would.
package main

import (
	"fmt"
	"log"
	"strings"

	"github.com/retry/retry/retryconfig"
)

func main() {
	file, err := retryconfig.Load(strings.NewReader("services: {ok: {max_elapsed: 1s}}"))
	if err != nil {
		log.Fatal(err)
	}
	registry, err := file.Build(retryconfig.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(registry.Breaker("ok").Name)
}

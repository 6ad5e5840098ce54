package retryconfig_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
)

func ExampleRegistry_Update() {
	file, err := retryconfig.Load(strings.NewReader(`services: {payments: {max_elapsed: 20s}}`))
	if err != nil {
		log.Fatal(err)
	}
	registry, err := file.Build(retryconfig.Options{})
	if err != nil {
		log.Fatal(err)
	}
	breaker := registry.Breaker("payments")
	breaker.SetMode(retry.ForceOpen) // an operator opens it

	file, err = retryconfig.Load(strings.NewReader(`services: {payments: {max_elapsed: 5s}}`))
	if err != nil {
		log.Fatal(err)
	}
	if err := registry.Update(file); err != nil {
		log.Fatal(err)
	}
	fmt.Println(registry.Policy("payments").MaxElapsed, breaker.State())
	// Output: 5s open
}

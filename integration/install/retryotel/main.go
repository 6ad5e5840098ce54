// This program uses retryotel as an outsider would.
package main

import (
	"fmt"
	"log"

	"github.com/retry/retry"
	"github.com/retry/retry/retryotel"
)

func main() {
	hook, err := retryotel.Hook(nil)
	if err != nil {
		log.Fatal(err)
	}
	(&retry.Breaker{OnEvent: hook}).SetMode(retry.ForceOpen)
	fmt.Println("ok")
}

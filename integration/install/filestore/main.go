// This program uses filestore as an outsider would.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/retry/retry"
	"github.com/retry/retry/store/filestore"
)

func main() {
	b := retry.Breaker{Name: "db", Store: filestore.New("breakers")}
	if err := b.Sync(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok")
}

// This program uses memcachestore as an outsider would.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retry/retry"
	"github.com/retry/retry/store/memcachestore"
)

func main() {
	b := retry.Breaker{Name: "db", Store: memcachestore.New(memcache.New(os.Getenv("MEMCACHED")))}
	if err := b.Sync(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok")
}

// This program uses redisstore as an outsider would.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
	"github.com/retry/retry/store/redisstore"
)

func main() {
	b := retry.Breaker{Name: "db", Store: redisstore.New(redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS")}))}
	if err := b.Sync(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok")
}

// Memory prints what each of 100,000 sleeping retries or idle breakers takes,
// as a Markdown table. Each row is measured in a process of its own.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"runtime"
	"time"

	"github.com/retry/retry/retrysim/benchmarks/speed"
)

const count = 100_000

func main() {
	row := flag.Int("row", -1, "measure just this row")
	flag.Parse()
	residents := speed.Residents(newCancellableContext())
	if *row >= 0 {
		measure(residents[*row])
		return
	}
	fmt.Println("| Bytes for each | Heap | Stack |\n|---|---|---|")
	for i := range residents {
		cmd := exec.CommandContext(context.Background(), os.Args[0], fmt.Sprint("-row=", i))
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			log.Fatal(err)
		}
	}
}

func newCancellableContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	time.AfterFunc(time.Hour, cancel)
	return ctx
}

func measure(r speed.Resident) {
	kept := make([]any, count)
	before := readSettledStats()
	for i := range kept {
		kept[i] = r.Make()
	}
	time.Sleep(time.Second) // for the goroutines to fall asleep
	after := readSettledStats()
	runtime.KeepAlive(kept)
	each := func(after, before uint64) int64 { return max(int64(after-before), 0) / count }
	fmt.Printf("| %s | %d | %d |\n", r.Name, each(after.HeapAlloc, before.HeapAlloc), each(after.StackInuse, before.StackInuse))
}

func readSettledStats() (stats runtime.MemStats) {
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats
}

package scenario

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// RunParallel calls run for each number below n, on as many goroutines as there are cores.
func RunParallel(n int, run func(i int)) {
	// A simulation allocates much and retains little, so the collector would run constantly.
	defer debug.SetGCPercent(debug.SetGCPercent(800))
	var next atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for {
				i := int(next.Add(1)) - 1
				if i >= n {
					return
				}
				run(i)
			}
		})
	}
	workers.Wait()
}

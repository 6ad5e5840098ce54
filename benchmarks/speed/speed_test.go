package speed

import "testing"

// Benchmark is the rows for go test, to profile one or to feed benchstat.
func Benchmark(b *testing.B) {
	for _, r := range Rows() {
		for _, c := range r.Contenders {
			b.Run(r.Name+"/"+c.Name, r.Bench(c))
		}
	}
}

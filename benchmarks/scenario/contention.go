package scenario

import (
	"container/heap"
	"math"
	"math/rand/v2"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retrysim/internal/model"
)

// A Backoff is a schedule of the contention model.
type Backoff struct {
	Name     string
	Schedule retry.Schedule
}

var doubling = retry.Exponential(2).From(10 * time.Millisecond).Cap(2 * time.Second)

// Backoffs are those of AWS's article "Exponential Backoff And Jitter".
var Backoffs = []Backoff{{"None", retry.Constant(0)}, {"Exponential", doubling}, {"Full jitter", doubling.FullJitter()}}

// Trials is enough for a steady mean. Few clients vary the most, and cost the least.
func Trials(clients int) int { return max(200_000/(clients*clients), 30) }

// Contention runs that article's model. The clients start together, and each
// must write once to one versioned row: it reads the version, writes with it,
// and on a conflict backs off and reads again. A one-way message takes
// |Normal(10, 2)| ms. The result is the mean, over the trials, of the writes and
// of the time until the last client is done.
func Contention(s retry.Schedule, clients, trials int) (writes float64, done time.Duration) {
	rng := rand.New(rand.NewPCG(1, uint64(clients)))
	sampleLatency := func() time.Duration { return model.Seconds(math.Abs(10+2*rng.NormFloat64()) / 1000) }
	for range trials {
		pending, version := &messages{}, 0
		for range clients {
			heap.Push(pending, &message{arrives: sampleLatency(), schedule: s.Seed(rng.Uint64())})
		}
		for pending.Len() > 0 {
			switch m := (*pending)[0]; {
			case !m.write:
				m.write, m.version, m.arrives = true, version, m.arrives+sampleLatency()+sampleLatency()
			case m.version != version:
				writes++
				m.conflicts++
				wait, _ := m.schedule.Delay(m.conflicts)
				m.write, m.arrives = false, m.arrives+sampleLatency()+wait+sampleLatency()
			default:
				writes++
				version++
				if heap.Pop(pending); version == clients {
					done += m.arrives + sampleLatency()
				}
				continue
			}
			heap.Fix(pending, 0)
		}
	}
	return writes / float64(trials), done / time.Duration(trials)
}

// A message is a client's read or write, on its way to the row.
type message struct {
	arrives            time.Duration
	write              bool
	version, conflicts int
	schedule           retry.Schedule
}

type messages []*message

func (q *messages) Len() int           { return len(*q) }
func (q *messages) Less(i, j int) bool { return (*q)[i].arrives < (*q)[j].arrives }
func (q *messages) Swap(i, j int)      { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }
func (q *messages) Push(m any)         { *q = append(*q, m.(*message)) }

func (q *messages) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}

package main

import (
	"fmt"
	"io"
	"sync"
	"time"
)

// progressDelay is how long a run may take before it shows its progress.
const progressDelay = 2 * time.Second

// A progress prints a line for each step of a run, once the run has proved long.
type progress struct {
	w     io.Writer
	timer *time.Timer

	mu      sync.Mutex
	step    string
	showing bool
	stopped bool
}

func startProgress(w io.Writer, delay time.Duration) *progress {
	p := &progress{w: w}
	p.timer = time.AfterFunc(delay, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.stopped {
			p.showing = true
			p.printStep()
		}
	})
	return p
}

func (p *progress) setStep(step string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.step = step
	if p.showing {
		p.printStep()
	}
}

func (p *progress) printStep() { _, _ = fmt.Fprintln(p.w, p.step) }

func (p *progress) stop() {
	p.timer.Stop()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
}

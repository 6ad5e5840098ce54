package sharedstate

import (
	"errors"
	"reflect"
	"sync"
	"time"
)

// Each sync may hold a connection for as long as its store is unresponsive, so
// these limit the syncs in flight.
const (
	maxPerStore   = 64
	maxPerProcess = 256 // for a program that makes a Store for each breaker
)

var (
	errTooManySyncs      = errors.New("too many syncs with the store are in flight")
	errStoreUnresponsive = errors.New("the store has responded to none of the syncs in flight")
)

// semaphores has a semaphore for each store with a sync in flight. It holds no channel
// or timer, since those can't be shared among synctest bubbles.
var semaphores = struct {
	sync.Mutex
	byStore  map[any]*semaphore
	inFlight int
}{byStore: map[any]*semaphore{}}

type semaphore struct {
	key          any
	inFlight     int
	lastResponse time.Time // when a sync last succeeded, or else when the first started
}

// acquireSemaphore acquires a permit for one sync with store. errTooManySyncs is
// retryable.
func acquireSemaphore(store Store) (*semaphore, error) {
	var key any = store
	if !reflect.ValueOf(store).Comparable() {
		key = reflect.TypeOf(store)
	}
	semaphores.Lock()
	defer semaphores.Unlock()
	s := semaphores.byStore[key]
	if s == nil {
		s = &semaphore{key: key, lastResponse: time.Now()}
	}
	switch {
	case s.inFlight >= maxPerStore && time.Since(s.lastResponse) >= syncInterval:
		return nil, errStoreUnresponsive
	case s.inFlight >= maxPerStore || semaphores.inFlight >= maxPerProcess:
		return nil, errTooManySyncs
	}
	semaphores.byStore[key] = s
	s.inFlight++
	semaphores.inFlight++
	return s, nil
}

func (s *semaphore) release(hasSucceeded bool) {
	semaphores.Lock()
	defer semaphores.Unlock()
	if hasSucceeded {
		s.lastResponse = time.Now()
	}
	s.inFlight--
	semaphores.inFlight--
	if s.inFlight == 0 {
		delete(semaphores.byStore, s.key)
	}
}

package generated

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/retry/retry/retrysim/internal/model"
)

// A Cache holds the results of the other clients, so that only ours runs again
// after a change to it. The zero value is empty. Delete a saved cache when a
// generator, the model or a peer changes.
type Cache struct {
	mu      sync.Mutex
	results map[string]model.Result
	isDirty bool
}

// LoadCache reads a saved cache. A missing file is an empty cache.
func LoadCache(path string) (*Cache, error) {
	cache := new(Cache)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return cache, nil
	}
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(data, &cache.results); err != nil {
		return nil, fmt.Errorf("reading %s: %w", path, err)
	}
	return cache, nil
}

// Save writes the cache, if it has gained any results.
func (c *Cache) Save(path string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isDirty {
		return nil
	}
	data, err := json.Marshal(c.results)
	if err != nil {
		return err
	}
	// Another run may be reading the file, so it is replaced atomically.
	temporaryPath := fmt.Sprintf("%s.%d", path, os.Getpid())
	if err := os.WriteFile(temporaryPath, data, 0o644); err != nil {
		return err
	}
	return os.Rename(temporaryPath, path)
}

func (c *Cache) getOrRun(key string, run func() model.Result) model.Result {
	c.mu.Lock()
	result, ok := c.results[key]
	c.mu.Unlock()
	if ok {
		return result
	}

	result = run()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.results == nil {
		c.results = map[string]model.Result{}
	}
	c.results[key], c.isDirty = result, true
	return result
}

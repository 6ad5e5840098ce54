package retryconfig

import "slices"

const (
	maxDependencies = 64 // in one depends_on
	// maxLinks bounds the time and memory of a file's breakers, each of which
	// follows its dependencies to the end. A chain of n has n²/2 links in all.
	maxLinks = 1_000_000
)

// linkDependencies checks every depends_on. A name that appears only there
// becomes a service, so that its breaker is never dropped.
func (f *File) linkDependencies(hasFallback bool) error {
	for _, s := range f.listServices() {
		for _, name := range s.dependsOn {
			if f.byName[name] != nil {
				continue
			}
			if !hasFallback || name == "*" || name == "" {
				return s.dependsOnValue.errorf("there is no service %q", name)
			}
			f.addService(name)
		}
	}
	walk := dependencyWalk{file: f, reachedFrom: map[*service]*service{}}
	for _, s := range f.listServices() {
		err := walk.visitDependencies(s, s)
		if err != nil {
			return err
		}
	}
	return nil
}

// A dependencyWalk follows depends_on from each service in turn, to count the
// links and to find cycles.
type dependencyWalk struct {
	file        *File
	linkCount   int
	reachedFrom map[*service]*service // the latest start that led to each service
	path        []string              // from the start to the service being visited
}

func (w *dependencyWalk) visitDependencies(start, s *service) error {
	w.reachedFrom[s] = start
	w.path = append(w.path, s.name)
	w.linkCount += len(s.dependsOn)
	if w.linkCount > maxLinks {
		return start.dependsOnValue.errorf("the chains of dependencies are too long: followed from every service, they pass the limit of %d links", maxLinks)
	}
	for _, name := range s.dependsOn {
		next := w.file.byName[name]
		if next == start {
			return s.dependsOnValue.errorf("there is a cycle: %q", abbreviateNames(append(w.path, name)))
		}
		if w.reachedFrom[next] == start {
			continue
		}
		err := w.visitDependencies(start, next)
		if err != nil {
			return err
		}
	}
	w.path = w.path[:len(w.path)-1]
	return nil
}

// abbreviateNames omits the middle of a list that is too long for a message.
func abbreviateNames(names []string) []string {
	const ends = 5
	if len(names) <= 2*ends+1 {
		return names
	}
	return slices.Concat(names[:ends], []string{"..."}, names[len(names)-ends:])
}

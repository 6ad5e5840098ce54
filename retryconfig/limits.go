package retryconfig

import "go.yaml.in/yaml/v4"

// These keep a small file from costing much time or memory.
const (
	maxBytes          = 1 << 20
	maxExpandedBytes  = 4 << 20  // with aliases expanded
	maxInheritedBytes = 32 << 20 // of "*", counted once for each service
	maxDepth          = 64
)

// checkExpansion bounds the work that aliases can cause, and rejects a cycle.
func checkExpansion(root *yaml.Node) error {
	if !isWithinLimits(maxExpandedBytes, root) {
		return value{node: root}.errorf("with its aliases expanded, the file is past the limit of 4 MiB or 64 levels")
	}
	return nil
}

// checkInheritance bounds the work that a huge "*" can cause.
func checkInheritance(fallback value, services int) error {
	if !isWithinLimits(maxInheritedBytes/services, fallback.node) {
		return fallback.asService().errorf("copied to each of %d services, these settings are past the limit of 32 MiB", services)
	}
	return nil
}

// isWithinLimits reports whether root, with its aliases expanded, is within about this
// many bytes and within maxDepth.
func isWithinLimits(bytes int, root *yaml.Node) bool {
	var walk func(n *yaml.Node, depth int)
	walk = func(n *yaml.Node, depth int) {
		n = resolveAlias(n)
		bytes -= 2 + len(n.Value)
		if depth == maxDepth {
			bytes = -1
		}
		for i := 0; i < len(n.Content) && bytes >= 0; i++ {
			walk(n.Content[i], depth+1)
		}
	}
	walk(root, 0)
	return bytes >= 0
}

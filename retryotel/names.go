package retryotel

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/retry/retry/retryclient"
)

// Names often come from hosts or tenants, so their number may be unbounded.
const maxNames = 200

const nameKey = attribute.Key("retry.name")

// nameAttributes are the attributes for one name, allocated once.
type nameAttributes struct {
	name     attribute.KeyValue
	plain    []metric.AddOption
	byReason [len(reasons)][]metric.AddOption
}

var overflowAttributes = newNameAttributes("_OTHER")

func newNameAttributes(name string) *nameAttributes {
	attributes := &nameAttributes{name: nameKey.String(name)}
	attributes.plain = []metric.AddOption{metric.WithAttributes(attributes.name)}
	for i, reason := range reasons {
		attributes.byReason[i] = []metric.AddOption{metric.WithAttributes(attributes.name, attribute.String("retry.reason", reason.name))}
	}
	return attributes
}

// attributeCache holds the attributes of the first maxNames names that counters see.
type attributeCache struct {
	known sync.Map // of *nameAttributes, by sanitized name
	count atomic.Int32
	mu    sync.Mutex // for adding
}

func (n *attributeCache) getAttributes(name string) *nameAttributes {
	if attributes, ok := n.known.Load(name); ok {
		return attributes.(*nameAttributes)
	}
	name = sanitizeName(name)
	if attributes, ok := n.known.Load(name); ok {
		return attributes.(*nameAttributes)
	}
	if n.count.Load() >= maxNames {
		return overflowAttributes
	}
	return n.add(name)
}

func (n *attributeCache) add(name string) *nameAttributes {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.count.Load() >= maxNames {
		return overflowAttributes
	}
	attributes, known := n.known.LoadOrStore(name, newNameAttributes(name))
	if !known {
		n.count.Add(1)
	}
	return attributes.(*nameAttributes)
}

// sanitizeName truncates a name to 128 characters of valid UTF-8. In case it is a URL,
// it also removes the query and the user info.
func sanitizeName(name string) string {
	name = retryclient.RedactName(name)
	if len(name) > 128 {
		name = fmt.Sprintf("%.128s", name)
	}
	return strings.ToValidUTF8(name, "\uFFFD")
}

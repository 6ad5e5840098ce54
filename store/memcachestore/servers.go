package memcachestore

import (
	"hash/crc32"
	"net"
	"slices"
	"strings"

	"github.com/bradfitz/gomemcache/memcache"
)

// Servers returns a selector for [memcache.NewFromSelector]. Each address is a
// host and port, or the path of a Unix socket.
//
// Use it in place of [memcache.New], for two reasons. It resolves a name for each
// new connection, so the client recovers from a DNS failure and follows a server
// that moves. And it picks the same server for a key whatever the order of the
// list, so processes share as long as they use the same address strings.
func Servers(addresses ...string) memcache.ServerSelector {
	return serverSelector(slices.Sorted(slices.Values(addresses)))
}

type serverSelector []string

// PickServer picks as gomemcache does, so a list that was sorted keeps its records.
func (s serverSelector) PickServer(key string) (net.Addr, error) {
	if len(s) == 0 {
		return nil, memcache.ErrNoServers
	}
	return address(s[crc32.ChecksumIEEE([]byte(key))%uint32(len(s))]), nil
}

func (s serverSelector) Each(visit func(net.Addr) error) error {
	for _, server := range s {
		if err := visit(address(server)); err != nil {
			return err
		}
	}
	return nil
}

// An address is left unresolved until the client dials it.
type address string

func (a address) String() string { return string(a) }

func (a address) Network() string {
	if strings.Contains(string(a), "/") {
		return "unix"
	}
	return "tcp"
}

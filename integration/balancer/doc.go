// Package balancer tests the HTTP client's resolvers against TLS servers that the tests
// start on 127.0.0.1, 127.0.0.2 and 127.0.0.3. It isn't published.
package balancer

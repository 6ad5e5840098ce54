// Package sdk runs the HTTP client under real SDKs and clients. Their requests go
// through toxiproxy to nginx and other servers that the tests start on loopback.
package sdk

// Package connect is a recipe: a unary Connect interceptor built on retryclient.
// Run its tests with:
//
//	go test -tags integration ./integration/connect
package connect

// Package postgres holds the PostgreSQL recipe of docs/recipes.md, and the tests
// that need a real PostgreSQL server. Run them with:
//
//	go test -tags integration ./integration/postgres
package postgres

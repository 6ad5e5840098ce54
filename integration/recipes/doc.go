// Package recipes holds the code of docs/recipes.md, one recipe to a file, so that
// tests can run it. The tests in integration/docs check that the page links to each
// file, and that its excerpts match. The PostgreSQL and Connect recipes are in
// integration/postgres and integration/connect.
package recipes

package docs_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/retry/retry/retryhttp" // so that a change to it reruns the programs
)

// findPageBlocks returns the fenced code of one language in one page, in order.
func findPageBlocks(t *testing.T, page, language string) (found []string) {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + page)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllSubmatch(text, -1) {
		found = append(found, string(match[1]))
	}
	require.NotEmpty(t, found)
	return found
}

// runGoCommand runs the go command on one file, and returns what it prints.
func runGoCommand(t *testing.T, verb, file, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), file)
	require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
	output, err := exec.CommandContext(t.Context(), "go", verb, path).CombinedOutput()
	require.NoError(t, err, "%s\n%s", output, source)
	return string(output)
}

// A program is the main.go of a reader who follows the steps.
type program struct {
	imports, types string
	funcs          map[string]string
}

// applyBlock adds a block's declarations to p. A function replaces the one of that
// name, and a block with a package clause replaces everything.
func (p *program) applyBlock(t *testing.T, block string) {
	t.Helper()
	if strings.HasPrefix(block, "package ") {
		*p = program{funcs: map[string]string{}}
	} else {
		block = "package main\n" + block
	}
	file, err := parser.ParseFile(token.NewFileSet(), "", block, 0)
	require.NoError(t, err)
	for _, declaration := range file.Decls {
		text := block[declaration.Pos()-1:declaration.End()-1] + "\n"
		function, isFunction := declaration.(*ast.FuncDecl)
		switch {
		case isFunction:
			p.funcs[function.Name.Name] = text
		case strings.HasPrefix(text, "import"):
			p.imports += text
		default:
			p.types += text
		}
	}
}

func (p *program) formatSource() string {
	return "package main\n" + p.imports + p.types + strings.Join(slices.Sorted(maps.Values(p.funcs)), "")
}

func TestGettingStarted_StepsPrintDocumentedOutput(t *testing.T) {
	steps, outputs := findPageBlocks(t, "getting-started.md", "go"), findPageBlocks(t, "getting-started.md", "text")
	require.Len(t, outputs, len(steps))
	var p program
	for i, step := range steps {
		p.applyBlock(t, step)
		assert.Equal(t, outputs[i], runGoCommand(t, "run", "main.go", p.formatSource()), "step %d", i+1)
	}
}

func TestTestingPage_TestsPass(t *testing.T) {
	const header = `package page
import ("context"; "errors"; "net/http"; "net/http/httptest"; "testing"; "testing/synctest"; "time")
import ("github.com/retry/retry"; "github.com/retry/retry/retryhttp")
`
	output := runGoCommand(t, "test", "page_test.go", header+strings.Join(findPageBlocks(t, "testing.md", "go"), ""))
	assert.NotContains(t, output, "no tests to run")
}

// The packages recipes, postgres and connect compile and run the recipes.
func TestRecipesPage_MatchesTestedCode(t *testing.T) {
	page, err := os.ReadFile("../../docs/recipes.md")
	require.NoError(t, err)
	var testedCode string
	for _, directory := range []string{"recipes", "postgres", "connect"} {
		paths, err := filepath.Glob("../" + directory + "/*.go")
		require.NoError(t, err)
		for _, path := range paths {
			if strings.HasSuffix(path, "_test.go") || filepath.Base(path) == "doc.go" {
				continue
			}
			assert.True(t, strings.Contains(string(page), "](../integration"+path[len(".."):]+")"), "no link to %s", path) //nolint:testifylint // Contains would print the whole text
			source, err := os.ReadFile(path)
			require.NoError(t, err)
			testedCode += string(source)
		}
	}
	// An excerpt may be indented differently.
	normalizeSpace := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	for _, block := range findPageBlocks(t, "recipes.md", "go") {
		assert.True(t, strings.Contains(normalizeSpace(testedCode), normalizeSpace(block)), "not an excerpt of a recipe:\n%s", block) //nolint:testifylint // Contains would print the whole text
	}
}

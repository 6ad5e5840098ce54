// Package imports_test checks the rules for which package may import which.
package imports_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const rootModule = "github.com/retry/retry"

var repository = os.DirFS("../..")

// A fileImport is one import of one Go file, under any build tag.
type fileImport struct {
	file       string // relative to the repository
	module     string // the directory of the file's go.mod
	importPath string
}

func (i fileImport) isInTest() bool { return strings.HasSuffix(i.file, "_test.go") }

func findModuleDirectory(file string) string {
	directory := path.Dir(file)
	if _, err := fs.Stat(repository, path.Join(directory, "go.mod")); err == nil || directory == "." {
		return directory
	}
	return findModuleDirectory(directory)
}

// listPublishedImports returns every import in the published modules.
func listPublishedImports(t *testing.T) (imports []fileImport) {
	t.Helper()
	err := fs.WalkDir(repository, ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (slices.Contains([]string{".git", "integration", "benchmarks"}, file) || entry.Name() == "testdata"):
			return fs.SkipDir
		case path.Ext(file) != ".go":
			return nil
		}
		source, err := fs.ReadFile(repository, file)
		require.NoError(t, err)
		syntax, err := parser.ParseFile(token.NewFileSet(), file, source, parser.ImportsOnly)
		require.NoError(t, err)
		for _, spec := range syntax.Imports {
			importPath, err := strconv.Unquote(spec.Path.Value)
			require.NoError(t, err)
			imports = append(imports, fileImport{file, findModuleDirectory(file), importPath})
		}
		return nil
	})
	require.NoError(t, err)
	require.NotEmpty(t, imports)
	return imports
}

// A user may combine a nested module with a later root, whose internal packages differ.
func TestNestedModules_ImportNoInternalPackageOfRoot(t *testing.T) {
	for _, i := range listPublishedImports(t) {
		if i.module != "." {
			assert.NotContains(t, i.importPath, rootModule+"/internal/", i.file)
		}
	}
}

func TestInternalPackages_DoNotImportRoot(t *testing.T) {
	for _, i := range listPublishedImports(t) {
		if strings.HasPrefix(i.file, "internal/") && !i.isInTest() {
			assert.NotEqual(t, rootModule, i.importPath, i.file)
		}
	}
}

func TestRootModule_ImportsOnlyStandardLibrary(t *testing.T) {
	for _, i := range listPublishedImports(t) {
		if i.module == "." && !i.isInTest() && !strings.HasPrefix(i.importPath, rootModule) {
			firstElement, _, _ := strings.Cut(i.importPath, "/")
			assert.NotContains(t, firstElement, ".", "%s imports %s", i.file, i.importPath)
		}
	}
}

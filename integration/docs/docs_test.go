// Package docs_test checks the README and the manual: their Go code compiles,
// their settings load, and their links resolve.
package docs_test

import (
	"fmt"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	_ "github.com/bradfitz/gomemcache/memcache" // the blank imports keep these modules in go.mod
	_ "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"golang.org/x/tools/go/packages"

	"github.com/retry/retry/retryconfig"
)

// imports are the packages that a block of code may use without importing them.
const imports = `import (
	"context"; "crypto/rand"; "database/sql"; "errors"; "flag"; "fmt"; "io"; "io/fs"; "log"; "log/slog"
	"net/http"; "net/http/httptest"; "os"; "path/filepath"; "strings"; "testing"; "testing/synctest"; "time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/retry/retry"
	"github.com/retry/retry/retryclient"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retrygrpc"
	"github.com/retry/retry/retryhttp"
	"github.com/retry/retry/retryotel"
	"github.com/retry/retry/retrysim"
	"github.com/retry/retry/store/filestore"
	"github.com/retry/retry/store/memcachestore"
	"github.com/retry/retry/store/redisstore"
	"github.com/retry/retry/store/storetest"
)
`

// declarations stand for the reader's own program.
const declarations = `
type User struct{ Name string }
type Job struct{ Done bool }
var (
	ctx                             context.Context
	s                               retry.Schedule
	db                              retry.Breaker
	err                             error
	fetchUser                       retry.Op[User]
	fetchJob                        retry.Op[Job]
	ping, upload                    func(context.Context) error
	isTransient, isConflict         func(error) bool
	watch                           func(context.Context) (events int, err error)
	cachedUser                      func(context.Context, error) (User, error)
	newMyStore                      func() retry.Store
	req                             *http.Request
	registry                        *retryconfig.Registry
)
`

func readPages(t *testing.T) map[string]string {
	t.Helper()
	texts := map[string]string{}
	for _, pattern := range []string{"../../*.md", "../../docs/*.md"} {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, paths)
		for _, path := range paths {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			texts[path] = string(text)
		}
	}
	return texts
}

// findBlocks returns the fenced code of one language, by file and line.
func findBlocks(t *testing.T, language string) map[string]string {
	t.Helper()
	fence, found := regexp.MustCompile("(?s)```"+language+"\n(.*?)```"), map[string]string{}
	for path, text := range readPages(t) {
		for _, match := range fence.FindAllStringSubmatchIndex(text, -1) {
			found[fmt.Sprint(filepath.Base(path), ":", strings.Count(text[:match[2]], "\n")+1)] = text[match[2]:match[3]]
		}
	}
	require.NotEmpty(t, found)
	return found
}

func TestGoBlocks_Compile(t *testing.T) {
	dir, err := filepath.Abs("snippets")
	require.NoError(t, err)
	const header = "package snippets\n" + imports
	files := map[string][]byte{filepath.Join(dir, "givens.go"): []byte(header + declarations)}
	for location, code := range findBlocks(t, "go") {
		if strings.HasPrefix(location, "getting-started.md") || strings.HasPrefix(location, "recipes.md") {
			continue // programs_test.go checks these
		}
		code = "\n//line " + location + "\n" + code
		if _, err := parser.ParseFile(token.NewFileSet(), "", header+code, 0); err != nil || !strings.Contains(code, "\nfunc ") {
			code = "func _() error {" + code + "return nil\n}"
		}
		files[filepath.Join(dir, fmt.Sprint("block", len(files), ".go"))] = []byte(header + code)
	}
	loaded, err := packages.Load(&packages.Config{Mode: packages.LoadSyntax, Overlay: files}, dir)
	require.NoError(t, err)
	require.Len(t, loaded[0].Syntax, len(files))
	// A block may leave a result, or an import, unused.
	unused := regexp.MustCompile(`declared and not used|imported (as \w+ )?and not used|^# `)
	for _, e := range loaded[0].Errors {
		assert.Regexp(t, unused, e.Msg, e.Pos)
	}
}

func TestYAMLBlocks_Load(t *testing.T) {
	for location, text := range findBlocks(t, "yaml") {
		_, err := retryconfig.Load(strings.NewReader(text))
		assert.NoError(t, err, location)
	}
}

func TestLinks_Resolve(t *testing.T) {
	link := regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`)
	code := regexp.MustCompile("(?s)```.*?```|`[^`\n]+`")
	for path, text := range readPages(t) {
		for _, match := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			target := path
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(path), match[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if match[2] != "" {
				content, err := os.ReadFile(target)
				require.NoError(t, err, path)
				heading := regexp.MustCompile("(?im)^#+ " + strings.ReplaceAll(match[2], "-", "[ -]") + "$")
				assert.True(t, heading.Match(content), "%s: %s has no such heading", path, match[0])
			}
		}
	}
}

//go:build integration

// Package install_test installs each published module into a fresh module, as a
// user would, and runs the program in the directory of that name. It reads the
// commit HEAD, not the working tree, so run it after committing.
package install_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry/integration/testserver"
)

const rootModule = "github.com/retry/retry"

var publishedModules = []string{"", "/store/filestore", "/store/memcachestore", "/store/redisstore", "/retryconfig", "/retrygrpc", "/retryotel", "/retrysim"}

func runCommand(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", command, &stderr)
	return strings.TrimSpace(string(out))
}

// installAndRun returns the version that it got.
func installAndRun(t *testing.T, module, version string, env []string) string {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(path.Base(module))))
	runCommand(t, dir, env, "go", "mod", "init", "example.com/user")
	runCommand(t, dir, env, "go", "get", module+"@"+version)
	runCommand(t, dir, env, "go", "mod", "tidy")
	assert.Equal(t, "ok", runCommand(t, dir, env, "go", "run", "-trimpath", "."))
	if _, err := os.Stat(filepath.Join(dir, "main_test.go")); err == nil {
		runCommand(t, dir, env, "go", "test", "-trimpath", ".")
	}
	return runCommand(t, dir, env, "go", "list", "-m", "-f", "{{.Version}}", module)
}

func TestModules_InstallIndependently(t *testing.T) {
	clone := runCommand(t, ".", nil, "git", "rev-parse", "--show-toplevel")
	commit := runCommand(t, ".", nil, "git", "rev-parse", "HEAD")
	proxyList := "file://" + runCommand(t, ".", nil, "go", "env", "GOMODCACHE") + "/cache/download," + runCommand(t, ".", nil, "go", "env", "GOPROXY")
	commonEnv := []string{"GOWORK=off", "GOFLAGS=-modcacherw", "REDIS=" + testserver.Redis(t).Addr, "MEMCACHED=" + testserver.Memcached(t).Addr}

	// Installing from git builds the zips, and leaves them laid out as a proxy.
	gitCache := t.TempDir()
	fromGit := append([]string{
		"GOMODCACHE=" + gitCache, "GOPROXY=" + proxyList, "GOPRIVATE=" + rootModule,
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + clone + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + rootModule,
	}, commonEnv...)
	fromZip := append([]string{
		"GOMODCACHE=" + t.TempDir(), "GOPROXY=file://" + gitCache + "/cache/download", "GOSUMDB=off", "GOVCS=*:off",
	}, commonEnv...)

	for _, dir := range publishedModules {
		t.Run(path.Base(rootModule+dir), func(t *testing.T) {
			assert.NotContains(t, runCommand(t, clone, nil, "git", "show", "HEAD:"+path.Join(".", dir, "go.mod")), "replace")
			installAndRun(t, rootModule+dir, installAndRun(t, rootModule+dir, commit, fromGit), fromZip)
			// On its own, a module builds against the root version that it requires.
			runCommand(t, filepath.Join(clone, dir), fromGit, "go", "vet", "-trimpath", "./...")
		})
	}

	t.Run("the retrysim command", func(t *testing.T) {
		bin := t.TempDir()
		runCommand(t, bin, append(fromGit, "GOBIN="+bin), "go", "install", "-trimpath", rootModule+"/retrysim/cmd/retrysim@"+commit)
		checkRetrysimCommand(t, clone, filepath.Join(bin, "retrysim"))
	})
}

func checkRetrysimCommand(t *testing.T, clone, retrysim string) {
	t.Helper()
	const schedule = "Constant(1s).Limit(3)"
	assert.Contains(t, runCommand(t, clone, nil, retrysim, "explain", schedule), "The total wait is 3s")
	assert.Contains(t, runCommand(t, clone, nil, retrysim, "check", "retryconfig/testdata/services.yaml"), "is valid")
	assert.NotContains(t, runCommand(t, clone, nil, retrysim, "run", "-h"), "-test.")
	// Anything that package testing printed would make the JSON invalid.
	assert.True(t, json.Valid([]byte(runCommand(t, clone, nil, retrysim, "run", "-json", "-rate", "5", schedule))))
}

// findShellBlocks returns the page's blocks of shell that match the pattern, set to use the clone.
func findShellBlocks(t *testing.T, clone, page, pattern string) (scripts []string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(clone, page))
	require.NoError(t, err)
	for _, block := range regexp.MustCompile("(?s)```sh\n([^`]*"+pattern+"[^`]*)```").FindAllStringSubmatch(string(text), -1) {
		scripts = append(scripts, strings.ReplaceAll(block[1], "/path/to/clone", clone))
	}
	return scripts
}

// runInstallScript runs a script in a new module that holds the program, and then the program.
func runInstallScript(t *testing.T, program, script string) {
	t.Helper()
	dir, env := t.TempDir(), []string{"GOWORK=off"}
	require.NoError(t, os.CopyFS(dir, os.DirFS(program)))
	runCommand(t, dir, env, "sh", "-ec", "go mod init example.com/user\n"+script)
	assert.Equal(t, "ok", runCommand(t, dir, env, "go", "run", "."))
}

func TestREADME_InstallStepsWork(t *testing.T) {
	clone := runCommand(t, ".", nil, "git", "rev-parse", "--show-toplevel")
	scripts := findShellBlocks(t, clone, "README.md", "/path/to/clone")
	require.Len(t, scripts, 1)
	runInstallScript(t, "retry", scripts[0])
}

func TestManual_InstallStepsWork(t *testing.T) {
	const page = "docs/installing.md"
	clone := runCommand(t, ".", nil, "git", "rev-parse", "--show-toplevel")
	scripts := findShellBlocks(t, clone, page, "/path/to/clone")
	require.Len(t, scripts, 2)
	runInstallScript(t, "retry", scripts[0])
	runInstallScript(t, "retryconfig", scripts[1])
	runInstallScript(t, "retrysim", scripts[1])

	command := findShellBlocks(t, clone, page, "go install")
	require.Len(t, command, 1)
	bin := t.TempDir()
	runCommand(t, clone, []string{"GOBIN=" + bin}, "sh", "-ec", command[0])
	checkRetrysimCommand(t, clone, filepath.Join(bin, "retrysim"))
}

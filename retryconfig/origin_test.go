package retryconfig_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retryhttp"
)

// originSpellings has the spellings of one origin in each row, starting with the usual one.
var originSpellings = [][]string{
	{"http://api.test", "http://api.test/", "HTTP://API.Test", "http://api.test:80", "http://api.test:/", "http://api.test:080//", "http://api.test.:80"},
	{"https://api.test", "https://api.test:443/", "Https://api.test."},
	{"http://api.test:443", "http://API.test:443/"},
	{"https://api.test:8080", "https://api.test:08080/"},
	{"http://[::1]", "http://[::1]:80/", "http://[0:0:0:0:0:0:0:1]"},
	{"https://[2001:db8::a]:8443", "https://[2001:0DB8::A]:8443/"},
	{"http://bücher.test", "http://BÜCHER.test/"},
}

func TestOrigin_EverySpellingMatchesInHTTPClient(t *testing.T) {
	for _, spellings := range originSpellings {
		for _, nameInFile := range spellings {
			synctest.Test(t, func(t *testing.T) {
				r := loadRegistry(t, fmt.Sprintf(`{enabled: false, services: {"*": {schedule: [1s]}, %q: {schedule: []}}}`, nameInFile))
				countGetAttempts := newAttemptCounter(t, r, http.StatusServiceUnavailable)
				for _, otherSpellings := range originSpellings {
					expected := 2
					if otherSpellings[0] == spellings[0] {
						expected = 1
					}
					for _, url := range otherSpellings {
						assert.Equal(t, expected, countGetAttempts(url), "file has %s, request is for %s", nameInFile, url)
					}
				}
			})
		}
	}
}

func TestOrigin_EverySpellingSharesState(t *testing.T) {
	for _, spellings := range originSpellings {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, spellings[0], nil)
		require.NoError(t, err)
		key := retryhttp.DefaultKey(req)
		file := parseFile(t, fmt.Sprintf(`services: {%q: {budget: {}}}`, spellings[1]))
		listed, unlisted := buildRegistry(t, file), loadRegistry(t, `services: {"*": {budget: {}}}`)
		assert.Equal(t, []string{key}, listBreakerNames(listed))
		assert.Contains(t, file.Describe(), fmt.Sprintf("%q:", key))
		for _, name := range spellings {
			for _, r := range []*retryconfig.Registry{listed, unlisted} {
				assert.Equal(t, key, r.Policy(name).Name)
				assert.Same(t, r.Policy(key).Budget, r.Policy(name).Budget, name)
				assert.Same(t, r.Breakers().Get(key), r.Breaker(name), name)
			}
			assert.Same(t, listed.Breaker(key), listed.Breakers().Get(name), name)
			_, _, isListed := file.Service(name)
			assert.True(t, isListed, name)
		}
	}
}

func TestOrigin_MatchesInDependsOn(t *testing.T) {
	for _, text := range []string{
		`services: {a: {breaker: {depends_on: ["HTTP://db.test:80"]}}, "http://db.test/": {}}`,
		`services: {"*": {breaker: {depends_on: ["http://db.test/"]}}}`,
	} {
		r := loadRegistry(t, text)
		r.Breakers().Get("http://db.test").SetMode(retry.ForceOpen)
		assert.ErrorIs(t, callBreaker(t, r.Breaker("a"), nil), retry.ErrOpen, text)
	}
}

func TestOrigin_RejectsURLThatCannotMatch(t *testing.T) {
	for name, expected := range map[string]string{
		"http://api.test/v1":            `the URL has a path, so no request would match it; expected the origin "http://api.test"`,
		"https://API.test?key=secret":   `the URL has a query, so no request would match it; expected the origin "https://api.test"`,
		"https://api.test/#top":         `the URL has a fragment`,
		"https://ann:secret@api.test":   `the URL has user info`,
		"https://secret:12/3@api.test":  `the URL has user info`,
		"https://ann:secret/@api.test":  `the name is not a valid URL`,
		"https://*.api.test":            `"https://*.api.test" has a wildcard`,
		"http://api.test:0":             `the URL has port 0`,
		"http://api.test:65536":         `the URL has port 65536`,
		"http://api.test:http":          `the name is not a valid URL`,
		"http://":                       `the name is not a valid URL`,
		"http://:80":                    `the name is not a valid URL`,
		"http:/api.test":                `the name is not a valid URL`,
		"https//api.test":               `the name is not a valid URL`,
		`http:\\api.test`:               `the name is not a valid URL`,
		" http://api.test":              `the name is not a valid URL`,
		"http://api.test ":              `the name is not a valid URL`,
		"http://a.test,b.test":          `the name is not a valid URL`,
		"http://a.test, http://b.test/": `the name is not a valid URL`,
	} {
		for format, location := range map[string]string{
			"services:\n  %q: {}": `line 2: services: `,
			"services:\n  '*':\n    breaker: {depends_on: [db,\n %q]}": `line 4: service "*": breaker.depends_on: `,
		} {
			_, err := retryconfig.Load(strings.NewReader(fmt.Sprintf(format, name)))
			require.ErrorContains(t, err, location+expected, name)
			assert.NotContains(t, err.Error(), "secret")
		}
	}
}

func TestOrigin_RejectsTwoSpellings(t *testing.T) {
	_, err := retryconfig.Load(strings.NewReader("services:\n  http://api.test/: {}\n  http://API.test:80: {}"))
	require.EqualError(t, err, `retryconfig: line 3: services: the origin "http://api.test" is repeated in another spelling; it is first on line 2`)
}

func TestServiceName_MatchesExactlyUnlessOrigin(t *testing.T) {
	for _, name := range []string{"dns:///Users.test:443", "unix:///run/A.sock", "Users.test:80", "Payments", "http/Users", "httpbin:80/A"} {
		r := loadRegistry(t, fmt.Sprintf(`services: {%q: {max_elapsed: 1s}}`, name))
		assert.Equal(t, time.Second, r.Policy(name).MaxElapsed, name)
		assert.Equal(t, name, r.Breaker(name).Name)
		assert.Zero(t, r.Policy(strings.ToLower(name)).MaxElapsed, name)
	}
}

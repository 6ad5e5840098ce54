package redact_test

import (
	"fmt"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retry/retry/internal/redact"
)

func TestName_RemovesQueryAndUserInfo(t *testing.T) {
	for name, expected := range map[string]string{
		"https://ann:pw@example.com/a?token=x": "https://example.com/a",
		"https://token@example.com":            "https://example.com",
		"https://ann:p@w@example.com":          "https://example.com",
		"dns:///ann:pw@example.com:443":        "dns:///example.com:443",
		"ann:pw@example.com:443":               "example.com:443",
		"ann@example.com":                      "ann@example.com",
		"unix:@socket":                         "unix:@socket",
		"https://example.com/@ann":             "https://example.com/@ann",
	} {
		assert.Equal(t, expected, redact.Name(name))
	}
}

func TestText_RemovesTheQuery(t *testing.T) {
	for _, query := range []string{`f={"token":"secret"}`, "f=a%20b%22secret", "f=a secret", "a=1&token=secret", "secret"} {
		u := &url.URL{Scheme: "https", Host: "example.com", User: url.UserPassword("ann", "secret"), RawQuery: query}
		decoded, _ := url.QueryUnescape(query)
		assert.Equal(t, `Get "https://example.com": refused`, redact.Text(fmt.Sprintf("Get %q: refused", u), u))
		for _, echo := range []string{query, decoded, query + "&next=secret", `x=" secret`, query[:len(query)-1]} {
			assert.NotContains(t, redact.Text("bad target /?"+echo, u), "secre")
			assert.NotContains(t, redact.Text(fmt.Sprintf("malformed response %q", "/?"+echo), u), "secre")
		}
	}
}

func TestText_RemovesAnEchoedParameter(t *testing.T) {
	u := &url.URL{RawQuery: "a&token=secret"}
	assert.Equal(t, `bad status ""`, redact.Text(`bad status "token=secret"`, u))
}

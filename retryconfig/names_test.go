package retryconfig_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestServiceName_DecodesJSONEscapes(t *testing.T) {
	for written, expected := range map[string]string{
		`\ud83d\ude00`:               "😀",
		`a\uD83D\uDE00\ud840\udc00b`: "a😀𠀀b",
		`\\\ud83d\ude00`:             `\😀`,
		`\\ud83d\\ude00`:             `\ud83d\ude00`,
		`caf\u00e9\/`:                "café/",
	} {
		file := `{"services": {"` + written + `": {}}}`
		assert.Equal(t, []string{expected}, listBreakerNames(loadRegistry(t, file)), written)
		assert.Equal(t, []string{expected}, listBreakerNames(loadRegistry(t, "\uFEFF"+file)), written)
	}
}

func TestServiceName_IsLiteralInYAML(t *testing.T) {
	for written, expected := range map[string]string{
		`\ud83d\ude00`:    `\ud83d\ude00`,
		`" a "`:           " a ",
		`//example.com`:   "//example.com",
		`// switched off`: "// switched off",
	} {
		assert.Equal(t, []string{expected}, listBreakerNames(loadRegistry(t, "services:\n  "+written+": {}")), written)
	}
}

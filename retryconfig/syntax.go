package retryconfig

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"
)

// formatSyntaxError formats an error from the YAML parser like the others of this package.
func formatSyntaxError(err error, data []byte) error {
	e, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return fmt.Errorf("retryconfig: %w", err)
	}
	cause := e.Message
	if e.Mark.Line > 0 {
		cause = fmt.Sprintf("line %d: %s", e.Mark.Line, cause)
	}
	if e.ContextMsg != "" && e.ContextMark.Line != e.Mark.Line {
		cause += fmt.Sprintf(", %s that starts on line %d", e.ContextMsg, e.ContextMark.Line)
	}
	return fmt.Errorf("retryconfig: %s%s", cause, findLikelyCause(err.Error(), data))
}

var slashComment = regexp.MustCompile(`(^|\s)//`)

// findLikelyCause names the likely cause of the parser's message.
func findLikelyCause(message string, data []byte) string {
	switch {
	case strings.Contains(message, "scanning an alias"):
		return ` (the name "*" needs its quotes)`
	case bytes.Contains(data, []byte("```")):
		return " (remove the ``` lines around the settings)"
	case bytes.HasPrefix(data, []byte("%")) && !bytes.Contains(data, []byte("---")):
		return " (a line of --- must follow a directive)"
	case strings.Contains(message, "incompatible YAML"):
		return " (expected %YAML 1.x)"
	case strings.Contains(message, "cannot start any token"):
		return " (if that is a tab, indent with spaces)"
	case strings.Contains(message, "UTF-8"):
		return " (save the file as UTF-8)"
	case bytes.ContainsRune(data, '\u00a0'):
		return " (the file has no-break spaces, which YAML doesn't treat as spaces)"
	case slashComment.Match(data):
		return " (a comment starts with #, not //)"
	default:
		return ""
	}
}

package retryhttp

import (
	"cmp"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// DefaultRetryAfter returns the delay that the headers of resp request. It takes
// the first of these that has a valid value:
//
//   - Retry-After-Ms, X-Ms-Retry-After-Ms and X-Amz-Retry-After, in milliseconds.
//   - Retry-After, in seconds, as a timestamp, or as a Unix time within a day of now.
//   - The latest reset of a quota whose remaining count is 0.
//   - For status 429, the earliest reset of a rate limit with no remaining count.
//
// A quota is an item of the RateLimit header, or a pair of headers whose names differ
// by "Reset" and "Remaining", such as X-RateLimit-Reset-Tokens and
// X-RateLimit-Remaining-Tokens. The pair may hold lists, with an item for each quota.
// A header such as X-RateLimit-Retry-After is a reset with no remaining count.
//
// A reset may be seconds from now, or milliseconds if its name ends in "-Ms". It may
// also be a Unix time in seconds to nanoseconds, a Go duration, hh:mm:ss, or an ISO 8601,
// HTTP or JavaScript timestamp. A timestamp with no zone is in UTC.
//
// A number may have a fraction. An absolute time is compared with the Date header, so
// that the two clocks needn't agree.
func DefaultRetryAfter(resp *http.Response) (time.Duration, bool) {
	if resp == nil || len(resp.Header) == 0 {
		return 0, false
	}
	h := resp.Header
	for _, name := range [...]string{"Retry-After-Ms", "X-Ms-Retry-After-Ms", "X-Amz-Retry-After"} {
		if milliseconds, ok := parseNumber(h.Get(name)); ok {
			return toDuration(milliseconds, time.Millisecond), true
		}
	}
	if delay, ok := parseRetryAfter(h); ok {
		return delay, true
	}

	var resets quotaResets
	for name, values := range h {
		switch {
		case name == "Ratelimit":
			resets.addRateLimit(strings.Join(values, ","), h)
		case strings.HasSuffix(name, "-Retry-After"):
			resets.addQuota(h.Get(name), "", h)
		case strings.Contains(name, "Reset") || strings.Contains(name, "reset"):
			resets.addHeaderPair(name, h)
		}
	}
	switch {
	case resets.hasExhausted:
		return resets.latestExhausted, true
	case resets.hasUncounted && resp.StatusCode == http.StatusTooManyRequests:
		return resets.earliestUncounted, true
	default:
		return 0, false
	}
}

func parseRetryAfter(h http.Header) (time.Duration, bool) {
	value := strings.TrimSpace(h.Get("Retry-After"))
	if value == "" {
		return 0, false
	}
	seconds, isNumber := parseNumber(value)
	if !isNumber {
		return parseTimestampDelay(value, h)
	}
	// Some servers send a Unix time. Any other large number is a delay that means "never".
	if reset, ok := toUnixTime(seconds); ok && reset.Sub(getServerTime(h)).Abs() <= 24*time.Hour {
		return computeDelayUntil(reset, h), true
	}
	return toDuration(seconds, time.Second), true
}

// quotaResets summarizes the resets of the quotas that may have rejected a request.
type quotaResets struct {
	latestExhausted   time.Duration // every exhausted quota must reset before a retry
	earliestUncounted time.Duration // of quotas with no remaining count
	hasExhausted      bool
	hasUncounted      bool
}

// addQuota records a quota, given the text of its reset and of its remaining count.
func (r *quotaResets) addQuota(reset, remaining string, h http.Header) {
	count, isCounted := parseNumber(remaining)
	if count > 0 {
		return
	}
	delay, ok := parseReset(reset, h)
	switch {
	case !ok:
	case isCounted:
		r.latestExhausted, r.hasExhausted = max(r.latestExhausted, delay), true
	case !r.hasUncounted || delay < r.earliestUncounted:
		r.earliestUncounted, r.hasUncounted = delay, true
	}
}

var (
	// resetNameSyntax captures the text before and after "reset" in a header's name. It
	// omits a last word that only describes the value, as the remaining count's name does.
	resetNameSyntax = regexp.MustCompile(`^(.*)resets?(.*?)(?:-?(?:after|at|in|time|seconds|ms))*$`)
	numberList      = regexp.MustCompile(`^[\d. ]+(,[\d. ]+)+$`)
)

// addHeaderPair records the quotas of the header resetName, which contains "reset".
func (r *quotaResets) addHeaderPair(resetName string, h http.Header) {
	if h.Get(resetName+"-After") != "" {
		return // the same reset as a relative time, which is more exact than the Date header
	}
	match := resetNameSyntax.FindStringSubmatch(strings.ToLower(resetName))
	if match == nil {
		return
	}
	prefix, suffix := match[1], match[2]
	reset, remaining := h.Get(resetName), h.Get(prefix+"remaining"+suffix)
	if remaining == "" && !strings.Contains(prefix, "ratelimit") && !strings.Contains(prefix, "rate-limit") {
		return
	}
	if number, ok := parseNumber(reset); ok && number < minUnixSeconds && strings.HasSuffix(resetName, "-Ms") {
		reset = toDuration(number, time.Millisecond).String()
	}
	if !numberList.MatchString(reset) {
		r.addQuota(reset, remaining, h)
		return
	}
	limits := h.Get(prefix + "limit" + suffix)
	for item := range strings.SplitSeq(reset, ",") {
		var count, limit string
		count, remaining, _ = strings.Cut(remaining, ",")
		limit, limits, _ = strings.Cut(limits, ",")
		if strings.TrimSpace(limit) != "0" { // 0 is an unlimited quota, whose count is always 0
			r.addQuota(item, count, h)
		}
	}
}

// quotedText matches the name of a quota, which may have commas and semicolons in it.
var quotedText = regexp.MustCompile(`"(\\.|[^"\\])*"?`)

// addRateLimit records the quotas of a RateLimit header, in the syntax of any IETF draft:
//
//	limit=100, remaining=0, reset=50       (draft 07)
//	"minute";r=0;t=50, "day";r=9;t=800     (draft 10)
//	default;a=0;w=30                       (draft 12)
func (r *quotaResets) addRateLimit(value string, h http.Header) {
	value = quotedText.ReplaceAllString(value, "name")
	if reset := findParameter(value, "reset"); reset != "" {
		r.addQuota(reset, findParameter(value, "remaining"), h)
		return
	}
	for item := range strings.SplitSeq(value, ",") {
		reset := cmp.Or(findParameter(item, "t"), findParameter(item, "w"))
		r.addQuota(reset, cmp.Or(findParameter(item, "r"), findParameter(item, "a")), h)
	}
}

// findParameter returns the value of name in text such as `day;r=9;t=800`.
func findParameter(text, name string) string {
	for part := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == ';' || c == ',' }) {
		if key, value, _ := strings.Cut(strings.TrimSpace(part), "="); key == name {
			return value
		}
	}
	return ""
}

// minUnixSeconds is the smallest number that is read as a Unix time. As a delay it is
// three years, and as a time it is in 1973.
const minUnixSeconds = 1e8

// toUnixTime reads number as a Unix time, in the smallest unit that puts it after 1973.
func toUnixTime(number float64) (time.Time, bool) {
	for unit := time.Nanosecond; unit <= time.Second; unit *= 1000 {
		if number >= minUnixSeconds*float64(time.Second/unit) {
			return time.Unix(0, 0).Add(toDuration(number, unit)), true
		}
	}
	return time.Time{}, false
}

// timestampLayouts are the variants of ISO 8601, the HTTP dates, and JavaScript's Date.toString.
var timestampLayouts = [...]string{
	time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05",
	time.DateTime, "2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05 Z0700",
	http.TimeFormat, time.RFC1123Z, "Mon, 02 Jan 2006 15:04:05", time.RFC850, time.ANSIC,
	"Mon Jan 02 2006 15:04:05 GMT-0700",
}

var clockDurationSyntax = regexp.MustCompile(`^(\d+):(\d\d):([\d.]+)$`)

// parseReset returns the delay until a reset, whose form gives its meaning.
func parseReset(text string, h http.Header) (time.Duration, bool) {
	text = strings.TrimSpace(text)
	if number, ok := parseNumber(text); ok {
		if reset, ok := toUnixTime(number); ok {
			return computeDelayUntil(reset, h), true
		}
		return toDuration(number, time.Second), true
	}
	if delay, err := time.ParseDuration(clockDurationSyntax.ReplaceAllString(text, "${1}h${2}m${3}s")); err == nil {
		return max(delay, 0), delay >= 0
	}
	return parseTimestampDelay(text, h)
}

// parseTimestampDelay returns the delay until the timestamp in text.
func parseTimestampDelay(text string, h http.Header) (time.Duration, bool) {
	text, _, _ = strings.Cut(text, " (") // JavaScript appends the zone's name
	text = strings.TrimSuffix(text, " UTC")
	for _, layout := range timestampLayouts {
		if reset, err := time.Parse(layout, text); err == nil {
			return computeDelayUntil(reset, h), true
		}
	}
	return 0, false
}

// computeDelayUntil returns the time left before t on the server's clock.
func computeDelayUntil(t time.Time, h http.Header) time.Duration {
	return max(t.Sub(getServerTime(h)), 0)
}

// getServerTime returns the time in the Date header, or else the local time.
func getServerTime(h http.Header) time.Time {
	if date, err := http.ParseTime(h.Get("Date")); err == nil {
		return date
	}
	return time.Now()
}

// parseNumber accepts digits with an optional fraction. It rejects the signs,
// exponents and words that ParseFloat would accept.
func parseNumber(text string) (float64, bool) {
	text = strings.TrimSpace(text)
	whole, fraction, _ := strings.Cut(text, ".")
	if digits := whole + fraction; digits == "" || strings.Trim(digits, "0123456789") != "" {
		return 0, false
	}
	number, _ := strconv.ParseFloat(text, 64) // too many digits give +Inf
	return min(number, math.MaxFloat64), true
}

// toDuration returns count units, or the longest Duration if that is less.
func toDuration(count float64, unit time.Duration) time.Duration {
	if count >= float64(math.MaxInt64/unit) {
		return math.MaxInt64
	}
	whole, fraction := math.Modf(count)
	return time.Duration(whole)*unit + time.Duration(math.Round(fraction*float64(unit)))
}

// shouldRetry returns the server's own advice on retrying, if it gives any.
func shouldRetry(h http.Header) (advice, given bool) {
	for _, name := range [...]string{"X-Should-Retry", "Stripe-Should-Retry"} {
		switch strings.ToLower(strings.TrimSpace(h.Get(name))) {
		case "true":
			return true, true
		case "false":
			return false, true
		}
	}
	return false, false
}

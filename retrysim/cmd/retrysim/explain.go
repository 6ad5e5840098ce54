package main

import (
	"flag"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/retry/retry"
)

const explainHelp = `Usage: retrysim explain 'SCHEDULE'

Prints the range of each retry's delay, and the shortest and longest total wait.
It says so if the schedule never ends, or has no cap.

Example:
  retrysim explain 'Exponential(2).Cap(5s).Jitter(0.2).Limit(8)'
`

const (
	maxSummedRetries = 1_000_000
	maxRows          = 25
	maxDelay         = time.Duration(math.MaxInt64) // where delays and their sums saturate
)

func explainSchedule(out *outputBuffer, args []string) error {
	operands, err := parseFlags(out, flag.NewFlagSet("explain", flag.ContinueOnError), explainHelp, args)
	if err != nil {
		return err
	}
	schedule, err := parseScheduleOperand("explain", operands)
	if err != nil {
		return err
	}
	out.printf("%v\n\n", schedule)
	retries, finite := schedule.Len()
	if finite && retries == 0 {
		out.printf("It makes one attempt, and never retries.\n")
		return nil
	}

	groups := groupDelays(schedule)
	printDelayGroups(out, schedule, groups)
	last := groups[len(groups)-1]
	switch {
	case !finite:
		out.printf("It never ends. Add a Limit, or give the policy a MaxElapsed or a deadline.\n")
	case last.to < retries:
		out.printf("It ends after %d retries. The first %d alone wait %v in all.\n", retries, last.to, last.total)
	default:
		out.printf("It ends after %s, so it makes up to %d attempts.\n", formatCount(retries, "retry", "retries"), retries+1)
		out.printf("The total wait is %v, besides the time that the attempts take.\n", last.total)
	}
	if isUncapped(schedule) {
		out.printf("It has no cap, so its delays keep growing. Add one, such as Cap(30s).\n")
	}
	return nil
}

// parseScheduleOperand parses the only operand of a command.
func parseScheduleOperand(command string, operands []string) (retry.Schedule, error) {
	if len(operands) != 1 || strings.TrimSpace(operands[0]) == "" {
		return retry.Schedule{}, usageError(command + " takes one schedule in quotes, such as 'Exponential(2).Cap(5s).Limit(4)'")
	}
	return retry.ParseSchedule(operands[0])
}

// A durationRange includes both of its bounds.
type durationRange struct{ lo, hi time.Duration }

func getDelayRange(s retry.Schedule, n int) durationRange {
	lo, hi, _ := s.Bounds(n)
	return durationRange{lo, hi}
}

func (s durationRange) add(other durationRange) durationRange {
	add := func(a, b time.Duration) time.Duration { return min(a, maxDelay-b) + b }
	return durationRange{add(s.lo, other.lo), add(s.hi, other.hi)}
}

func (s durationRange) String() string {
	lo, hi := formatDelay(s.lo), formatDelay(s.hi)
	if lo == hi {
		return lo
	}
	return lo + " to " + hi
}

// formatDelay formats a delay to about four figures, in units that suit it.
func formatDelay(d time.Duration) string {
	const day, year = 24 * time.Hour, 8766 * time.Hour
	switch {
	case d == maxDelay:
		return "over 292 years"
	case d >= 2*year:
		return fmt.Sprintf("%.1f years", d.Hours()/year.Hours())
	case d >= 2*day:
		return fmt.Sprintf("%.1f days", d.Hours()/day.Hours())
	case d >= 10*time.Minute:
		return d.Round(time.Second).String()
	case d >= time.Second:
		return d.Round(10 * time.Millisecond).String()
	case d >= time.Millisecond:
		return d.Round(10 * time.Microsecond).String()
	default:
		return d.String()
	}
}

// A delayGroup is consecutive retries that have the same delay.
type delayGroup struct {
	from, to int
	delay    durationRange
	total    durationRange // of all the delays up to its end
}

// groupDelays groups the retries of s, up to maxSummedRetries of them.
func groupDelays(s retry.Schedule) (groups []delayGroup) {
	retries, finite := s.Len()
	if !finite || retries > maxSummedRetries {
		retries = maxSummedRetries
	}
	var total durationRange
	for n := 1; n <= retries; n++ {
		delay := getDelayRange(s, n)
		total = total.add(delay)
		if n == 1 || delay != groups[len(groups)-1].delay {
			groups = append(groups, delayGroup{from: n, delay: delay})
		}
		last := &groups[len(groups)-1]
		last.to, last.total = n, total
	}
	return groups
}

func printDelayGroups(out *outputBuffer, s retry.Schedule, groups []delayGroup) {
	retries, finite := s.Len()
	rows := [][]string{{"Retry", "Delay", "Total wait"}}
	shownTo := 0
	for _, each := range groups[:min(len(groups), maxRows)] {
		row := []string{strconv.Itoa(each.from), each.delay.String(), each.total.String()}
		shownTo = each.to
		switch {
		case !finite && each.to == maxSummedRetries && each.delay == getDelayRange(s, math.MaxInt):
			row[0], row[2] = row[0]+" on", ""
			shownTo = math.MaxInt
		case each.to > each.from:
			row[0] = fmt.Sprintf("%d to %d", each.from, each.to)
		}
		rows = append(rows, row)
	}
	if !finite {
		retries = math.MaxInt
	}
	if shownTo < retries {
		rows = append(rows, []string{"...", "", ""})
		if finite {
			rows = append(rows, []string{strconv.Itoa(retries), getDelayRange(s, retries).String(), ""})
		}
	}
	out.printColumns(rows)
	out.printf("\n")
}

// isUncapped reports whether only the end of s, if it has one, stops its delays from growing.
func isUncapped(s retry.Schedule) bool {
	retries, finite := s.Len()
	if !finite {
		return getDelayRange(s, math.MaxInt).hi == maxDelay
	}
	// A schedule can't be asked about delays past its end, so this goes by its text.
	last := getDelayRange(s, retries).hi
	growing := last == maxDelay || retries > 1 && last > getDelayRange(s, retries-1).hi
	text := s.String()
	return growing && !strings.Contains(text, "Cap(") && strings.Contains(text, "Limit(")
}

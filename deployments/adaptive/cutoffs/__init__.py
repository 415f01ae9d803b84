"""Rules that close the thinking with no probe: a token limit, a deadline, a loop, an early end."""

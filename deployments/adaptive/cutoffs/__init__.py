"""The rules that close the thinking with no probe: a token limit, a deadline, and a loop."""

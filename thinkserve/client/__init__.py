"""Clients of a running server, which the commands and the benchmarks share."""

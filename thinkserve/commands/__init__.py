"""The commands of `thinkserve`, apart from the benchmarks."""

"""Benchmarks. Each module is one `thinkserve bench` command, or serves several."""

"""The command line and the benchmarks."""

import thinkserve.release.old_imports  # noqa: F401

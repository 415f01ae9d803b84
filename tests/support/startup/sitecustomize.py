"""This folder is on the PYTHONPATH of every process that a test starts."""

import gc
import os

# At Python's default of 700, the collector takes over a tenth of vLLM's import.
# The soak, which measures memory, leaves it alone.
if "THINKSERVE_TEST_ORDINARY_GC" not in os.environ:
    gc.set_threshold(100_000)

if "OFF_MACHINE_LOG" in os.environ:
    import stay_offline  # noqa: F401

if os.environ.get("THINKSERVE_TEST_FORKS"):
    import fork_client

    fork_client.run_in_a_fork_if_heavy()

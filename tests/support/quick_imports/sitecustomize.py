"""On the PYTHONPATH of the processes that tests start. Most of their life is importing vLLM."""

import gc

# At Python's default of 700, the collector takes over a tenth of that import.
gc.set_threshold(100_000)

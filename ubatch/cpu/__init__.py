"""Expert parallelism and microbatching on CPUs, over gloo."""

"""Float32 loops, compiled by numba and cached on disk, for what torch does slowly in decodes."""

"""Streams under random faults on the rehearsal. `make soak` runs it at full length."""

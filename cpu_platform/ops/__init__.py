"""Stand-ins for vLLM's compiled CPU ops, with the same parameters."""

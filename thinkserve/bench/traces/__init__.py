"""Record full runs with their probes, and score stop rules on them: `record` and `replay`."""

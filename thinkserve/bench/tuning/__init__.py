"""Scheduler settings against load, and the cost of changing them: `sweep` and `reconfigure`."""

"""The autopilot, simulated against fixed settings."""

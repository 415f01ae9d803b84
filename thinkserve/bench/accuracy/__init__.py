"""Accuracy against tokens and time, on a running server: `batch` and `online`."""

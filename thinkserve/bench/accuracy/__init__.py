"""Tokens and time against right answers, on a live server: `batch` and `online`."""

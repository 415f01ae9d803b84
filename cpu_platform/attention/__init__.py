"""Paged attention on torch's fused CPU kernel."""

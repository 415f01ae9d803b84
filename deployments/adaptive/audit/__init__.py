"""The audit: what exits save and change, and the thresholds and caps that follow."""

"""The audit: what `settled` exits would save and change, and the threshold that follows."""

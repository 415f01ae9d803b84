"""The loop's settings and its audit as a live resource, from a stream to the Controller."""

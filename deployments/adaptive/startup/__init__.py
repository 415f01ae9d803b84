"""Decide at start-up whether the loop can run on a model, and with which markers."""

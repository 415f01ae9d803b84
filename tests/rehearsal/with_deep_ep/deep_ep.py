"""Stands for an installed DeepEP. The scripted worker never calls it."""

# vLLM names these in its annotations.
Buffer = Config = EventOverlap = object

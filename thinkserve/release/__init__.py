"""What this release is built on.

It imports nothing else of ours, so every package may import it.
"""

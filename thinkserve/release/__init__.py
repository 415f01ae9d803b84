"""What this release is built on, and what it keeps from earlier ones.

It imports nothing else of ours, so every package may import it.
"""

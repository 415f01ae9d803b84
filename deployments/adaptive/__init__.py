"""Adaptive compute: stop thinking once the answer is settled. Start reading at `loop.py`."""

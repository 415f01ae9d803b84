"""Which engine serves a request, and what happens when that engine is lost."""

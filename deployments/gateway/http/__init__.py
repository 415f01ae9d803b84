"""What a request meets first: the routes, their keys and limits, and the operator's app."""

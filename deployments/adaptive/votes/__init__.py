"""Votes: drawing several samples of one request, and replying with the answer that most give."""

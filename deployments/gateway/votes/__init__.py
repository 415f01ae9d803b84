"""Votes in a Gateway: several samples of one choice, of which the client gets the winner."""

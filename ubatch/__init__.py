"""Microbatching: split a step so that one part computes while another waits for its all-to-all."""

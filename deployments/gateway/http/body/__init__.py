"""From the bytes of a body to a validated request, without stalling the other streams."""

"""What became of each HTTP request: Prometheus series and the access log."""

"""Whether a plan fits a cluster, worked out on any machine and with no weights."""

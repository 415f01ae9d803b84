"""Wait out the faults of the model hub, and do without it if the files are cached."""

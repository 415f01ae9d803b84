"""The `thinkserve bench` commands, in one folder for each topic."""

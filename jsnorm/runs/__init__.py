"""Execute a run, and decide which runs are the same work."""

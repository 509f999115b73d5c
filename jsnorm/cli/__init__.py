"""The `jsnorm` command. Heavy imports are lazy, so that it starts quickly."""

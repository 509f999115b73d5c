"""Errors, settings, artifacts, registries and the progress callback."""

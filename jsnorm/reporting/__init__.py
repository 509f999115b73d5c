"""Sentences and tables, and the import and export of results."""

"""Import, store and serve datasets, clean or corrupted."""

"""Move a finished job between services as one file."""

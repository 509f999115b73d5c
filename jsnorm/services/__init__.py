"""The operations that routes and pages call."""

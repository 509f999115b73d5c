"""The REST API, and the reconciler that publishes wake-up messages."""

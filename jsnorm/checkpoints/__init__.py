"""Read users' weights and match them to a model."""

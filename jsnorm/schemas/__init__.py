"""The records that the REST API and the database exchange."""

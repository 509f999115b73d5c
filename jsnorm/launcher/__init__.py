"""Run the API and its workers on this machine, and find a service that is running."""

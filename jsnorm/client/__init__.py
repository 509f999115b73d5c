"""The Python client of a service, and its handle on a job."""

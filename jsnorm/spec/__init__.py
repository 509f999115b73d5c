"""The job spec, shared by the API, the command line and the worker."""

from jsnorm.spec.job import JobSpec, parse_spec

__all__ = ["JobSpec", "parse_spec"]

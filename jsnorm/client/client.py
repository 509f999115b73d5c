"""The Python client of a service. Each base class has the requests of one kind."""

from jsnorm.client.checkpoints import CheckpointRequests
from jsnorm.client.jobs import JobRequests


class Client(JobRequests, CheckpointRequests):
    """A connection to a service. As a context manager, it closes on exit.

    Every request raises `UnavailableError` if the service is unreachable, and `UnauthorizedError`
    or `ForbiddenError` if the token does not allow it. All of these are `JsnormError`s.

    Args:
        url: The service's URL. By default JSNORM_URL, else that of the service on this machine.
        token: The access token. By default JSNORM_TOKEN.

    Raises:
        UnavailableError: No URL is set, and no service is running on this machine.
        InvalidInputError: `url` is malformed.
    """

"""Publish and find the URL of the running service."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jsnorm.core.disk import release_reserve
from jsnorm.core.file_systems import is_on_network
from jsnorm.core.settings import Settings


@contextmanager
def publish_service_url(settings: Settings, url: str) -> Iterator[None]:
    """Publish `url`, unless another service with this home holds the lock."""
    with ExitStack() as stack:
        with suppress(Timeout):
            stack.enter_context(FileLock(_get_path(settings, "lock"), timeout=0.5))
            _write_url(settings, url)
        yield


def _get_path(settings: Settings, suffix: str) -> Path:
    # The URL is on loopback, so it is wrong on any other host that shares the home.
    host = f".{socket.gethostname()}" if is_on_network(settings.home) else ""
    return settings.home / f"service{host}.{suffix}"


def _write_url(settings: Settings, url: str) -> None:
    path = _get_path(settings, "url")
    try:
        path.write_text(url)
    except OSError:  # The disk may be full, and deleting jobs needs the service.
        with release_reserve(settings.home):
            path.write_text(url)


def find_service(settings: Settings) -> str | None:
    """Return JSNORM_URL, else the URL of a service with this home."""
    url_path = _get_path(settings, "url")
    if settings.url or not url_path.exists():
        return settings.url
    # The lock ends with the service. A stale URL could send the token to the port's next owner.
    try:
        with FileLock(_get_path(settings, "lock"), blocking=False):
            return None
    except Timeout:
        return url_path.read_text()

"""Send HTTP requests to a service, and convert its error responses to `JsnormError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from jsnorm.core import errors
from jsnorm.core.disk import DiskFullError
from jsnorm.core.settings import is_loopback, load_settings
from jsnorm.launcher.discovery import find_service

_ERROR_BY_STATUS = {cls.status: cls for cls in errors.JsnormError.__subclasses__()}
_ERROR_BY_STATUS[DiskFullError.status] = DiskFullError


class Transport:
    def __init__(self, url: str | None, token: str | None) -> None:
        settings = load_settings()
        if (url := url or find_service(settings)) is None:
            raise errors.UnavailableError(
                "no service is running: start one with `jsnorm serve`, or set JSNORM_URL"
            )
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/api/v1")
        token = token or (settings.token.get_secret_value() if settings.token else None)
        try:
            self._http = httpx.Client(
                base_url=f"{self.url}/api/v1",
                headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
                timeout=httpx.Timeout(300, connect=5),
                # A proxy from the environment cannot reach this machine's loopback.
                trust_env=not is_loopback(httpx.URL(self.url).host),
            )
        except httpx.InvalidURL as error:
            raise errors.InvalidInputError(f"url {url!r} is invalid: {error}") from None

    @contextmanager
    def stream_response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yield a successful response whose body has not been read."""
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._create_error(response)
                yield response
        except httpx.TransportError as error:
            raise errors.UnavailableError(
                f"no response from {self.url} ({error or type(error).__name__}): "
                "start it with `jsnorm serve`, or check JSNORM_URL"
            ) from None

    def _create_error(self, response: httpx.Response) -> errors.JsnormError:
        response.read()
        if response.headers.get("content-type") != "application/json":
            status = f"{response.status_code} {response.reason_phrase}"
            return errors.UnavailableError(
                f"{self.url} returned {status}: check the URL and the service's log"
            )
        body = response.json()
        error_type = _ERROR_BY_STATUS.get(response.status_code, errors.JsnormError)
        return error_type(str(body.get("detail")), body.get("problems", []))

    def close(self) -> None:
        self._http.close()

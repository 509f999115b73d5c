"""The connection that all of the client's requests share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import httpx

from jsnorm.client.files import write_atomically
from jsnorm.client.transport import Transport

type IntFilter = int | Iterable[int]
type NameFilter = str | Iterable[str]


class BaseClient:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._transport = Transport(url, token)
        self.url = self._transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the HTTP connections."""
        self._transport.close()

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Call a REST route.

        Args:
            method: The HTTP method.
            path: A path under /api/v1, or an absolute URL.
            **options: The keyword arguments of `httpx.Client.request`.

        Returns:
            The successful response.

        Raises:
            JsnormError: The subclass that matches the response's error status.
        """
        with self._transport.stream_response(method, path, **options) as response:
            response.read()
            return response

    def _download_file(self, route: str, path: str | Path, **params: Any) -> Path:
        """Stream the response of `route` to `path`. A failure leaves `path` unchanged."""
        with (
            write_atomically(path) as file,
            self._transport.stream_response(
                "GET", route, params=build_params(**params)
            ) as response,
        ):
            file.writelines(response.iter_bytes())
        return Path(path).expanduser()


def build_params(**values: Any) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
    }

"""Download files, resume interrupted transfers, and verify checksums."""

import shutil
from importlib.metadata import version
from pathlib import Path

from tenacity import Retrying, retry_if_exception, wait_exponential
lazy import httpx

from jsnorm.core.errors import DataMissingError
from jsnorm.core.progress import ProgressCallback
from jsnorm.core.registries.datasets import Download
from jsnorm.core.settings import Settings
from jsnorm.data.arrays import compute_file_digest

MAX_ATTEMPTS_TO_START = 5
MAX_ATTEMPTS_TO_RESUME = 20
"""Without progress. Resuming outlasts an outage of minutes; a host with no network fails early."""
RETRY_WAIT = wait_exponential(0.25, max=10)
TIMEOUT_SECONDS = 60


class _ChecksumError(Exception):
    pass


def download_file(
    name: str,
    download: Download,
    directory: Path,
    settings: Settings,
    progress_callback: ProgressCallback,
) -> Path:
    """Write a verified file to `directory`. `name` is its `data download` argument.

    The caller holds a lock for `name`. An incomplete file stays in the home for the next call.
    """
    manual_steps = (
        f"fetch {download.url}{download.related_files_hint} manually and run "
        "`jsnorm data import PATH`"
    )
    if settings.offline:
        raise DataMissingError(
            f"{name} is not installed, and JSNORM_OFFLINE forbids downloads. "
            f"Unset it and run `jsnorm data download {name}`, or {manual_steps}."
        )
    url = download.url
    if settings.download_mirror:
        url = f"{settings.download_mirror.rstrip('/')}/{download.file_name}"
    partial_path = settings.home / "downloads" / f"{download.file_name}.partial"
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path.touch()
    try:
        _Transfer(url, download, partial_path, progress_callback).complete()
    except (httpx.HTTPError, httpx.InvalidURL, _ChecksumError, OSError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise DataMissingError(
            f"The download of {download.file_name} failed, and nothing was installed: {reason}\n"
            f"Try `jsnorm data download {name}` again, which resumes it, or {manual_steps}."
        ) from error
    directory.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(partial_path, directory / download.file_name))


class _Transfer:
    def __init__(
        self, url: str, download: Download, path: Path, progress_callback: ProgressCallback
    ) -> None:
        self._url, self._download, self._path = url, download, path
        self._progress_callback = progress_callback
        self._max_size, self._stalled_count = 0, 0

    def complete(self) -> None:
        Retrying(
            retry=retry_if_exception(_is_transient),
            wait=RETRY_WAIT,
            stop=lambda _: self._is_stalled(),
            reraise=True,
        )(self._fetch_and_verify)

    def _is_stalled(self) -> bool:
        size = self._path.stat().st_size
        self._stalled_count = 0 if size > self._max_size else self._stalled_count + 1
        self._max_size = max(size, self._max_size)
        return self._stalled_count >= (MAX_ATTEMPTS_TO_RESUME if size else MAX_ATTEMPTS_TO_START)

    def _fetch_and_verify(self) -> None:
        offset = self._path.stat().st_size
        # Zenodo has refused a library's default User-Agent.
        headers = {"User-Agent": f"jsnorm/{version('jsnorm')}", "Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={offset}-"} if offset else {}
        with httpx.stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            if response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                is_resumed = response.raise_for_status().status_code == httpx.codes.PARTIAL_CONTENT
                self._write_body(response, offset if is_resumed else 0)
        algorithm, _, expected = self._download.checksum.partition(":")
        if (actual := compute_file_digest(self._path, algorithm)) != expected:
            self._path.write_bytes(b"")
            message = f"its {algorithm} checksum is {actual}, not {expected}"
            # The earlier part may have come from another server, so start over.
            raise httpx.ReadError(message) if offset else _ChecksumError(message)

    def _write_body(self, response: httpx.Response, offset: int) -> None:
        phase = f"Downloading {self._download.file_name}"
        total_size = offset + int(response.headers.get("content-length", 0))
        with self._path.open("ab" if offset else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                self._progress_callback(
                    min(1, file.tell() / total_size) if total_size else 0, phase
                )
        self._progress_callback(1, phase)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        response = error.response
        return response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError)

"""Files that every host must see: weights, checkpoints and imported datasets."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, cast
from uuid import uuid4

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from jsnorm.core.disk import check_free_space
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.settings import Settings


class Artifacts:
    """A store of files under slash-separated keys, in a directory or any fsspec location."""

    def __init__(self, settings: Settings) -> None:
        self._file_system, self._root = url_to_fs(settings.artifact_url, use_listings_cache=False)
        self._is_local = isinstance(self._file_system, LocalFileSystem)
        self._cache_directory = settings.home / "cache" / "artifacts"

    def _get_path(self, key: str) -> str:
        _check_key(key)
        return f"{self._root.rstrip('/')}/{key}"

    def exists(self, key: str) -> bool:
        return bool(self._file_system.exists(self._get_path(key)))

    def list_names(self, key_prefix: str) -> list[str]:
        """List the names directly below `key_prefix`."""
        if not self.exists(key_prefix):
            return []
        return sorted(
            Path(path).name
            for path in self._file_system.ls(self._get_path(key_prefix), detail=False)
        )

    def list_sizes(self, key_prefix: str) -> dict[str, int]:
        """Return the size in bytes of each file below `key_prefix`, by key."""
        files = self._file_system.find(self._get_path(key_prefix), detail=True)
        return {path.removeprefix(self._get_path("")): info["size"] for path, info in files.items()}

    def open(self, key: str) -> IO[bytes]:
        return cast(IO[bytes], self._file_system.open(self._get_path(key), "rb"))

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Read a file or a range of it. Unlike `open`, this fetches no further bytes."""
        return bytes(self._file_system.cat_file(self._get_path(key), start=start, end=stop))

    def write(self, key: str, content: bytes | Path) -> None:
        """Store bytes, or a copy of a file. The write is atomic."""
        if self._is_local:
            write_atomically(Path(self._get_path(key)), content)
        elif isinstance(content, Path):
            self._file_system.put_file(str(content), self._get_path(key))
        else:
            self._file_system.pipe_file(self._get_path(key), content)

    def copy(self, source: str, target: str) -> None:
        """Give a file a second key, which outlives the first. Locally, this is a hard link."""
        if self._is_local:
            link = Path(self._get_path(target))
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.hardlink_to(self._get_path(source))
            except OSError:  # Not every file system has hard links.
                write_atomically(link, Path(self._get_path(source)))
        else:
            self._file_system.cp_file(self._get_path(source), self._get_path(target))

    def get_local_path(self, key: str) -> Path:
        """Return a file to memory-map. Remote files are copied once, so never rewrite the key."""
        if self._is_local:
            return Path(self._get_path(key))
        _check_key(key)
        cached_path = self._cache_directory / key
        if not cached_path.exists():
            with self.open(key) as remote:
                write_atomically(cached_path, remote)
        return cached_path

    def remove(self, key: str) -> None:
        """Delete a file or a key prefix, if it exists."""
        if self.exists(key):
            with suppress(FileNotFoundError):  # Another process removed it meanwhile.
                self._file_system.rm(self._get_path(key), recursive=True)

    def check_free_space(self) -> None:
        """Raise `DiskFullError` if the store is a local directory on a full disk."""
        if self._is_local:
            check_free_space(Path(self._root), "the artifacts")


def get_run_key_prefix(run_id: int, attempt: int | None = None) -> str:
    """Each attempt has its own prefix, so that one with an expired lease overwrites nothing."""
    return f"runs/{run_id}" if attempt is None else f"runs/{run_id}/{attempt}"


def _check_key(key: str) -> None:
    """A manifest names keys, and whoever can write one must not reach this host's other files."""
    if key.startswith("/") or ".." in key.split("/"):
        raise InvalidInputError(f"the artifact key {key[:200]!r} leads outside the store")


def write_atomically(target: Path, content: bytes | Path | IO[bytes]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid4().hex}.partial")
    try:
        if isinstance(content, bytes):
            temporary_path.write_bytes(content)
        elif isinstance(content, Path):
            shutil.copyfile(content, temporary_path)
        else:
            with temporary_path.open("wb") as file:
                shutil.copyfileobj(content, file)
        # The rows that name a file survive a power cut, so the file must too.
        with temporary_path.open("rb+") as file:
            os.fsync(file)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)

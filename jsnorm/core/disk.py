"""Detect a full disk, and reserve the space that deleting from one takes."""

import errno
import fcntl
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import disk_usage
from tempfile import TemporaryFile
from typing import IO

from jsnorm.core.errors import UnavailableError

RESERVE_BYTES = 4 * 1024**2
# Random, so that it also takes space on a compressing file system.
_BLOCK = os.urandom(64 * 1024)


class DiskFullError(UnavailableError):
    """A write failed for lack of disk space or quota."""

    status = 507


def create_disk_full_error(storage_name: str, cause: object) -> DiskFullError:
    return DiskFullError(
        f"the disk that holds {storage_name} is full ({cause}); "
        "free some space, for example with `jsnorm delete JOB`"
    )


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def exceeds_file_size_limit(size_bytes: int) -> bool:
    """Whether `ulimit -f` forbids a file of this size."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return limit != resource.RLIM_INFINITY and size_bytes > limit


def check_free_space(directory: Path, storage_name: str) -> None:
    """Raise `DiskFullError` unless a small write succeeds. `statvfs` would miss a quota."""
    try:
        with TemporaryFile(dir=directory) as probe:
            probe.write(_BLOCK)
    except OSError as error:
        if is_out_of_space(error):
            raise create_disk_full_error(storage_name, error.strerror) from None


@contextmanager
def release_reserve(directory: Path) -> Iterator[None]:
    """Free the reserve file in `directory` during the block, for one caller at a time."""
    with _open_reserve(directory) as reserve:
        fcntl.flock(reserve, fcntl.LOCK_EX)
        reserve.truncate(0)
        try:
            yield
        finally:
            _extend_reserve(reserve, directory)


def refill_reserve(directory: Path) -> None:
    """Restore the reserve file as far as there is space, unless it is in use."""
    with suppress(OSError), _open_reserve(directory) as reserve:
        fcntl.flock(reserve, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _extend_reserve(reserve, directory)


def _open_reserve(directory: Path) -> IO[bytes]:
    return (directory / "disk.reserve").open("ab", buffering=0)


def _extend_reserve(reserve: IO[bytes], directory: Path) -> None:
    with suppress(OSError):
        target_bytes = min(RESERVE_BYTES, disk_usage(directory).total // 8)
        while os.fstat(reserve.fileno()).st_size < target_bytes:
            reserve.write(_BLOCK)

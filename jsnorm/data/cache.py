"""This host's cache of generated samples.

A cell's directory holds ranges of its samples as `START-STOP.npy`. A file is created atomically
and never changes, so readers take no lock. Writers take the cell's lock.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from jsnorm.core.errors import UnavailableError
from jsnorm.data.arrays import Samples, iterate_blocks, map_array, write_array
from jsnorm.data.store import DataStore

_RESERVED_BYTES = 2**28
"""The disk space that the cache leaves free for the database and the artifacts."""
_EVICTION_MARGIN = 0.05
"""The further fraction of the limit that an eviction frees, so that the next writes need none."""

type _FileStats = dict[Path, os.stat_result]


class CacheKey(NamedTuple):
    dataset: str
    variant: str
    """The split, its digest, the constants, the corruption's version and the seed."""
    corruption: str
    severity: int


class CacheEntry(NamedTuple):
    """A row of `jsnorm data cache`."""

    dataset: str
    variant: str
    cells: int
    bytes: int


class _CachedRange(NamedTuple):
    start: int
    stop: int
    path: Path


class Cache:
    def __init__(self, store: DataStore) -> None:
        self._store = store
        self._root = store.settings.home / "cache" / "corrupted"
        self._max_bytes = int(store.settings.cache_gb * 1e9)

    def load_samples(
        self,
        key: CacheKey,
        start: int,
        stop: int,
        sample_shape: tuple[int, ...],
        generate: Callable[[int, int], Samples],
        dtype: DTypeLike = np.uint8,
    ) -> Samples:
        """Memory-map samples [start, stop), calling `generate` for the uncached ranges."""
        directory = self._root.joinpath(*map(str, key))
        if (samples := _map_range(_list_ranges(directory), start, stop)) is not None:
            return samples
        with self._create_cell_lock(directory):
            ranges = _list_ranges(directory)
            if (samples := _map_range(ranges, start, stop)) is not None:
                return samples
            shape = (stop - start, *sample_shape)
            directory.mkdir(parents=True, exist_ok=True)
            self._ensure_free_space(prod(shape) * np.dtype(dtype).itemsize)
            partial_path = directory / "partial"
            try:
                blocks = _iterate_cell_blocks(ranges, start, stop, sample_shape, generate)
                write_array(partial_path, shape, blocks, dtype)
                with partial_path.open("rb+") as file:
                    os.fsync(file)
                samples = map_array(partial_path)
                # A range above the limit occupies the disk only until its memory map is freed.
                if (file_bytes := partial_path.stat().st_size) > self._max_bytes:
                    return samples
                self._add_file(partial_path, directory / f"{start}-{stop}.npy", file_bytes)
            finally:
                partial_path.unlink(missing_ok=True)
            for cached in ranges:
                if start <= cached.start and cached.stop <= stop and cached[:2] != (start, stop):
                    cached.path.unlink(missing_ok=True)
            return samples

    def list_entries(self) -> list[CacheEntry]:
        """Return one entry for each variant of each dataset."""
        files_by_variant = {path: _stat_files(path) for path in sorted(self._root.glob("*/*"))}
        return [
            CacheEntry(
                variant.parent.name,
                variant.name,
                len({path.parent for path in files}),
                _sum_sizes(files),
            )
            for variant, files in files_by_variant.items()
            if files
        ]

    def clear(self, dataset: str | None = None) -> int:
        """Delete cached samples and return their size in bytes. Open memory maps stay valid."""
        freed_bytes = 0
        for directory in list(self._root.glob("*/*/*/*/")):
            if dataset in (None, directory.parents[2].name):
                with self._create_cell_lock(directory):
                    for path, stat in _stat_files(directory, "*").items():
                        path.unlink(missing_ok=True)
                        freed_bytes += stat.st_size
        return freed_bytes

    def _create_cell_lock(self, directory: Path) -> FileLock:
        return self._store.create_lock("-".join(directory.relative_to(self._root).parts))

    def _add_file(self, source: Path, destination: Path, file_bytes: int) -> None:
        """Move a file into the cache, after evicting others if it would exceed the size limit.

        A stored upper bound of the cache's size avoids listing the files until that is reached.
        """
        size_path = self._root.with_name("corrupted.size")
        with self._store.create_lock(size_path.name):
            try:
                total_bytes = int(size_path.read_text()) + file_bytes
            except FileNotFoundError, ValueError:
                total_bytes = self._max_bytes + 1
            if total_bytes > self._max_bytes:
                files = _stat_files(self._root)
                total_bytes = _sum_sizes(files) + file_bytes
                if (excess_bytes := total_bytes - self._max_bytes) > 0:
                    total_bytes -= _evict_files(
                        files, excess_bytes, int(_EVICTION_MARGIN * self._max_bytes)
                    )
            size_path.write_text(str(total_bytes))
            source.replace(destination)

    def _ensure_free_space(self, required_bytes: int) -> None:
        """Evict ranges until `required_bytes` are free, unless evicting all would not suffice."""
        while (
            missing_bytes := required_bytes + _RESERVED_BYTES - shutil.disk_usage(self._root).free
        ) > 0:
            # A file that is still mapped frees no space, so one eviction may not be enough.
            files = _stat_files(self._root)
            if missing_bytes > _sum_sizes(files):
                raise UnavailableError(
                    f"The cache in {self._root} needs {missing_bytes / 1e6:,.0f} MB more disk "
                    "space for corrupted samples. Free some space, or set JSNORM_HOME to a larger "
                    "disk."
                )
            _evict_files(files, missing_bytes)


def _evict_files(files: _FileStats, min_bytes: int, margin_bytes: int = 0) -> int:
    """Delete the least recently used `min_bytes`, and files that fit the margin. Return the sum."""
    freed_bytes = 0
    for path, stat in sorted(files.items(), key=lambda item: item[1].st_mtime):
        if freed_bytes >= min_bytes and freed_bytes + stat.st_size > min_bytes + margin_bytes:
            break
        path.unlink(missing_ok=True)
        freed_bytes += stat.st_size
    return freed_bytes


def _sum_sizes(files: _FileStats) -> int:
    return sum(stat.st_size for stat in files.values())


def _stat_files(directory: Path, pattern: str = "*.npy") -> _FileStats:
    stats = {}
    for path in directory.rglob(pattern):
        with suppress(FileNotFoundError):
            stats[path] = path.stat()
    return stats


def _list_ranges(directory: Path) -> list[_CachedRange]:
    bounds = ((path.stem.split("-"), path) for path in directory.glob("[0-9]*-[0-9]*.npy"))
    return sorted(_CachedRange(int(start), int(stop), path) for (start, stop), path in bounds)


def _map_range(ranges: list[_CachedRange], start: int, stop: int) -> Samples | None:
    for cached in ranges:
        if cached.start <= start and stop <= cached.stop:
            # A deleted or damaged file is a cache miss.
            with suppress(FileNotFoundError, ValueError, EOFError):
                os.utime(cached.path)
                return map_array(cached.path)[start - cached.start : stop - cached.start]
    return None


def _iterate_cell_blocks(
    ranges: list[_CachedRange],
    start: int,
    stop: int,
    sample_shape: tuple[int, ...],
    generate: Callable[[int, int], Samples],
) -> Iterator[Samples]:
    """Yield samples [start, stop) in blocks, each of which is either cached or generated."""
    inner_bounds = {bound for cached in ranges for bound in cached[:2] if start < bound < stop}
    for interval in pairwise([start, *sorted(inner_bounds), stop]):
        for block_range in iterate_blocks(*interval, sample_shape):
            samples = _map_range(ranges, *block_range)
            yield generate(*block_range) if samples is None else samples

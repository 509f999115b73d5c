"""Installed datasets, stored as artifacts so that workers on other hosts can read them.

An array's key contains its digest, so the content of a key never changes.
"""

import hashlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import TooLargeError
from jsnorm.core.registries.corruptions import list_corruption_names
from jsnorm.core.settings import Settings
from jsnorm.data.arrays import Labels, Samples, Targets, write_array
from jsnorm.schemas.datasets import Manifest, PrecomputedCorruption, SplitFiles

DATASET_NAME_PATTERN = re.compile(r"[^\W_][\w.-]{0,63}")
_TEMPORARY_DIRECTORY_TTL_SECONDS = 3 * 24 * 3600


class DataStore:
    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.artifacts = Artifacts(self.settings)

    def list_dataset_names(self) -> list[str]:
        return [name for name in self.artifacts.list_names("datasets") if self.get_manifest(name)]

    def get_manifest(self, name: str) -> Manifest | None:
        key = f"datasets/{name}/manifest.json"
        if not DATASET_NAME_PATTERN.fullmatch(name) or not self.artifacts.exists(key):
            return None
        return Manifest.model_validate_json(self.artifacts.read(key))

    def list_precomputed_corruptions(self, name: str) -> tuple[str, ...]:
        file_names = self.artifacts.list_names(f"datasets/{name}/corrupted")
        return tuple(
            corruption
            for corruption in list_corruption_names()
            if f"{corruption}.json" in file_names
        )

    def get_precomputed(self, name: str, corruption: str) -> PrecomputedCorruption | None:
        key = f"datasets/{name}/corrupted/{corruption}.json"
        if not self.artifacts.exists(key):
            return None
        return PrecomputedCorruption.model_validate_json(self.artifacts.read(key))

    def put_file(self, name: str, digest: str, file: Path) -> str:
        key = f"datasets/{name}/files/{digest[:32]}{file.suffix}"
        self.artifacts.write(key, file)
        return key

    def put_samples(
        self,
        name: str,
        shape: tuple[int, ...],
        blocks: Iterable[Samples],
        dtype: DTypeLike = np.uint8,
    ) -> tuple[str, str]:
        """Store the concatenated `blocks`, and return the array's key and digest."""
        with self.create_temporary_directory() as directory:
            digest = write_samples(file := directory / "samples.npy", shape, blocks, dtype)
            return self.put_file(name, digest, file), digest

    def put_integers(self, name: str, values: Labels) -> tuple[str, str]:
        """Store a vector as int64, and return its key and digest."""
        values = values.astype("<i8")
        digest = hashlib.sha256(values.tobytes()).hexdigest()
        with self.create_temporary_directory() as directory:
            np.save(directory / "values.npy", values)
            return self.put_file(name, digest, directory / "values.npy"), digest

    def put_split(
        self,
        name: str,
        targets: Targets,
        sample_shape: tuple[int, ...],
        blocks: Iterable[Samples] | None,
        dtype: DTypeLike = np.uint8,
    ) -> SplitFiles:
        """Store a split's targets, and its samples unless `blocks` is None."""
        samples_key, samples_digest = None, ""
        if blocks is not None:
            shape = (len(targets), *sample_shape)
            samples_key, samples_digest = self.put_samples(name, shape, blocks, dtype)
        if targets.ndim == 1 and targets.dtype.kind in "iu":
            targets_key, targets_digest = self.put_integers(name, targets)
        else:
            targets_key, targets_digest = self.put_samples(
                name, targets.shape, [targets], targets.dtype
            )
        digest = compute_split_digest(samples_digest, targets_digest)
        return SplitFiles(size=len(targets), digest=digest, labels=targets_key, images=samples_key)

    def put_manifest(self, manifest: Manifest) -> None:
        key = f"datasets/{manifest.name}/manifest.json"
        self.artifacts.write(key, manifest.model_dump_json(indent=2).encode())

    def put_source_positions(self, manifest: Manifest, positions: Labels | None) -> None:
        """Store each test sample's position in its source, if no shuffle seed determines it."""
        key = _get_positions_key(manifest)
        if positions is not None:
            self.artifacts.write(key, positions.astype("<i8").tobytes())
        elif self.artifacts.exists(key):
            self.artifacts.remove(key)

    def find_source_positions(self, manifest: Manifest) -> Labels | None:
        if not self.artifacts.exists(key := _get_positions_key(manifest)):
            return None
        return np.frombuffer(self.artifacts.read(key), "<i8")

    def put_precomputed(self, name: str, precomputed: PrecomputedCorruption) -> None:
        key = f"datasets/{name}/corrupted/{precomputed.corruption}.json"
        self.artifacts.write(key, precomputed.model_dump_json(indent=2).encode())

    def remove_precomputed(self, name: str) -> None:
        self.artifacts.remove(f"datasets/{name}/corrupted")

    def remove_dataset(self, name: str) -> None:
        """Delete the manifests first, so that no reader finds one whose files are missing."""
        self.artifacts.remove(f"datasets/{name}/manifest.json")
        self.remove_precomputed(name)
        self.artifacts.remove(f"datasets/{name}")

    def prune_files(self, name: str) -> None:
        """Delete the files that no manifest names: those of a failed or replaced import."""
        records = [
            self.get_precomputed(name, corruption)
            for corruption in self.list_precomputed_corruptions(name)
        ]
        manifests_json = " ".join(
            record.model_dump_json() for record in (self.get_manifest(name), *records) if record
        )
        for file in self.artifacts.list_names(f"datasets/{name}/files"):
            if file not in manifests_json:
                self.artifacts.remove(f"datasets/{name}/files/{file}")

    @contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        """Create a directory in `JSNORM_HOME`, since the system's is often small or in memory."""
        parent = self.settings.home / "cache" / "scratch"
        parent.mkdir(parents=True, exist_ok=True)
        for path in parent.iterdir():
            with suppress(OSError):  # A killed import does not delete its directory.
                if time.time() - path.stat().st_mtime > _TEMPORARY_DIRECTORY_TTL_SECONDS:
                    shutil.rmtree(path)
        with TemporaryDirectory(dir=parent) as directory:
            yield Path(directory)

    def create_lock(self, name: str) -> FileLock:
        """Return a lock that excludes the other processes on this host."""
        directory = self.settings.home / "cache" / "locks"
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / hashlib.sha256(name.encode()).hexdigest()[:32])


def _get_positions_key(manifest: Manifest) -> str:
    return f"datasets/{manifest.name}/positions/{manifest.splits['test'].digest}"


def write_samples(
    file: Path, shape: tuple[int, ...], blocks: Iterable[Samples], dtype: DTypeLike = np.uint8
) -> str:
    """Write the concatenated `blocks`, and return the array's digest."""
    dtype = np.dtype(dtype)
    check_disk_space(file.parent, prod(shape) * dtype.itemsize)
    # Stored results refer to digests of uint8 arrays that do not include the dtype.
    digest = hashlib.sha256(f"{shape}{'' if dtype == np.uint8 else dtype.str}".encode())

    def hash_blocks() -> Iterator[Samples]:
        for block in map(np.ascontiguousarray, blocks):
            digest.update(block.data)
            yield block

    write_array(file, shape, hash_blocks(), dtype)
    return digest.hexdigest()


def compute_split_digest(samples_digest: str, targets_digest: str) -> str:
    return hashlib.sha256(f"{samples_digest} {targets_digest}".encode()).hexdigest()[:16]


def check_disk_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise TooLargeError(
            f"The operation needs {required_bytes / 1e6:,.0f} MB, and the disk of {directory} has "
            f"{free_bytes / 1e6:,.0f} MB free"
        )

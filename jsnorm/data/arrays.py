"""Read and write `.npy` files in blocks, and define the size limits of an import."""

import hashlib
import mmap
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jsnorm.core.errors import InvalidInputError

MAX_UNPACKED_BYTES = 100 * 10**9
MAX_ARCHIVE_FILES = 2_000_000
MAX_FILE_PIXELS = 80_000_000
MAX_STORED_IMAGE_SIZE = 1024
MAX_CLASSES = 100_000


Samples = NDArray[Any]
Targets = NDArray[Any]
Images = NDArray[np.uint8]
Labels = NDArray[np.int64]

_BLOCK_ELEMENTS = 2**23


def iterate_blocks(
    start: int, stop: int, sample_shape: tuple[int, ...]
) -> Iterator[tuple[int, int]]:
    """Divide samples [start, stop) into ranges that fit in memory."""
    block_size = max(1, _BLOCK_ELEMENTS // prod(sample_shape))
    for block_start in range(start, stop, block_size):
        yield block_start, min(block_start + block_size, stop)


def map_array(path: Path) -> NDArray[Any]:
    """Memory-map a `.npy` file, read-only. Accessed pages count as resident until it is freed."""
    array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    return array


def release_pages(array: NDArray[Any]) -> None:
    """Remove the pages of a read-only memory map from the resident set. `array` stays valid."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap):
        base.madvise(mmap.MADV_DONTNEED)


def map_untrusted_array(path: Path, display_name: str) -> NDArray[Any]:
    try:
        array = map_array(path)
    except (ValueError, EOFError, SyntaxError, TokenError, OverflowError) as error:
        raise InvalidInputError(
            f"{display_name} is truncated, is not a NumPy array, or holds pickled objects, which "
            "jsnorm never loads"
        ) from error
    if not isinstance(array, np.ndarray):
        raise InvalidInputError(f"{display_name} is an archive, not one NumPy array")
    return array


def read_rows(path: Path, rows: Labels) -> NDArray[Any]:
    """Read scattered rows of a `.npy` file. A memory map would page in most of the file."""
    array = np.lib.format.open_memmap(path, "r")
    if not array.flags.c_contiguous:
        return np.array(array[rows])
    output = np.empty((len(rows), *array.shape[1:]), array.dtype)
    starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    with path.open("rb") as file:
        for start, stop in pairwise(starts):
            file.seek(array.offset + int(rows[start]) * output[0].nbytes)
            file.readinto(output[start:stop].view(np.uint8).data)
    return output


def write_array(
    path: Path, shape: tuple[int, ...], blocks: Iterable[Samples], dtype: DTypeLike = np.uint8
) -> None:
    """Write what `numpy.save` would for the concatenated `blocks`, which have `dtype`."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)


def compute_file_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        return hashlib.file_digest(file, lambda: digest).hexdigest()

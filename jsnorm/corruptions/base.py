"""Shared array types, severity parameters, compiler settings and the thread pool."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from jsnorm.corruptions.constants import Constants

Uint8Array = NDArray[np.uint8]
FloatArray = NDArray[np.floating[Any]]
IndexArray = NDArray[np.integer[Any]]
SeverityParameters = float | tuple[float, ...]


@dataclass(frozen=True)
class ImageCorruption:
    """A batched corruption of contiguous uint8 (N, H, W, 3) images.

    `function(images, random_streams, *parameters)` returns a new array.
    """

    function: Callable[..., Uint8Array]
    parameters: dict[Constants, Sequence[SeverityParameters]]

    def get_parameters(self, constants: Constants, severity: int) -> tuple[float, ...]:
        values = self.parameters[constants][severity - 1]
        return values if isinstance(values, tuple) else (values,)


def define_corruption(
    *, cifar: Sequence[SeverityParameters], imagenet: Sequence[SeverityParameters]
) -> Callable[[Callable[..., Uint8Array]], ImageCorruption]:
    """Attach each benchmark's constants, for severities 1 to 5, to a corruption."""
    return lambda function: ImageCorruption(function, {"cifar": cifar, "imagenet": imagenet})


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on first use. No fast-math: results are truncated, so rounding errors change them."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def convert_to_uint8(images: FloatArray) -> Uint8Array:
    """Clip to [0, 1], scale and truncate, as the benchmarks do."""
    output = np.empty(images.shape, np.uint8)
    _truncate_to_uint8(images.ravel(), output.ravel())
    return output


@compile_kernel
def _truncate_to_uint8(values: FloatArray, output: Uint8Array) -> None:
    for i in range(len(values)):
        output[i] = np.int32(min(max(values[i], 0.0), 1.0) * 255)


def get_thread_count() -> int:
    """Return `OMP_NUM_THREADS` if it is set, otherwise the number of usable cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    return os.process_cpu_count() or 1


def map_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], thread_count: int | None = None
) -> list[R]:
    """Map in order. The pool is shut down on return, so a later fork is safe."""
    thread_count = min(thread_count or get_thread_count(), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))

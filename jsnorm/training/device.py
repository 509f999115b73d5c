"""Select and configure a run's device, copy data to it, and release its memory."""

import ctypes
import gc
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from jsnorm.core.errors import InvalidInputError
from jsnorm.training.cuda_graphs import release_graphs
from jsnorm.training.gpu_check import find_gpu_problem, list_gpus

MAX_CACHED_BYTES = 2**30
"""The memory that an idle process may keep on a GPU. On the host it may keep twice as much."""
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def select_device(requested: str = "auto") -> str:
    """Resolve `auto` to the fastest device that works, with a warning about each that does not."""
    gpus = list_gpus()
    devices = [*gpus, *["mps"] * torch.backends.mps.is_available(), "cpu"]
    if requested == "auto":
        while devices[0] in gpus and (problem := find_gpu_problem(devices[0])):
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
            del devices[0]
        return devices[0]
    name = "cuda:0" if requested == "cuda" else requested
    if name not in devices:
        raise InvalidInputError(
            f"this machine has no device {requested!r}; available: {', '.join(devices)}"
        )
    if name in gpus and (problem := find_gpu_problem(name)):
        raise InvalidInputError(problem)
    return name


def describe_device(device: str) -> str:
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)} ({device})"
    if device == "mps":
        return "Apple GPU (mps)"
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"


def get_torch_dtype(values: NDArray[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, values.dtype)).dtype


def copy_to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array, which may be read-only, to the device without synchronizing."""
    dtype = get_torch_dtype(values)
    staged = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    staged.numpy()[...] = values
    return staged.to(device, non_blocking=device.type == "cuda")


def get_float32_memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but ten times slower where cuDNN may not use tensor cores."""
    return torch.contiguous_format if device.type == "cuda" else torch.channels_last


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def use_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Enable cuDNN's autotuning, which takes seconds once and saves a quarter of each step."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def is_out_of_memory(error: BaseException) -> bool:
    patterns = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError) or any(text in str(error) for text in patterns)


def has_memory_to_double(device: str) -> bool:
    """Return whether this process could double its memory on a GPU, and leave as much free."""
    return torch.cuda.mem_get_info(device)[0] > 2 * torch.cuda.memory_reserved(device)


def disable_malloc_trim() -> None:
    """Keep freed memory in the process, which avoids page faults in every step."""
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)
        _GLIBC.mallopt(mmap_max, 0)


def release_cached_memory(device: str) -> None:
    """Return a large run's cached memory to the operating system and the GPU driver."""
    if (
        _GLIBC
        and (memory := psutil.Process().memory_info()).rss - memory.shared > 2 * MAX_CACHED_BYTES
    ):
        _GLIBC.malloc_trim(ctypes.c_size_t(0))
    if device.startswith("cuda") and torch.cuda.memory_reserved(device) > MAX_CACHED_BYTES:
        release_graphs()
        gc.collect()
        torch.cuda.empty_cache()

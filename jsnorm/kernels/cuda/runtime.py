"""Compile and launch Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from jsnorm.kernels._compat import get_cuda_device_index, get_cuda_stream_handle

MAX_CACHED_LAUNCHERS = 4096
_SCALAR_TYPES = frozenset({int, float, bool, type(None)})
_launchers: dict[tuple[Any, ...], Callable[..., None]] = {}


def compile_kernel(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], first_tensor: Tensor, *args: Any, warp_count: int = 4
) -> None:
    """Launch on the device of `first_tensor`, which need not be the current device."""
    device_index = first_tensor.get_device()
    if device_index < 0:  # Triton's interpreter.
        kernel[grid](first_tensor, *args, num_warps=warp_count, enable_fp_fusion=True)
        return
    if device_index != get_cuda_device_index():
        with torch.cuda.device(device_index):
            launch_kernel(kernel, grid, first_tensor, *args, warp_count=warp_count)
        return
    # Triton's dispatch costs more than the launch, so cache the compiled kernel by everything that
    # Triton specializes on: the scalars, and each tensor's dtype and 16-byte alignment.
    signature: list[Any] = [id(kernel), grid, warp_count, device_index]
    values, address_bits = [], 0
    for value in first_tensor, *args:
        if type(value) in _SCALAR_TYPES:
            signature.append(value)
            values.append(value)
        else:
            signature.append(value.dtype)
            values.append(address := value.data_ptr())
            address_bits |= address
    key, is_aligned = tuple(signature), address_bits % 16 == 0
    if is_aligned and (launcher := _launchers.get(key)):
        launcher(*values, stream=get_cuda_stream_handle(device_index))
        return
    compiled = kernel[grid](first_tensor, *args, num_warps=warp_count, enable_fp_fusion=True)
    if is_aligned:
        if len(_launchers) >= MAX_CACHED_LAUNCHERS:
            _launchers.clear()
        _launchers[key] = compiled[(*grid, 1, 1)[:3]]


@compile_kernel
def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def check_launch(device: torch.device) -> None:
    """Raise unless Triton works: it needs a recent GPU, and a C compiler for its launcher."""
    for _ in range(2):  # The second launch uses the cached launcher.
        output = torch.zeros(1, device=device, dtype=torch.float32)
        launch_kernel(_store_one, (1,), output)
        if output.item() != 1:
            raise RuntimeError(f"a test kernel stored {output.item()}, expected 1")

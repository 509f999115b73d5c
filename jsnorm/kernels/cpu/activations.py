"""Activation functions for inference. The 16-bit kernel also applies them to its input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jsnorm.kernels.cpu.elementary import MAX_NORMAL_TAIL, MIN_EXPONENT, exp, normal_tail
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    compile_function,
    compile_helper,
    compile_kernel,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    abs_lanes,
    load,
    offset_pointer,
    select_below,
    store,
    to_pointers,
)

BLOCK_SIZE = 1024
IDENTITY, GELU, SILU, HARDSWISH = range(4)
KINDS: dict[Any, int] = {
    functional.gelu: GELU,
    functional.silu: SILU,
    functional.hardswish: HARDSWISH,
}


@compile_helper
def _apply_gelu(x: Pointer, count: int, y: Pointer) -> None:
    """Write max(x, 0) - |x| Φ(-|x|)."""
    for i in range(0, count, LANES):
        value = load(x, i, count - i)
        magnitude = abs_lanes(value)
        magnitude = select_below(magnitude, MAX_NORMAL_TAIL, magnitude, MAX_NORMAL_TAIL)
        tail = magnitude * normal_tail(magnitude)
        store(y, i, select_below(value, 0.0, 0.0, value) - tail, count - i)


@compile_helper
def _apply_silu(x: Pointer, count: int, y: Pointer) -> None:
    """Write max(x, 0) - |x| sigmoid(-|x|)."""
    for i in range(0, count, LANES):
        value = load(x, i, count - i)
        magnitude = select_below(abs_lanes(value), -MIN_EXPONENT, abs_lanes(value), 0.0)
        odds = exp(0.0 - magnitude)
        tail = magnitude * odds / (odds + 1.0)
        store(y, i, select_below(value, 0.0, 0.0, value) - tail, count - i)


@compile_helper
def _apply_hardswish(x: Pointer, count: int, y: Pointer) -> None:
    for i in range(0, count, LANES):
        value = load(x, i, count - i)
        gate = select_below(value, 3.0, value * (1 / 6) + 0.5, 1.0)
        store(y, i, value * select_below(gate, 0.0, 0.0, gate), count - i)


@compile_function
def apply_activation(kind: int, x: Pointer, count: int, y: Pointer) -> None:
    if kind == GELU:
        _apply_gelu(x, count, y)
    elif kind == SILU:
        _apply_silu(x, count, y)
    else:
        _apply_hardswish(x, count, y)


@parallelize
def _apply_blocks(
    worker: int, worker_count: int, zero: Any, kind: int, addresses: Addresses, count: int
) -> None:
    x, y = to_pointers(addresses, zero)
    block_count = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
    for block in range(*split_range(block_count, worker, worker_count)):
        start = block * BLOCK_SIZE
        length = min(BLOCK_SIZE, count - start)
        apply_activation(kind, offset_pointer(x, start), length, offset_pointer(y, start))


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig, zero: Any, kind: int, addresses: Addresses, count: int
) -> None:
    _apply_blocks(thread_config, zero, kind, addresses, count)


def forward(x: Tensor, kind: int, inplace: bool) -> Tensor:
    """`x` is dense float32. The error is below 3e-7 max(1, |x|)."""
    y = x if inplace else torch.empty_like(x)
    thread_config = get_thread_config(torch.get_num_threads(), x.numel(), x.numel())
    zero = get_type_tokens(torch.float32)[1]
    _run_forward(thread_config, zero, kind, (x.data_ptr(), y.data_ptr()), x.numel())
    return y

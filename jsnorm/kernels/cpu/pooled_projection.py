"""A linear map of each point, reduced to its maxima and moments without storing its output."""

from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jsnorm.kernels.cpu.matmul import MATMUL_ROWS, define_matmul
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    allocate_scratch,
    compile_helper,
    compile_kernel,
    free_scratch,
    get_thread_config,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    load,
    offset_pointer,
    prefetch,
    select_below,
    splat,
    store,
    to_float64,
    to_pointer,
    to_pointers,
    zeros_like,
)

POINTS_PER_BLOCK = 36
BLOCK_SIZE = (POINTS_PER_BLOCK + 1) * LANES
"""A block holds 16 channels of consecutive points. Padding avoids cache set conflicts."""
_multiply_matrices = define_matmul(MATMUL_ROWS, (LANES, BLOCK_SIZE, 1), accumulate=False)
_ZERO = np.float32(0)


class ProjectionShape(NamedTuple):
    sample_count: int
    group_count: int
    group_size: int
    in_channels: int
    out_channels: int


@compile_helper
def _get_scratch_size(shape: ProjectionShape) -> int:
    return 4 * BLOCK_SIZE * (1 + shape.in_channels // LANES)


@compile_helper
def _update_maxima(
    products: Pointer, first_point: int, count: int, maxima: Pointer, indices: Pointer
) -> None:
    maximum, index = load(maxima, 0), load(indices, 0)
    point = splat(np.float32(first_point))
    for i in range(count):
        value = load(products, i * LANES)
        index = select_below(maximum, value, point, index)
        maximum = select_below(maximum, value, value, maximum)
        point += 1.0
    store(maxima, 0, maximum)
    store(indices, 0, index)


@compile_helper
def _update_sums(products: Pointer, count: int, sums: Pointer, stride: int) -> None:
    """Add to the sums of the values and of their squares, which float64 keeps from cancelling."""
    center = load(products, 0)
    total = squares = zeros_like(center)
    for i in range(1, count):
        deviation = load(products, i * LANES) - center
        total, squares = total + deviation, squares + deviation * deviation
    center, total = to_float64(center), to_float64(total)
    store(sums, 0, load(sums, 0) + total + count * center)
    squares = to_float64(squares) + center * (2.0 * total + count * center)
    store(sums, stride, load(sums, stride) + squares)


@parallelize
def _project_samples(
    worker: int, worker_count: int, shape: ProjectionShape, addresses: Addresses, scratch: int
) -> None:
    sample_count, group_count, group_size, in_channels, out_channels = shape
    x, weight, maxima, indices = to_pointers(addresses[:4], _ZERO)
    products = to_pointer(scratch + worker * _get_scratch_size(shape), _ZERO)
    blocks = offset_pointer(products, BLOCK_SIZE)
    for i in range(0, in_channels // LANES * BLOCK_SIZE, LANES):
        store(blocks, i, splat(_ZERO))
    first_sample, end_sample = split_range(sample_count, worker, worker_count)
    for group in range(first_sample * group_count, end_sample * group_count):
        sums = offset_pointer(
            to_pointer(addresses[4], 0.0), group // group_count * 2 * out_channels
        )
        for first_point in range(0, group_size, POINTS_PER_BLOCK):
            count = min(POINTS_PER_BLOCK, group_size - first_point)
            points = offset_pointer(x, (group * group_size + first_point) * in_channels)
            for i in range(count):
                for block in range(in_channels // LANES):
                    values = load(points, i * in_channels + block * LANES)
                    store(blocks, block * BLOCK_SIZE + i * LANES, values)
            prefetch_offset = count * in_channels
            for c in range(0, out_channels, LANES):
                # Beyond the last point this multiplies stale values, and the result is unused.
                for i in range(0, count * LANES, MATMUL_ROWS * LANES):
                    for _ in range(MATMUL_ROWS // 2):
                        prefetch(points, prefetch_offset)
                        prefetch_offset += LANES
                    _multiply_matrices(
                        offset_pointer(blocks, i),
                        offset_pointer(weight, c * in_channels),
                        in_channels // LANES,
                        LANES,
                        offset_pointer(products, i),
                    )
                offset = group * out_channels + c
                targets = offset_pointer(maxima, offset), offset_pointer(indices, offset)
                _update_maxima(products, first_point, count, targets[0], targets[1])
                _update_sums(products, count, offset_pointer(sums, c), out_channels)


@compile_kernel
def _run_forward(thread_config: ThreadConfig, shape: ProjectionShape, addresses: Addresses) -> None:
    scratch = allocate_scratch(thread_config[1] * _get_scratch_size(shape))
    _project_samples(thread_config, shape, addresses, scratch)
    free_scratch(scratch)


def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce `x @ weight.T`, for contiguous float32 (N, groups, points, in_channels).

    Both channel counts are multiples of 16, and a group has at most 2 ** 24 points.

    Returns:
        The maximum of each group, (N, groups, out_channels); the index of its point; and each
        sample's mean and mean square, (N, 2, out_channels) in float64.
    """
    shape = ProjectionShape._make([*x.shape, len(weight)])
    blocks = weight.reshape(-1, LANES, shape.in_channels).mT.contiguous()
    maxima = x.new_full((*x.shape[:2], len(weight)), -inf)
    indices = torch.zeros_like(maxima)
    sums = x.new_zeros(len(x), 2, len(weight), dtype=torch.float64)
    thread_config = get_thread_config(torch.get_num_threads(), x.numel(), len(x))
    _run_forward(
        thread_config, shape, tuple(t.data_ptr() for t in (x, blocks, maxima, indices, sums))
    )
    maxima += 0 * sums[:, :1]  # The comparisons skip NaN, but the sums do not.
    return maxima, indices.long(), sums / (shape.group_count * shape.group_size)

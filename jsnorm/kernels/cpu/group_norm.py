"""GroupNorm and ReLU for CPU inference, one sample at a time so that it stays in the cache."""

from math import inf, sqrt
from typing import Any

import torch
from torch import Tensor

from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    allocate_scratch,
    compile_helper,
    compile_kernel,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    load,
    offset_pointer,
    select_below,
    splat,
    store,
    to_float64,
    to_pointer,
    to_pointers,
    zeros_like,
)

ROWS_PER_PARTIAL_SUM = 32
"""How many rows are summed in float32 before conversion to float64."""

GroupNormShape = tuple[int, int, int, int]
"""The number of samples, positions, channels, and channels per group."""


@compile_helper
def _compute_channel_moments(
    shape: GroupNormShape, x: Pointer, means: Pointer, variances: Pointer
) -> None:
    _, position_count, channel_count, _ = shape
    for c in range(0, channel_count, LANES):
        count = channel_count - c
        # Centering on the first value avoids cancellation under a large mean.
        center = load(x, c, count)
        total = squares = splat(0.0)
        for block_start in range(0, position_count, ROWS_PER_PARTIAL_SUM):
            block_sum = block_squares = zeros_like(center)
            for row in range(block_start, min(block_start + ROWS_PER_PARTIAL_SUM, position_count)):
                deviation = load(x, row * channel_count + c, count) - center
                block_sum = block_sum + deviation
                block_squares = block_squares + deviation * deviation
            total, squares = total + to_float64(block_sum), squares + to_float64(block_squares)
        mean_offset = total / position_count
        store(means, c, to_float64(center) + mean_offset, count)
        store(variances, c, squares / position_count - mean_offset * mean_offset, count)


@parallelize
def _normalize_samples(
    worker: int,
    worker_count: int,
    shape: GroupNormShape,
    parameter_type: Any,
    addresses: Addresses,
    scratch: int,
    eps: float,
    min_value: float,
) -> None:
    sample_count, position_count, channel_count, group_size = shape
    x, y, weight, bias = to_pointers(addresses, parameter_type)
    worker_scratch = scratch + 32 * channel_count * worker
    means = to_pointer(worker_scratch, 0.0)
    variances = to_pointer(worker_scratch + 8 * channel_count, 0.0)
    centers = to_pointer(worker_scratch + 16 * channel_count, parameter_type)
    slopes = to_pointer(worker_scratch + 24 * channel_count, parameter_type)
    for sample in range(*split_range(sample_count, worker, worker_count)):
        source = offset_pointer(x, sample * position_count * channel_count)
        target = offset_pointer(y, sample * position_count * channel_count)
        _compute_channel_moments(shape, source, means, variances)
        for group_start in range(0, channel_count, group_size):
            mean = var = 0.0
            for c in range(group_start, group_start + group_size):
                mean += means[c] / group_size
            for c in range(group_start, group_start + group_size):
                var += (variances[c] + (means[c] - mean) ** 2) / group_size
            for c in range(group_start, group_start + group_size):
                centers[c], slopes[c] = mean, weight[c] / sqrt(abs(var) + eps)
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            center = load(centers, c, count)
            slope = load(slopes, c, count)
            shift = load(bias, c, count)
            for i in range(c, position_count * channel_count, channel_count):
                value = (load(source, i, count) - center) * slope + shift
                store(target, i, select_below(value, min_value, min_value, value), count)


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    shape: GroupNormShape,
    parameter_type: Any,
    addresses: Addresses,
    eps: float,
    min_value: float,
) -> None:
    scratch = allocate_scratch(32 * shape[2] * thread_config[1])
    _normalize_samples(thread_config, shape, parameter_type, addresses, scratch, eps, min_value)
    free_scratch(scratch)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, group_size: int, eps: float, relu: bool
) -> Tensor:
    """Normalize the channels-last `x` over groups of `group_size` channels."""
    x = x.float()
    y, (sample_count, channel_count, height, width) = torch.empty_like(x), x.shape
    thread_config = get_thread_config(torch.get_num_threads(), x.numel(), sample_count)
    shape = (sample_count, height * width, channel_count, group_size)
    parameter_type = get_type_tokens(torch.float32)[1]
    addresses = x.data_ptr(), y.data_ptr(), weight.data_ptr(), bias.data_ptr()
    _run_forward(thread_config, shape, parameter_type, addresses, eps, 0.0 if relu else -inf)
    return y

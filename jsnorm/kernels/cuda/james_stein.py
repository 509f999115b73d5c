"""The James-Stein layers on the GPU. docs/norms.md derives the backward pass.

Each direction has three stages: sum chunks of the tensor, compute three terms per channel, and
rescale. No atomics are used, so results are deterministic.

A positive `group_size`, a power of two, replaces the shrinkage by pooling the statistics of that
many adjacent channels. That gives BatchNorm and InstanceNorm (1), and GroupNorm.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from jsnorm.kernels.cuda.runtime import compile_kernel, launch_kernel, round_up_to_power_of_two
from jsnorm.kernels.cuda.shared import apply_activation, load_gradient
from jsnorm.kernels.cuda.tiles import TILE_SIZE, TilePlan, compute_offsets, compute_tiles
from jsnorm.kernels.dispatch import TensorSpec
from jsnorm.kernels.reference import RunningBuffers

WARP_COUNT = 8
MAX_SINGLE_LAUNCH_ELEMENTS = 2**15
"""Samples up to this size get one program each, which runs all three stages."""


@compile_kernel
def _sum_chunks(
    x: tl.tensor,
    grad_y: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Sum u and u * (x - center), where u is grad_y or, in the forward pass, x - center."""
    group, chunk = tl.program_id(0) // chunk_count, tl.program_id(0) % chunk_count
    r, c = (
        tl.arange(0, BLOCK_ROWS),
        tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS),
    )
    centers = statistics + 2 * group * channel_count + c
    if grad_y is None:
        # Centering on the mean of the first rows avoids cancellation under a large mean.
        mask = (r < row_count)[:, None] & (c < channel_count)[None, :]
        first_rows = tl.load(
            x + compute_offsets(group, r, c, row_count, channel_count, run_length, CHANNELS_LAST),
            mask,
            0.0,
        )
        center = tl.sum(first_rows.to(tl.float32), 0) / tl.minimum(row_count, BLOCK_ROWS)
        if chunk == 0:
            tl.store(centers, center, c < channel_count)
    else:
        center = tl.load(centers, c < channel_count, 0.0)
    u_sum = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    product_sum = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start_index in range(chunk * BLOCK_ROWS, row_count, chunk_count * BLOCK_ROWS):
        mask = (start_index + r < row_count)[:, None] & (c < channel_count)[None, :]
        i = compute_offsets(
            group, start_index + r, c, row_count, channel_count, run_length, CHANNELS_LAST
        )
        deviation = tl.where(mask, tl.load(x + i, mask).to(tl.float32) - center[None, :], 0.0)
        u = deviation
        if grad_y is not None:
            u = load_gradient(grad_y, output, None, i, mask)
        u_sum += u
        product_sum += u * deviation
    sum_pointers = sums + 2 * tl.program_id(0) * channel_count + c
    tl.store(sum_pointers, tl.sum(u_sum, 0), c < channel_count)
    tl.store(sum_pointers + channel_count, tl.sum(product_sum, 0), c < channel_count)


@compile_kernel
def _reduce_chunks(
    sums: tl.tensor,
    chunk_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    s, c = tl.arange(0, BLOCK_CHUNKS)[:, None], tl.arange(0, BLOCK_CHANNELS)[None, :]
    u_sum = tl.zeros((BLOCK_CHUNKS, BLOCK_CHANNELS), tl.float32)
    product_sum = tl.zeros((BLOCK_CHUNKS, BLOCK_CHANNELS), tl.float32)
    for start_index in range(0, chunk_count, BLOCK_CHUNKS):
        sum_pointers = (
            sums + 2 * (tl.program_id(0) * chunk_count + start_index + s) * channel_count + c
        )
        mask = (start_index + s < chunk_count) & (c < channel_count)
        u_sum += tl.load(sum_pointers, mask, 0.0)
        product_sum += tl.load(sum_pointers + channel_count, mask, 0.0)
    return tl.sum(u_sum, 0), tl.sum(product_sum, 0)


@compile_kernel
def _compute_shrinkage(
    values: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the factor, `values / max(|values|)`, and the factor's derivative by the latter."""
    largest = tl.max(tl.abs(values), 0)
    is_shrunk = (largest > 1e-37) & (count > 2)
    scaled = values / tl.where(is_shrunk, largest, 1.0)
    mean, squares = tl.sum(scaled, 0) / count, tl.where(is_shrunk, tl.sum(scaled * scaled, 0), 1.0)
    excess = (count - 2) * mean * mean / squares
    slope = 2 * ((count - 2) * mean / count - excess * scaled) / squares
    # Under a large mean the factor is close to 1, where this form has the least rounding error.
    deviation = tl.where(tl.arange(0, values.shape[0]) < count, scaled - mean, 0.0)
    factor = 1 - (count - 2) * tl.sum(deviation * deviation, 0) / count / squares
    return tl.where(is_shrunk, factor, 1.0), scaled, tl.where(is_shrunk, slope, 0.0)


@compile_kernel
def _average_groups(values: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Return the mean over each channel's group."""
    if GROUP_SIZE > 1:
        grouped = tl.reshape(values, (values.shape[0] // GROUP_SIZE, GROUP_SIZE))
        means = tl.sum(grouped, 1, keep_dims=True) / GROUP_SIZE
        values = tl.reshape(tl.broadcast_to(means, grouped.shape), values.shape)
    return values


@compile_kernel
def _pool_moments(
    mean: tl.tensor, var: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    group_mean = _average_groups(mean, GROUP_SIZE)
    return group_mean, _average_groups(var + (mean - group_mean) * (mean - group_mean), GROUP_SIZE)


@compile_kernel
def _compute_forward_terms(
    sums: tl.tensor,
    statistics: tl.tensor,
    terms: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batch_count: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    c = tl.arange(0, BLOCK_CHANNELS)
    mask, mean_pointers = c < channel_count, statistics + 2 * tl.program_id(0) * channel_count + c
    u_sum, product_sum = _reduce_chunks(
        sums, chunk_count, channel_count, BLOCK_CHUNKS, BLOCK_CHANNELS
    )
    mean_offset = u_sum / row_count
    mean, var = (
        tl.load(mean_pointers, mask, 0.0) + mean_offset,
        tl.abs(product_sum / row_count - mean_offset * mean_offset),
    )
    if GROUP_SIZE:
        shrunk_mean, shrunk_var = _pool_moments(mean, var, GROUP_SIZE)
    else:
        shrunk_mean = _compute_shrinkage(mean, channel_count)[0] * mean
        shrunk_var = _compute_shrinkage(var, channel_count)[0] * var
    slope = tl.load(weight + c, mask) * tl.rsqrt(shrunk_var + eps)
    term = terms + 3 * tl.program_id(0) * channel_count + c
    tl.store(term, slope, mask)
    tl.store(term + channel_count, tl.load(bias + c, mask) + slope * (mean - shrunk_mean), mask)
    if batch_count is not None:
        updated_count = tl.load(batch_count) + 1
        old_mean, old_var = tl.load(running_mean + c, mask), tl.load(running_var + c, mask)
    tl.debug_barrier()  # Every thread has read what is overwritten below.
    tl.store(mean_pointers, mean, mask)
    tl.store(mean_pointers + channel_count, var, mask)
    if batch_count is not None:
        update_rate = tl.where(momentum < 0, 1 / updated_count.to(tl.float32), momentum)
        tl.store(batch_count, updated_count)
        tl.store(running_mean + c, old_mean + update_rate * (shrunk_mean - old_mean), mask)
        unbiased = shrunk_var * (row_count / (row_count - 1))
        tl.store(running_var + c, old_var + update_rate * (unbiased - old_var), mask)


@compile_kernel
def _compute_backward_terms(
    sums: tl.tensor,
    statistics: tl.tensor,
    terms: tl.tensor,
    weight: tl.tensor,
    grads: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    c = tl.arange(0, BLOCK_CHANNELS)
    mask, offsets = c < channel_count, 2 * tl.program_id(0) * channel_count + c
    grad_bias, product_sum = _reduce_chunks(
        sums, chunk_count, channel_count, BLOCK_CHUNKS, BLOCK_CHANNELS
    )
    mean = tl.load(statistics + offsets, mask, 0.0)
    var = tl.load(statistics + offsets + channel_count, mask, 0.0)
    if GROUP_SIZE:
        group_mean, shrunk_var = _pool_moments(mean, var, GROUP_SIZE)
        mean_shift = mean - group_mean
    else:
        mean_factor, mean_scaled, mean_slope = _compute_shrinkage(mean, channel_count)
        var_factor, var_scaled, var_slope = _compute_shrinkage(var, channel_count)
        mean_shift, shrunk_var = (1 - mean_factor) * mean, var_factor * var
    rstd = tl.where(mask, tl.rsqrt(shrunk_var + eps), 0.0)
    gain = tl.load(weight + c, mask, 0.0) * rstd
    grad_weight = rstd * (product_sum + mean_shift * grad_bias)
    tl.store(grads + offsets, grad_weight, mask)
    tl.store(grads + offsets + channel_count, grad_bias, mask)
    grad_mean, grad_var = -gain * grad_bias, -0.5 * gain * rstd * grad_weight
    if GROUP_SIZE:
        grad_var = _average_groups(grad_var, GROUP_SIZE)
        grad_mean = _average_groups(grad_mean, GROUP_SIZE) + 2 * mean_shift * grad_var
    else:
        grad_mean = mean_factor * grad_mean + tl.sum(grad_mean * mean_scaled, 0) * mean_slope
        grad_var = var_factor * grad_var + tl.sum(grad_var * var_scaled, 0) * var_slope
    term = terms + 3 * tl.program_id(0) * channel_count + c
    tl.store(term, 2 * grad_var / row_count, mask)
    tl.store(term + channel_count, grad_mean / row_count, mask)
    tl.store(term + 2 * channel_count, gain, mask)


@compile_kernel
def _rescale(
    x: tl.tensor,
    grad_y: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    RELU: tl.constexpr,
    chunk_count: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Write slope * (x - mean) + offset + gain * grad_y to `out`.

    With `grad_y`, `residual` is an output that receives the residual's gradient.
    """
    group, chunk = tl.program_id(0) // chunk_count, tl.program_id(0) % chunk_count
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask, term = (
        (c < channel_count)[None, :],
        terms + 3 * group * channel_count + c[None, :],
    )
    mean = tl.load(statistics + 2 * group * channel_count + c[None, :], channel_mask)
    slope, offset = tl.load(term, channel_mask), tl.load(term + channel_count, channel_mask)
    if grad_y is not None:
        gain = tl.load(term + 2 * channel_count, channel_mask)
    for start_index in range(chunk * BLOCK_ROWS, row_count, chunk_count * BLOCK_ROWS):
        r = start_index + tl.arange(0, BLOCK_ROWS)
        i, mask = (
            compute_offsets(group, r, c, row_count, channel_count, run_length, CHANNELS_LAST),
            (r < row_count)[:, None] & channel_mask,
        )
        value = (tl.load(x + i, mask).to(tl.float32) - mean) * slope + offset
        if grad_y is None:
            value = apply_activation(value, residual, i, mask, RELU)
        else:
            value += load_gradient(grad_y, output, residual, i, mask) * gain
        tl.store(out + i, value, mask)


@compile_kernel
def _process_samples(
    x: tl.tensor,
    grad_y: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    RELU: tl.constexpr,
    weight: tl.tensor,
    bias_or_grads: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Run all three stages of either direction, with one program for each sample."""
    _sum_chunks(
        x,
        grad_y,
        output,
        statistics,
        sums,
        1,
        row_count,
        channel_count,
        run_length,
        CHANNELS_LAST,
        BLOCK_ROWS,
        BLOCK_CHANNELS,
    )
    tl.debug_barrier()
    # fmt: off
    if grad_y is None:
        _compute_forward_terms(
            sums, statistics, terms, weight, bias_or_grads, None, None, None, 0.0, eps,
            GROUP_SIZE, 1, row_count, channel_count, 1, BLOCK_CHANNELS,
        )
    else:
        _compute_backward_terms(
            sums, statistics, terms, weight, bias_or_grads, eps,
            GROUP_SIZE, 1, row_count, channel_count, 1, BLOCK_CHANNELS,
        )
    tl.debug_barrier()
    _rescale(
        x, grad_y, output, statistics, terms, out, residual, RELU,
        1, row_count, channel_count, run_length, CHANNELS_LAST, BLOCK_ROWS, BLOCK_CHANNELS,
    )
    # fmt: on


class JamesSteinPlan(NamedTuple):
    tiles: TilePlan
    term_arguments: tuple[int, ...]
    """The trailing arguments of the kernels that compute the terms."""
    is_single_launch: bool


def create_plan(tensor_spec: TensorSpec) -> JamesSteinPlan:
    tiles = compute_tiles(tensor_spec, tensor_spec.per_sample)
    row_count, channel_count = tiles.tiling_arguments[:2]
    is_small = row_count * channel_count <= MAX_SINGLE_LAUNCH_ELEMENTS and tiles.chunk_grid[1] == 1
    if is_single_launch := tensor_spec.per_sample and is_small:
        tiles = tiles._replace(chunk_count=1, chunk_grid=(tiles.group_count, 1))
    padded_size = round_up_to_power_of_two(channel_count)
    block_chunks = min(
        round_up_to_power_of_two(tiles.chunk_count), max(1, 2 * TILE_SIZE // padded_size)
    )
    return JamesSteinPlan(
        tiles,
        (tiles.chunk_count, row_count, channel_count, block_chunks, padded_size),
        is_single_launch,
    )


def _allocate_scratch(tiles: TilePlan, weight: Tensor) -> tuple[Tensor, Tensor]:
    value_count = tiles.group_count * weight.numel()
    return weight.new_empty(2 * tiles.chunk_count * value_count), weight.new_empty(3 * value_count)


def forward(
    plan: JamesSteinPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    per_sample: bool,
    running: RunningBuffers | None,
    relu: bool = False,
    residual: Tensor | None = None,
    group_size: int = 0,
) -> tuple[Tensor, Tensor]:
    group_count, chunk_count, chunk_grid, _, tiling_arguments = plan.tiles
    sums, terms = _allocate_scratch(plan.tiles, weight)
    y, statistics = torch.empty_like(x), weight.new_empty((group_count, 2, x.shape[1]))
    inputs, outputs = (x, None, None, statistics), (terms, y, residual, relu)
    if plan.is_single_launch and running is None:
        arguments: Any = *inputs, sums, *outputs, weight, bias, eps, group_size, *tiling_arguments
        launch_kernel(_process_samples, (group_count,), *arguments, warp_count=WARP_COUNT)
        return y, statistics
    running_state: tuple[Any, ...] = None, None, None, 0.0
    if running is not None:
        running_state = *running[:3], -1.0 if running.momentum is None else float(running.momentum)
    launch_kernel(
        _sum_chunks,
        chunk_grid,
        *inputs,
        sums,
        chunk_count,
        *tiling_arguments,
        warp_count=WARP_COUNT,
    )
    settings = weight, bias, *running_state, eps, group_size, *plan.term_arguments
    launch_kernel(
        _compute_forward_terms,
        (group_count,),
        sums,
        statistics,
        terms,
        *settings,
        warp_count=WARP_COUNT,
    )
    launch_kernel(
        _rescale,
        chunk_grid,
        *inputs,
        *outputs,
        chunk_count,
        *tiling_arguments,
        warp_count=WARP_COUNT,
    )
    return y, statistics


def backward(
    plan: JamesSteinPlan,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    per_sample: bool,
    output: Tensor | None = None,
    residual_grad: Tensor | None = None,
    group_size: int = 0,
) -> tuple[Tensor, ...]:
    group_count, chunk_count, chunk_grid, _, tiling_arguments = plan.tiles
    sums, terms = _allocate_scratch(plan.tiles, weight)
    grad_x, grads = torch.empty_like(x), torch.empty_like(statistics)
    inputs, outputs = (x, grad_y, output, statistics), (terms, grad_x, residual_grad, False)
    settings = weight, grads, eps, group_size
    if plan.is_single_launch:
        arguments: tuple[Any, ...] = *inputs, sums, *outputs, *settings, *tiling_arguments
        launch_kernel(_process_samples, (group_count,), *arguments, warp_count=WARP_COUNT)
    else:
        launch_kernel(
            _sum_chunks,
            chunk_grid,
            *inputs,
            sums,
            chunk_count,
            *tiling_arguments,
            warp_count=WARP_COUNT,
        )
        term_arguments: tuple[Any, ...] = sums, statistics, terms, *settings, *plan.term_arguments
        launch_kernel(
            _compute_backward_terms, (group_count,), *term_arguments, warp_count=WARP_COUNT
        )
        launch_kernel(
            _rescale,
            chunk_grid,
            *inputs,
            *outputs,
            chunk_count,
            *tiling_arguments,
            warp_count=WARP_COUNT,
        )
    return grad_x, *(grads.sum(0) if per_sample else grads[0]).unbind()

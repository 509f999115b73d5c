"""R-LayerNorm on feature maps, on the GPU. docs/norms.md derives the backward pass.

One program processes all positions of a few channels of one sample, so each direction is one
launch. Intermediate values that are pooled go through the program's own float32 scratch memory.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from jsnorm.kernels.cuda.runtime import compile_kernel, launch_kernel, round_up_to_power_of_two
from jsnorm.kernels.cuda.shared import (
    apply_activation,
    compute_damping,
    load_gradient,
    sum_gradients,
)
from jsnorm.kernels.dispatch import TensorSpec

# Tile size and target program count: the fastest of seven pairs on an H100.
DEFAULT_TILING = 512, 1024
LARGE_CHANNELS_LAST_TILING = 2048, 128
LARGE_POSITION_COUNT = 2048


@compile_kernel
def _average_neighbors(
    center: tl.tensor,
    p: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIMS: tl.constexpr,
    SQUARED: tl.constexpr,
) -> tl.tensor:
    """Average the values or their squares around each position p (`stride` elements apart)."""
    w, h, d = p % width, p // width % height, p // (width * height)
    total = tl.zeros(center.shape, tl.float32)
    for k in tl.static_range(3**DIMS):
        dw, dh, dd = k % 3 - 1, k // 3 % 3 - (DIMS > 1), k // 9 - (DIMS > 2)
        in_bounds = (w + dw >= 0) & (w + dw < width)
        if DIMS > 1:
            in_bounds &= (h + dh >= 0) & (h + dh < height)
        if DIMS > 2:
            in_bounds &= (d + dd >= 0) & (d + dd < depth)
        shift = ((dd * height + dh) * width + dw) * stride
        value = tl.load(center + shift, mask & in_bounds, 0.0).to(tl.float32)
        total += value * value if SQUARED else value
    return total * (1 / 3**DIMS)


@compile_kernel
def _locate_tile(
    channel_count: tl.tensor,
    position_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the sample, the channels, and their first position's offsets in x and in scratch."""
    block_count = tl.cdiv(channel_count, BLOCK_CHANNELS)
    sample, lane = tl.program_id(0) // block_count, tl.arange(0, BLOCK_CHANNELS)[None, :]
    c = tl.program_id(0) % block_count * BLOCK_CHANNELS + lane
    scratch_offset = tl.program_id(0).to(tl.int64) * position_count * BLOCK_CHANNELS
    if CHANNELS_LAST:
        start, scratch_offset = sample * channel_count * position_count + c, scratch_offset + lane
    else:
        start, scratch_offset = (
            (sample * channel_count + c) * position_count,
            scratch_offset + lane * position_count,
        )
    return sample, c, start, scratch_offset


@compile_kernel
def _run_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    noise_lambda: tl.tensor,
    statistics: tl.tensor,
    residuals: tl.tensor,
    shortcut: tl.tensor,
    RELU: tl.constexpr,
    eps: tl.tensor,
    channel_count: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIMS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    position_count = depth * height * width
    sample, c, start, scratch_offset = _locate_tile(
        channel_count, position_count, CHANNELS_LAST, BLOCK_CHANNELS
    )
    stride, scratch_stride = (
        channel_count if CHANNELS_LAST else 1,
        BLOCK_CHANNELS if CHANNELS_LAST else 1,
    )
    position_range, channel_mask = tl.arange(0, BLOCK_POSITIONS)[:, None], c < channel_count

    # Centering on the mean of the first positions avoids cancellation under a large mean.
    first_values = tl.load(
        x + start + position_range * stride, (position_range < position_count) & channel_mask, 0.0
    ).to(tl.float32)
    center = tl.sum(first_values, 0, keep_dims=True) / tl.minimum(position_count, BLOCK_POSITIONS)
    total = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, source = (p < position_count) & channel_mask, x + start + p * stride
        value = tl.load(source, mask, 0.0).to(tl.float32)
        pooled = _average_neighbors(source, p, mask, stride, depth, height, width, DIMS, False)
        tl.store(residuals + scratch_offset + p * scratch_stride, value - pooled, mask)
        deviation = tl.where(mask, value - center, 0.0)
        total += deviation
        squares += deviation * deviation
    shift = tl.sum(total, 0, keep_dims=True) / position_count
    var = tl.abs(tl.sum(squares, 0, keep_dims=True) / position_count - shift * shift)
    mean, rstd = center + shift, tl.rsqrt(var + eps)
    tl.store(statistics + 2 * sample * channel_count + c, mean, channel_mask)
    tl.store(statistics + (2 * sample + 1) * channel_count + c, rstd, channel_mask)
    tl.debug_barrier()

    gain, offset = tl.load(weight + c, channel_mask) * rstd, tl.load(bias + c, channel_mask)
    lambda_value = tl.load(noise_lambda)
    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, i = (p < position_count) & channel_mask, start + p * stride
        scratch_pointers = residuals + scratch_offset + p * scratch_stride
        inverse = compute_damping(
            _average_neighbors(
                scratch_pointers, p, mask, scratch_stride, depth, height, width, DIMS, True
            ),
            lambda_value,
        )[0]
        centered = tl.load(x + i, mask).to(tl.float32) - mean
        normalized = centered * inverse * gain + offset
        tl.store(y + i, apply_activation(normalized, shortcut, i, mask, RELU), mask)


@compile_kernel
def _run_backward(
    x: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    weight: tl.tensor,
    noise_lambda: tl.tensor,
    statistics: tl.tensor,
    grads: tl.tensor,
    grad_lambda: tl.tensor,
    output: tl.tensor,
    shortcut_grad: tl.tensor,
    residuals: tl.tensor,
    damped: tl.tensor,
    grad_noise: tl.tensor,
    channel_count: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIMS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    position_count = depth * height * width
    sample, c, start, scratch_offset = _locate_tile(
        channel_count, position_count, CHANNELS_LAST, BLOCK_CHANNELS
    )
    stride, scratch_stride = (
        channel_count if CHANNELS_LAST else 1,
        BLOCK_CHANNELS if CHANNELS_LAST else 1,
    )
    position_range, channel_mask = tl.arange(0, BLOCK_POSITIONS)[:, None], c < channel_count
    mean = tl.load(statistics + 2 * sample * channel_count + c, channel_mask, 0.0)
    rstd = tl.load(statistics + (2 * sample + 1) * channel_count + c, channel_mask, 0.0)
    gain, lambda_value = tl.load(weight + c, channel_mask, 0.0) * rstd, tl.load(noise_lambda)

    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, source = (p < position_count) & channel_mask, x + start + p * stride
        pooled = _average_neighbors(source, p, mask, stride, depth, height, width, DIMS, False)
        residual = tl.load(source, mask, 0.0).to(tl.float32) - pooled
        tl.store(residuals + scratch_offset + p * scratch_stride, residual, mask)
    tl.debug_barrier()

    grad_sum = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    q_sum, product_sum, lambda_sum = grad_sum, grad_sum, grad_sum
    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, i, scratch_index = (
            (p < position_count) & channel_mask,
            start + p * stride,
            scratch_offset + p * scratch_stride,
        )
        noise = _average_neighbors(
            residuals + scratch_index, p, mask, scratch_stride, depth, height, width, DIMS, True
        )
        inverse, unclamped_inverse, entropy = compute_damping(noise, lambda_value)
        grad = load_gradient(grad_y, output, shortcut_grad, i, mask)
        q = grad * inverse
        product = q * (tl.load(x + i, mask, 0.0).to(tl.float32) - mean)
        tl.store(damped + scratch_index, q, mask)
        tl.store(grad_noise + scratch_index, product * unclamped_inverse / (1 + noise), mask)
        grad_sum += grad
        q_sum += q
        product_sum += product
        lambda_sum += product * unclamped_inverse * entropy
    grad_weight = tl.sum(product_sum, 0, keep_dims=True) * rstd
    offset, slope = (
        tl.sum(q_sum, 0, keep_dims=True) / position_count,
        grad_weight * rstd / position_count,
    )
    grad_row = grads + 2 * sample * channel_count + c
    tl.store(grad_row, grad_weight, channel_mask)
    tl.store(grad_row + channel_count, tl.sum(grad_sum, 0, keep_dims=True), channel_mask)
    tl.store(grad_lambda + tl.program_id(0), -tl.sum(gain * tl.sum(lambda_sum, 0, keep_dims=True)))
    tl.debug_barrier()

    # Overwrite the residuals with their gradient divided by `gain`.
    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, scratch_index = (
            (p < position_count) & channel_mask,
            scratch_offset + p * scratch_stride,
        )
        pooled = _average_neighbors(
            grad_noise + scratch_index, p, mask, scratch_stride, depth, height, width, DIMS, False
        )
        tl.store(
            residuals + scratch_index,
            -2 * lambda_value * pooled * tl.load(residuals + scratch_index, mask),
            mask,
        )
    tl.debug_barrier()

    for start_index in range(0, position_count, BLOCK_POSITIONS):
        p = start_index + position_range
        mask, i, scratch_index = (
            (p < position_count) & channel_mask,
            start + p * stride,
            scratch_offset + p * scratch_stride,
        )
        pooled = _average_neighbors(
            residuals + scratch_index, p, mask, scratch_stride, depth, height, width, DIMS, False
        )
        centered = tl.load(x + i, mask).to(tl.float32) - mean
        direct_grad = tl.load(damped + scratch_index, mask) - offset - centered * slope
        tl.store(
            grad_x + i,
            gain * (direct_grad + tl.load(residuals + scratch_index, mask) - pooled),
            mask,
        )


class RLayerMapsPlan(NamedTuple):
    program_count: int
    warp_count: int
    scratch_size: int
    tiling_arguments: tuple[Any, ...]
    """The kernels' trailing arguments."""


def create_plan(tensor_spec: TensorSpec) -> RLayerMapsPlan:
    (sample_count, channel_count, *sizes), channels_last = (
        tensor_spec.shape,
        not tensor_spec.contiguous,
    )
    depth, height, width = [1, 1, *sizes][-3:]
    position_count = depth * height * width
    is_large_channels_last = channels_last and position_count > LARGE_POSITION_COUNT
    tile_size, target_program_count = (
        LARGE_CHANNELS_LAST_TILING if is_large_channels_last else DEFAULT_TILING
    )
    block_channels = max(
        16 if channels_last else 1, tile_size // round_up_to_power_of_two(position_count)
    )
    block_channels = min(block_channels, round_up_to_power_of_two(channel_count))
    while (
        block_channels > (4 if channels_last else 1)
        and sample_count * channel_count < target_program_count * block_channels
    ):
        block_channels //= 2
    block_positions = min(round_up_to_power_of_two(position_count), tile_size // block_channels)
    program_count, warp_count = (
        sample_count * -(-channel_count // block_channels),
        max(1, block_positions * block_channels // 128),
    )
    tiling_arguments = (
        channel_count,
        depth,
        height,
        width,
        len(sizes),
        channels_last,
        block_positions,
        block_channels,
    )
    return RLayerMapsPlan(
        program_count, warp_count, program_count * block_channels * position_count, tiling_arguments
    )


def forward(
    plan: RLayerMapsPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
    relu: bool = False,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    program_count, warp_count, scratch_size, tiling_arguments = plan
    y, statistics = torch.empty_like(x), weight.new_empty((x.shape[0], 2, x.shape[1]))
    tensors = x, y, weight, bias, noise_lambda, statistics, weight.new_empty(scratch_size)
    launch_kernel(
        _run_forward,
        (program_count,),
        *tensors,
        residual,
        relu,
        eps,
        *tiling_arguments,
        warp_count=warp_count,
    )
    return y, statistics


def backward(
    plan: RLayerMapsPlan,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
    output: Tensor | None = None,
    residual_grad: Tensor | None = None,
) -> tuple[Tensor, ...]:
    program_count, warp_count, scratch_size, tiling_arguments = plan
    grad_x, grads = torch.empty_like(x), weight.new_empty((x.shape[0], 2 * x.shape[1]))
    grad_lambda = weight.new_empty(program_count)
    tensors = (
        x,
        grad_y,
        grad_x,
        weight,
        noise_lambda,
        statistics,
        grads,
        grad_lambda,
        output,
        residual_grad,
    )
    scratch_buffers = (
        weight.new_empty(scratch_size),
        weight.new_empty(scratch_size),
        weight.new_empty(scratch_size),
    )
    launch_kernel(
        _run_backward,
        (program_count,),
        *tensors,
        *scratch_buffers,
        *tiling_arguments,
        warp_count=warp_count,
    )
    return grad_x, *sum_gradients(grads, grad_lambda)

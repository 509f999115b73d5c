"""Dynamic Tanh on the GPU, in one pass per direction. The backward pass recomputes the tanh."""

import torch
import triton.language as tl
from torch import Tensor

from jsnorm.kernels.cuda.runtime import compile_kernel, launch_kernel
from jsnorm.kernels.cuda.shared import apply_activation, load_gradient, sum_gradients
from jsnorm.kernels.cuda.tiles import TilePlan, compute_offsets, compute_tiles
from jsnorm.kernels.dispatch import TensorSpec


@compile_kernel
def _compute_tanh(v: tl.tensor) -> tl.tensor:
    decay, square = tl.exp(-2 * tl.abs(v)), v * v
    large_value = tl.where(v < 0, decay - 1, 1 - decay) / (1 + decay)
    # Use the Taylor series for small values, for which `1 - decay` suffers cancellation.
    return tl.where(square < 0.01, v * (1 - square * (1 / 3 - square * (2 / 15))), large_value)


@compile_kernel
def _run_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    residual: tl.tensor,
    RELU: tl.constexpr,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    r = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    i, channel_mask = (
        compute_offsets(0, r, c, row_count, channel_count, run_length, CHANNELS_LAST),
        (c < channel_count)[None, :],
    )
    mask = (r < row_count)[:, None] & channel_mask
    activation = _compute_tanh(tl.load(x + i, mask, 0.0).to(tl.float32) * tl.load(alpha))
    out = activation * tl.load(weight + c[None, :], channel_mask) + tl.load(
        bias + c[None, :], channel_mask
    )
    tl.store(y + i, apply_activation(out, residual, i, mask, RELU), mask)


@compile_kernel
def _run_backward(
    x: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    weight: tl.tensor,
    alpha: tl.tensor,
    grads: tl.tensor,
    alpha_grads: tl.tensor,
    output: tl.tensor,
    residual_grad: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    chunk, c = tl.program_id(0), tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    gain, alpha_value = tl.load(weight + c, c < channel_count, 0.0)[None, :], tl.load(alpha)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    grad_alpha = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start_index in range(chunk * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        r = start_index + tl.arange(0, BLOCK_ROWS)
        i = compute_offsets(0, r, c, row_count, channel_count, run_length, CHANNELS_LAST)
        mask = (r < row_count)[:, None] & (c < channel_count)[None, :]
        value = tl.load(x + i, mask, 0.0).to(tl.float32)
        grad, activation = (
            load_gradient(grad_y, output, residual_grad, i, mask),
            _compute_tanh(value * alpha_value),
        )
        grad_scaled = grad * gain * (1 - activation * activation)
        tl.store(grad_x + i, grad_scaled * alpha_value, mask)
        grad_weight += grad * activation
        grad_bias += grad
        grad_alpha += grad_scaled * value
    chunk_grads = grads + 2 * chunk * channel_count + c
    tl.store(chunk_grads, tl.sum(grad_weight, 0), c < channel_count)
    tl.store(chunk_grads + channel_count, tl.sum(grad_bias, 0), c < channel_count)
    tl.store(alpha_grads + chunk * tl.num_programs(1) + tl.program_id(1), tl.sum(grad_alpha))


def create_plan(tensor_spec: TensorSpec) -> TilePlan:
    return compute_tiles(tensor_spec, per_sample=False)


def forward(
    tiles: TilePlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    alpha: Tensor,
    relu: bool = False,
    residual: Tensor | None = None,
) -> tuple[Tensor, None]:
    y = torch.empty_like(x)
    launch_kernel(
        _run_forward,
        tiles.tile_grid,
        x,
        y,
        weight,
        bias,
        alpha,
        residual,
        relu,
        *tiles.tiling_arguments,
        warp_count=8,
    )
    return y, None


def backward(
    tiles: TilePlan,
    grad_y: Tensor,
    _: None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    alpha: Tensor,
    output: Tensor | None = None,
    residual_grad: Tensor | None = None,
) -> tuple[Tensor, ...]:
    chunk_count, block_count = tiles.chunk_grid
    grad_x, grads = torch.empty_like(x), weight.new_empty((chunk_count, 2 * x.shape[1]))
    grad_alpha = weight.new_empty(chunk_count * block_count)
    tensors = x, grad_y, grad_x, weight, alpha, grads, grad_alpha, output, residual_grad
    launch_kernel(_run_backward, tiles.chunk_grid, *tensors, *tiles.tiling_arguments, warp_count=8)
    return grad_x, *sum_gradients(grads, grad_alpha)

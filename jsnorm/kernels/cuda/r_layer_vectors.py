"""R-LayerNorm over the last axis, on the GPU.

Here y = weight * (x - mean) * scale + bias, where the scale is a function of the variance alone.
The statistics of a row are its mean and its variance.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from jsnorm.kernels.cuda.runtime import compile_kernel, launch_kernel, round_up_to_power_of_two
from jsnorm.kernels.cuda.shared import compute_damping, sum_gradients
from jsnorm.kernels.dispatch import TensorSpec

TILE_SIZE = 2048
MAX_PROGRAM_COUNT = 512


@compile_kernel
def _run_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    noise_lambda: tl.tensor,
    statistics: tl.tensor,
    eps: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    r, c = (
        tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None],
        tl.arange(0, BLOCK_FEATURES)[None, :],
    )
    mask = (r < row_count) & (c < feature_count)
    value = tl.load(x + r * feature_count + c, mask, 0.0).to(tl.float32)
    mean = tl.sum(value, 1, keep_dims=True) / feature_count
    mean += tl.sum(tl.where(mask, value - mean, 0.0), 1, keep_dims=True) / feature_count
    centered = tl.where(mask, value - mean, 0.0)
    var = tl.sum(centered * centered, 1, keep_dims=True) / feature_count
    tl.store(statistics + 2 * r, mean, r < row_count)
    tl.store(statistics + 2 * r + 1, var, r < row_count)
    scale = tl.rsqrt(var + eps) * compute_damping(var, tl.load(noise_lambda))[0]
    out = centered * scale * tl.load(weight + c, c < feature_count) + tl.load(
        bias + c, c < feature_count
    )
    tl.store(y + r * feature_count + c, out, mask)


@compile_kernel
def _run_backward(
    x: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    weight: tl.tensor,
    noise_lambda: tl.tensor,
    statistics: tl.tensor,
    grads: tl.tensor,
    lambda_grads: tl.tensor,
    eps: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    c = tl.arange(0, BLOCK_FEATURES)[None, :]
    gain, lambda_value = tl.load(weight + c, c < feature_count, 0.0), tl.load(noise_lambda)
    grad_weight, grad_bias = (
        tl.zeros((BLOCK_ROWS, BLOCK_FEATURES), tl.float32),
        tl.zeros((BLOCK_ROWS, BLOCK_FEATURES), tl.float32),
    )
    grad_lambda = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for start_index in range(
        tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS
    ):
        r = start_index + tl.arange(0, BLOCK_ROWS)[:, None]
        mask, i = (r < row_count) & (c < feature_count), r * feature_count + c
        mean = tl.load(statistics + 2 * r, r < row_count, 0.0)
        var = tl.load(statistics + 2 * r + 1, r < row_count, 1.0)
        inverse, unclamped_inverse, entropy = compute_damping(var, lambda_value)
        scale = tl.rsqrt(var + eps) * inverse
        normalized = (tl.load(x + i, mask, 0.0).to(tl.float32) - mean) * scale
        grad = tl.load(grad_y + i, mask, 0.0).to(tl.float32)
        grad_log_scale = tl.sum(grad * gain * normalized, 1, keep_dims=True)
        grad_var = -grad_log_scale * (
            unclamped_inverse * lambda_value / (1 + var) + 0.5 / (var + eps)
        )
        direct_grad = grad * gain - tl.sum(grad * gain, 1, keep_dims=True) / feature_count
        tl.store(
            grad_x + i,
            direct_grad * scale + normalized * (2 * grad_var / (scale * feature_count)),
            mask,
        )
        grad_weight += grad * normalized
        grad_bias += grad
        grad_lambda -= grad_log_scale * unclamped_inverse * entropy
    program_grads = grads + tl.program_id(0) * 2 * feature_count
    tl.store(program_grads + c, tl.sum(grad_weight, 0, keep_dims=True), c < feature_count)
    tl.store(
        program_grads + feature_count + c, tl.sum(grad_bias, 0, keep_dims=True), c < feature_count
    )
    tl.store(lambda_grads + tl.program_id(0), tl.sum(grad_lambda))


class RLayerVectorsPlan(NamedTuple):
    tile_count: int
    warp_count: int
    tiling_arguments: tuple[int, ...]
    """The kernels' trailing arguments."""


def create_plan(tensor_spec: TensorSpec) -> RLayerVectorsPlan:
    row_count, feature_count = tensor_spec.shape
    padded_size = round_up_to_power_of_two(feature_count)
    block_rows = max(1, TILE_SIZE // padded_size)
    return RLayerVectorsPlan(
        -(-row_count // block_rows),
        4 if padded_size <= TILE_SIZE else 16,
        (row_count, feature_count, block_rows, padded_size),
    )


def forward(
    plan: RLayerVectorsPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    tile_count, warp_count, tiling_arguments = plan
    y, statistics = torch.empty_like(x), weight.new_empty((len(x), 2))
    tensors = x, y, weight, bias, noise_lambda, statistics
    launch_kernel(
        _run_forward, (tile_count,), *tensors, eps, *tiling_arguments, warp_count=warp_count
    )
    return y, statistics


def backward(
    plan: RLayerVectorsPlan,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    tile_count, warp_count, tiling_arguments = plan
    program_count, feature_count = min(tile_count, MAX_PROGRAM_COUNT), x.shape[1]
    grad_x, grads = torch.empty_like(x), weight.new_empty((program_count, 2 * feature_count))
    grad_lambda = weight.new_empty(program_count)
    tensors = x, grad_y, grad_x, weight, noise_lambda, statistics, grads, grad_lambda
    launch_kernel(
        _run_backward, (program_count,), *tensors, eps, *tiling_arguments, warp_count=warp_count
    )
    return grad_x, *sum_gradients(grads, grad_lambda)

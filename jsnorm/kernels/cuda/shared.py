"""Triton functions that several kernels use: damping, gradient reduction and activation.

Every `forward` of a feature-map norm takes `relu` and `residual`. Every `backward` takes `output`,
the saved result of the ReLU, and `residual_grad`, which it fills.
"""

import triton.language as tl
from torch import Tensor

from jsnorm.kernels.cuda.runtime import compile_kernel, launch_kernel
from jsnorm.kernels.reference import DAMPING_FLOOR

MIN_DAMPING = tl.constexpr(DAMPING_FLOOR)


@compile_kernel
def compute_damping(
    noise: tl.tensor, lambda_value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return 1 / D, 1 / D with 0 where the damping D is clamped, and log(1 + noise)."""
    # Use the Taylor series for small values, which `1 + noise` would round away.
    entropy = tl.where(
        noise < 0.01, noise * (1 - noise * (0.5 - noise * (1 / 3))), tl.log(1 + noise)
    )
    damping = 1 + lambda_value * entropy
    inverse = 1 / tl.where(damping < MIN_DAMPING, MIN_DAMPING, damping)
    return inverse, tl.where(damping < MIN_DAMPING, 0.0, inverse), entropy


@compile_kernel
def _sum_gradients(
    grads: tl.tensor,
    scalar_grads: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_scalar: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    program_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    r, lane = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_COLUMNS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    if tl.program_id(0) == 0:
        for start_index in range(0, program_count, BLOCK_ROWS * BLOCK_COLUMNS):
            i = start_index + r * BLOCK_COLUMNS + lane[None, :]
            total += tl.load(scalar_grads + i, i < program_count, 0.0)
        tl.store(grad_scalar, tl.sum(total))
    else:
        c = (tl.program_id(0) - 1) * BLOCK_COLUMNS + lane
        for start_index in range(0, row_count, BLOCK_ROWS):
            mask = (start_index + r < row_count) & (c < 2 * channel_count)[None, :]
            total += tl.load(grads + (start_index + r) * 2 * channel_count + c[None, :], mask, 0.0)
        column_sums = tl.sum(total, 0)
        tl.store(grad_weight + c, column_sums, c < channel_count)
        tl.store(
            grad_bias + c - channel_count,
            column_sums,
            (c >= channel_count) & (c < 2 * channel_count),
        )


def sum_gradients(grads: Tensor, scalar_grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    row_count, channel_count, columns = len(grads), grads.shape[1] // 2, 16
    totals = grads.new_empty(channel_count), grads.new_empty(channel_count), grads.new_empty(())
    grid = (1 + -(-2 * channel_count // columns),)
    sizes = row_count, channel_count, len(scalar_grads), 128, columns
    launch_kernel(_sum_gradients, grid, grads, scalar_grads, *totals, *sizes)
    return totals


@compile_kernel
def apply_activation(
    value: tl.tensor, residual: tl.tensor, index: tl.tensor, mask: tl.tensor, RELU: tl.constexpr
) -> tl.tensor:
    if residual is not None:
        value += tl.load(residual + index, mask, 0.0).to(tl.float32)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # Unlike `maximum`, this propagates NaN.
    return value


@compile_kernel
def load_gradient(
    grad_y: tl.tensor,
    output: tl.tensor,
    residual_grad: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return the gradient before the ReLU, and store it in `residual_grad` unless that is None."""
    gradient = tl.load(grad_y + index, mask, 0.0).to(tl.float32)
    if output is not None:
        gradient = tl.where(tl.load(output + index, mask, 0.0).to(tl.float32) <= 0, 0.0, gradient)
    if residual_grad is not None:
        tl.store(residual_grad + index, gradient, mask)
    return gradient

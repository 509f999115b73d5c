"""The reference implementation of each layer, in eager PyTorch.

These run on every device, under `torch.compile` and `torch.export`, and for second derivatives.
The fused kernels are tested against them. Input is (N, C, ...) unless specified. As in
`torch.nn.functional`, the function for an operation has the operation's name.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DAMPING_FLOOR = 0.01
"""The minimum of R-LayerNorm's `1 + lambda * E`, which a negative lambda could reduce to 0."""


def promote_to_float32(x: Tensor) -> Tensor:
    """Convert half precision to float32, the minimum precision for statistics."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def reshape_for_broadcast(values: Tensor, x: Tensor) -> Tensor:
    """Reshape (C,) or (N, C) `values` to broadcast over the spatial axes of `x`."""
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))


def apply_affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        y = y * reshape_for_broadcast(weight, y)
    return y if bias is None else y + reshape_for_broadcast(bias, y)


def compute_shrinkage_factor(values: Tensor) -> Tensor:
    """Return the James-Stein factor `1 - (c - 2) var(v) / sum(v^2)` along the last axis."""
    count = values.shape[-1]
    if count < 3:
        return torch.ones_like(values[..., :1])
    # The factor is scale-invariant. Scaling to a maximum of 1 prevents overflow and underflow, and
    # leaves the zero vector as the only special case: any other `square_sum` is at least 1.
    max_magnitude = values.detach().abs().amax(-1, keepdim=True)
    scaled = values / torch.where(max_magnitude > 0, max_magnitude, 1)
    square_sum = scaled.square().sum(-1, keepdim=True)
    variance = scaled.var(-1, correction=0, keepdim=True)
    return 1 - (count - 2) * variance / torch.where(max_magnitude > 0, square_sum, 1)


def shrink_statistics(values: Tensor) -> Tensor:
    return compute_shrinkage_factor(values) * values


def compute_moments(x: Tensor, per_sample: bool) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance: (N, C) per sample, or (C,) per batch."""
    spatial_axes = list(range(2, x.ndim))
    var, mean = torch.var_mean(
        promote_to_float32(x), spatial_axes if per_sample else [0, *spatial_axes], correction=0
    )
    return mean, var


def standardize_input(x: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return (x - reshape_for_broadcast(mean, x)) * reshape_for_broadcast(torch.rsqrt(var + eps), x)


class RunningBuffers(NamedTuple):
    """A batch norm's buffers. With `momentum=None` they hold the cumulative average."""

    mean: Tensor
    var: Tensor
    batch_count: Tensor
    momentum: float | None

    def update(self, mean: Tensor, var: Tensor) -> None:
        self.batch_count.add_(1)
        update_rate = (
            1 / self.batch_count.to(mean.dtype) if self.momentum is None else self.momentum
        )
        self.mean.add_(update_rate * (mean - self.mean))
        self.var.add_(update_rate * (var - self.var))


def james_stein(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    per_sample: bool,
    running: RunningBuffers | None = None,
) -> Tensor:
    """Normalize with the shrunk statistics of the batch, or of each sample."""
    promoted = promote_to_float32(x)
    mean, var = map(shrink_statistics, compute_moments(promoted, per_sample))
    if running is not None:
        count = x.numel() // x.shape[1]
        running.update(mean.detach(), var.detach() * (count / (count - 1)))
    return apply_affine(standardize_input(promoted, mean, var, eps), weight, bias).to(x.dtype)


def average_neighbors(x: Tensor) -> Tensor:
    """Average over 3, 3x3 or 3x3x3 neighbors, with zero padding."""
    for axis in range(2, x.ndim):
        zeros = torch.zeros_like(x.narrow(axis, 0, 1))
        padded, size = torch.cat([zeros, x, zeros], axis), x.shape[axis]
        x = (x + padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)) / 3
    return x


def compute_damping(noise: Tensor, noise_lambda: Tensor) -> Tensor:
    return (1 + noise_lambda * torch.log1p(noise)).clamp(min=DAMPING_FLOOR)


def r_layer_maps(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, noise_lambda: Tensor, eps: float
) -> Tensor:
    """R-LayerNorm on feature maps."""
    promoted = promote_to_float32(x)
    noise = average_neighbors((promoted - average_neighbors(promoted)).square())
    standardized = standardize_input(promoted, *compute_moments(promoted, per_sample=True), eps)
    y = standardized / compute_damping(noise, noise_lambda)
    return apply_affine(y, weight, bias).to(x.dtype)


def compute_set_scale(var: Tensor, noise_lambda: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(var + eps) / compute_damping(var, noise_lambda)


def r_layer_sets(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, noise_lambda: Tensor, eps: float
) -> Tensor:
    """R-LayerNorm on unordered positions, whose noise estimate is each channel's variance."""
    promoted, axes = promote_to_float32(x), list(range(2, x.ndim))
    centered = promoted - promoted.mean(axes, keepdim=True)
    var = centered.square().mean(axes, keepdim=True)
    scale = apply_affine(compute_set_scale(var, noise_lambda, eps), weight, None)
    return apply_affine(centered * scale, None, bias).to(x.dtype)


def r_layer_vectors(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, noise_lambda: Tensor, eps: float
) -> Tensor:
    """R-LayerNorm on (N, C) vectors, whose noise estimate is their variance."""
    promoted = promote_to_float32(x)
    var, mean = torch.var_mean(promoted, -1, correction=0, keepdim=True)
    y = (promoted - mean) * compute_set_scale(var, noise_lambda, eps)
    return apply_affine(y, weight, bias).to(x.dtype)


def dynamic_tanh(x: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: Tensor) -> Tensor:
    return apply_affine(torch.tanh(alpha * promote_to_float32(x)), weight, bias).to(x.dtype)

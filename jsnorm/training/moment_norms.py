"""Norms whose output is an affine function of each channel, given the channels' moments.

That form lets the CPU fuse a norm with the following ReLU, and move it after a maximum.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from jsnorm.kernels import reference
from jsnorm.kernels.validation import is_materialized_tensor
from jsnorm.layers.js_batch import JSBatchNorm2d
from jsnorm.layers.js_layer import JSLayerNorm
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.models.pooling import pool_neighbors
from jsnorm.training.batch_norm_relu import BatchNormReLU
lazy from jsnorm.kernels.cpu import channel_affine, pooled_projection

MIN_FUSED_ELEMENTS = 2**20
"""With fewer, the operations on the moments take as long as fusing saves."""
MIN_FUSED_BATCH_ELEMENTS = 2**18
"""A batch norm's kernels include those operations. Less would not repay their compilation."""
MIN_FUSED_INSTANCE_ELEMENTS = 2**15
"""PyTorch's InstanceNorm converts its input to channels-first, so fusing saves more."""
MIN_POINTS_PER_CHANNEL = 4
"""With fewer points for each input channel, the covariance costs more than the dense gradient."""
_BATCH_TYPES = nn.BatchNorm2d, JSBatchNorm2d
NORM_TYPES = *_BATCH_TYPES, nn.InstanceNorm2d, nn.GroupNorm, JSLayerNorm, RLayerNorm


def has_moment_form(norm: Any) -> bool:
    """Return whether `compute_coefficients` applies. Subclasses may override `forward`."""
    affine = getattr(norm, "weight", None), getattr(norm, "bias", None)
    if affine[0] is None or affine[1] is None or getattr(norm, "channels_last", False):
        return False
    if type(norm) is RLayerNorm:
        return norm.unordered_positions and norm.spatial_dims in (None, 2)
    if type(norm) in (*_BATCH_TYPES, nn.InstanceNorm2d):
        return bool(norm.track_running_stats == (type(norm) in _BATCH_TYPES))
    return type(norm) in (JSLayerNorm, nn.GroupNorm)


def compute_coefficients(
    norm: Any, mean: Tensor, var: Tensor, value_count: int
) -> tuple[Tensor, Tensor]:
    """Return m and s such that `norm(x) = (x - m) * s + bias`, and update any running statistics.

    The moments are (1, C) for a batch norm, and otherwise (N, C). s has the sign of the weight.
    """
    if type(norm) is RLayerNorm:
        assert norm.weight is not None
        return mean, norm.weight * reference.compute_set_scale(var, norm.noise_lambda, norm.eps)
    if type(norm) is nn.GroupNorm:
        means, variances = (t.unflatten(1, (norm.num_groups, -1)) for t in (mean, var))
        mean = means.mean(2, keepdim=True)
        var = (variances + (means - mean).square()).mean(2, keepdim=True)
        mean, var = (t.expand_as(means).flatten(1) for t in (mean, var))
    if type(norm) in (JSBatchNorm2d, JSLayerNorm):
        mean, var = reference.shrink_statistics(torch.stack([mean, var]))
    if type(norm) in _BATCH_TYPES and norm.training:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum
        unbiased_var = var.detach()[0] * (value_count / (value_count - 1))
        reference.RunningBuffers(*buffers).update(mean.detach()[0], unbiased_var)
    elif type(norm) in _BATCH_TYPES:
        mean, var = (t.to(mean)[None] for t in (norm.running_mean, norm.running_var))
    return mean, norm.weight * torch.rsqrt(var + norm.eps)


def _is_supported_input(x: Tensor, channel_count: int) -> bool:
    """The kernels read raw memory, as float32 (N, H, W, C)."""
    return (
        is_materialized_tensor(x)
        and (x.is_cpu, x.dtype, x.ndim) == (True, torch.float32, 4)
        and x.shape[1] == channel_count > 8
        and x.numel() > len(x) * channel_count
        and x.is_contiguous(memory_format=torch.channels_last)
    )


class NormReLU(nn.Module):
    """Computes `relu(norm(x) + residual)`, and shares the state of `norm`, one of `NORM_TYPES`."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm = norm
        self._has_moment_form = has_moment_form(norm)
        is_instance = type(norm) is nn.InstanceNorm2d
        self._min_elements = MIN_FUSED_INSTANCE_ELEMENTS if is_instance else MIN_FUSED_ELEMENTS

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        norm = self.norm
        is_large = x.numel() >= MIN_FUSED_BATCH_ELEMENTS
        if is_large and (passes := self.create_batch_passes(x, residual)):
            return passes.apply(x, residual)
        if x.numel() >= self._min_elements and self._supports_inputs(x, residual):
            y: Tensor = _NormReLU.apply(norm, x, residual, *norm.parameters())
            return y
        y = norm(x)
        return functional.relu(y if residual is None else y.add_(residual), inplace=True)

    @property
    def uses_batch_statistics(self) -> bool:
        return type(self.norm) in _BATCH_TYPES and self.norm.training

    def create_batch_passes(
        self, x: Tensor, residual: Tensor | None = None
    ) -> BatchNormReLU | None:
        """Return the kernels for inputs like these, if the norm and the inputs have any."""
        if self.uses_batch_statistics and self._supports_inputs(x, residual):
            return BatchNormReLU.create(self.norm, x, residual is not None)
        return None

    def _supports_inputs(self, x: Tensor, residual: Tensor | None) -> bool:
        return self._has_moment_form and all(
            t.shape == x.shape and _is_supported_input(t, len(self.norm.weight))
            for t in ([x] if residual is None else [x, residual])
        )


class _NormReLU(torch.autograd.Function):
    """Differentiates the coefficients in a graph of their own, between two passes over `x`."""

    @staticmethod
    def forward(
        ctx: Any, norm: Any, x: Tensor, residual: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        if type(norm) in _BATCH_TYPES and not norm.training:  # The moments of `x` are unused.
            statistics = norm.running_mean[None], norm.running_var[None]
            affine = channel_affine.ChannelAffine(x, False, *statistics)
        else:
            affine = channel_affine.ChannelAffine.from_input(x, type(norm) not in _BATCH_TYPES)
        moments = [t.detach().requires_grad_() for t in (affine.mean, affine.var)]
        with torch.enable_grad():
            mean, scale = compute_coefficients(norm, moments[0], moments[1], affine.value_count)
            offset = torch.addcmul(norm.bias, affine.center - mean, scale)
        ctx.affine, ctx.inputs, ctx.outputs = affine, (*moments, *parameters), (offset, scale)
        if residual is None:
            ctx.save_for_backward(x, None)
            return affine.apply(x, scale, offset, relu=True)
        y = affine.apply_and_add(x, scale, offset, residual)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), affine, grad_residual = ctx.saved_tensors, ctx.affine, None
        if y is not None:
            grad_y = grad_residual = torch.ops.aten.threshold_backward(grad_y, y, 0)
        grad_y = grad_y.contiguous(memory_format=torch.channels_last)
        output_grads = affine.sum_products(x, grad_y).unbind(1)
        grad_mean, grad_var, *grads = torch.autograd.grad(
            ctx.outputs, ctx.inputs, output_grads, materialize_grads=True
        )
        grad_x = affine.compute_input_gradient(x, grad_y, ctx.outputs[1], grad_mean, grad_var)
        return None, grad_x, grad_residual, *grads


def is_pointwise(conv: nn.Conv2d) -> bool:
    is_unit_geometry = {*conv.kernel_size, *conv.stride, conv.groups} == {1}
    return is_unit_geometry and conv.padding == (0, 0)


class PooledConvNorm(nn.Module):
    """Computes `pool_neighbors(norm(conv(x)))`, and shares the state of both layers.

    The norm is monotonic in each channel, so it needs only each group's extreme and the moments.
    """

    def __init__(self, conv: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    @staticmethod
    def supports_layers(conv: nn.Conv2d, norm: nn.Module) -> bool:
        has_full_vectors = conv.in_channels % 16 == conv.out_channels % 16 == 0
        is_linear_map = is_pointwise(conv) and conv.bias is None
        is_float32 = conv.weight.is_cpu and conv.weight.dtype is torch.float32
        return is_linear_map and has_full_vectors and is_float32 and has_moment_form(norm)

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        per_sample = type(norm) not in _BATCH_TYPES
        value_count = x.numel() // conv.in_channels // (len(x) if per_sample else 1)
        min_count = MIN_POINTS_PER_CHANNEL * conv.in_channels * torch.is_grad_enabled()
        if not (_is_supported_input(x, conv.in_channels) and min_count <= value_count <= 2**24):
            return pool_neighbors(norm(conv(x)))
        signs = torch.ones_like(norm.weight).copysign(norm.weight.detach())
        weight = conv.weight.flatten(1) * signs[:, None]
        maxima, mean, var = _PooledProjection.apply(x.permute(0, 2, 3, 1), weight, per_sample)
        mean, scale = compute_coefficients(norm, mean * signs, var, value_count)
        y: Tensor = (maxima * signs - mean.float()[:, None]) * scale.float()[:, None] + norm.bias
        return y


class _PooledProjection(torch.autograd.Function):
    """The gradient is sparse for the maxima. For the moments it needs only the input's moments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, per_sample: bool) -> tuple[Tensor, ...]:
        maxima, indices, moments = pooled_projection.forward(x, weight)
        mean, mean_square = (moments if per_sample else moments.mean(0, keepdim=True)).unbind(1)
        ctx.save_for_backward(x, weight, indices)
        return maxima, mean.clone(), (mean_square - mean.square()).abs()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_maxima: Tensor, grad_mean: Tensor, grad_var: Tensor
    ) -> tuple[Tensor, Tensor, None]:
        x, weight, indices = ctx.saved_tensors
        out_channels, in_channels = weight.shape
        points = x.reshape(len(grad_mean), -1, in_channels)
        point_count, input_mean = points.shape[1], points.mean(1, keepdim=True)
        covariance = torch.baddbmm(
            input_mean.mT * input_mean, points.mT, points, beta=-1, alpha=1 / point_count
        )
        grad_mean, scaled_weight = grad_mean.float(), 2 * grad_var.float()[..., None] * weight
        grad_weight = (scaled_weight @ covariance).sum(0) + grad_mean.T @ input_mean[:, 0]
        matrix = weight.T @ scaled_weight / point_count
        offset = (grad_mean @ weight / point_count)[:, None] - input_mean @ matrix
        grad_x = torch.baddbmm(offset, points, matrix).view(-1, in_channels)

        group_starts = torch.arange(0, len(grad_x), x.shape[2])[:, None]
        rows, grads = indices.flatten(0, 1) + group_starts, grad_maxima.flatten(0, 1)
        grad_weight += functional.embedding_bag(
            rows.T, points.flatten(0, 1), per_sample_weights=grads.T.contiguous(), mode="sum"
        )
        coordinates = torch.stack([rows, torch.arange(out_channels).expand_as(rows)]).flatten(1)
        sparse_grad = torch.sparse_coo_tensor(
            coordinates, grads.flatten(), (len(grad_x), out_channels), check_invariants=False
        )
        return grad_x.addmm_(sparse_grad, weight).view_as(x), grad_weight, None

"""The means and variances that a norm layer computes from its input."""

import torch
from torch import Tensor, nn

from jsnorm.kernels import functional, reference
from jsnorm.kernels._compat import BatchNormBase
from jsnorm.layers.base import Layout
from jsnorm.layers.dyt import DynamicTanh
from jsnorm.layers.inspection import get_norm_info
from jsnorm.layers.r_layer import RLayerNorm


def has_moments(layer: nn.Module) -> bool:
    """Return whether `compute_input_moments` supports `layer`."""
    # Any subclass of BatchNorm computes batch statistics, whatever else it does.
    return isinstance(layer, BatchNormBase) or (
        get_norm_info(layer) is not None and not isinstance(layer, DynamicTanh | nn.RMSNorm)
    )


def compute_input_moments(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the layer's means and biased variances of `x`, before any shrinkage."""
    info = get_norm_info(layer)
    axes = (info.layout if info else Layout.CHANNELS_FIRST).value
    if isinstance(layer, RLayerNorm) and layer.normalizes_last_axis(x):
        return _compute_last_axis_moments(x)
    if isinstance(layer, nn.LayerNorm):
        if len(layer.normalized_shape) > 1:
            return _compute_last_axis_moments(x.flatten(-len(layer.normalized_shape)))
        return _compute_last_axis_moments(x.movedim(axes[1], -1))
    x = x.movedim(axes, (0, 1))
    if isinstance(layer, nn.GroupNorm):
        return _compute_last_axis_moments(x.reshape(len(x), layer.num_groups, -1))
    return functional.compute_moments(x, per_sample=not isinstance(layer, BatchNormBase))


def compute_channel_moments(layer: nn.Module, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the per-channel means and biased variances of a batch norm's input."""
    if isinstance(layer, BatchNormBase):
        return compute_input_moments(layer, x)
    return reference.compute_moments(x.movedim(axis, 1), per_sample=False)


def _compute_last_axis_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(reference.promote_to_float32(x), -1, correction=0)
    return mean, var

"""Builders of PyTorch's norm layers."""

from torch import nn

from jsnorm.layers.base import NormContext, UnsupportedLayerError
from jsnorm.layers.wrappers import set_input_layout


def build_batch_norm(context: NormContext) -> nn.Module:
    norm_type = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[context.get_spatial_dims() - 1]
    norm = norm_type(
        context.channel_count, context.eps, context.momentum, True, context.track_running_stats
    )
    return set_input_layout(norm, context.layout)


def build_instance_norm(context: NormContext) -> nn.Module:
    norm_type = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)[
        context.get_spatial_dims() - 1
    ]
    return set_input_layout(
        norm_type(context.channel_count, context.eps, affine=True), context.layout
    )


def build_group_norm(context: NormContext) -> nn.Module:
    """Use the largest group count up to `context.groups` that divides the channel count."""
    group_count = max(
        count for count in range(1, context.groups + 1) if context.channel_count % count == 0
    )
    if context.position_count == 1 and group_count == context.channel_count:
        raise UnsupportedLayerError(
            f"its input {context.min_shape} would leave one value in each group"
        )
    return set_input_layout(
        nn.GroupNorm(group_count, context.channel_count, context.eps), context.layout
    )


def build_layer_norm(context: NormContext) -> nn.Module:
    if context.channels_last:
        return nn.LayerNorm(context.channel_count, context.eps)
    return nn.GroupNorm(1, context.channel_count, context.eps)

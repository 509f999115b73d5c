"""The base class of the layers, and the context for which one is built."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from jsnorm.core.errors import InvalidInputError


class Layout(Enum):
    """The layout of an input; the value is the pair (batch axis, channel axis)."""

    CHANNELS_FIRST = (0, 1)
    CHANNELS_LAST = (0, -1)
    SEQUENCE_FIRST = (1, -1)


class UnsupportedLayerError(Exception):
    """The requested norm cannot replace a layer; the message gives the reason."""


@dataclass(frozen=True)
class NormContext:
    """A norm layer's input, and the settings that its replacement inherits."""

    channel_count: int
    layout: Layout = Layout.CHANNELS_FIRST
    ndim: int | None = 4
    """The number of axes of the input, or None if that is unknown or varies."""
    min_shape: tuple[int, ...] | None = None
    """The recorded input shape with the fewest positions per sample."""
    eps: float = 1e-5
    momentum: float | None = 0.1
    track_running_stats: bool = True
    groups: int = 8
    is_unordered: bool = False
    """Whether the positions are a set, such as the points of a cloud, and have no neighbors."""

    @property
    def channels_last(self) -> bool:
        return self.layout is not Layout.CHANNELS_FIRST

    @property
    def position_count(self) -> int | None:
        return None if self.min_shape is None else count_positions(self.min_shape, self.layout)

    def get_spatial_dims(self) -> int:
        """Return 1, 2 or 3, to select a layer class; (N, C) input counts as 1."""
        if self.ndim is None:
            raise UnsupportedLayerError(
                "the number of axes of its input varies, or example_input did not reach it"
            )
        if self.ndim > 5:
            raise UnsupportedLayerError(
                f"its input has {self.ndim} axes, and this kind takes at most 5"
            )
        return max(self.ndim - 2, 1)


def count_positions(shape: tuple[int, ...], layout: Layout) -> int:
    non_spatial_axes = {axis % len(shape) for axis in layout.value}
    return prod(size for axis, size in enumerate(shape) if axis not in non_spatial_axes)


def mark_fx_leaf[Forward: Callable[..., Tensor]](forward: Forward) -> Forward:
    """Let `torch.fx` record a layer as one call, as it does PyTorch's layers."""

    @wraps(forward)
    def traceable_forward(self: nn.Module, x: Any) -> Any:
        # A subclass's own forward has been traced already, and must not be recorded again.
        if isinstance(x, fx.Proxy) and type(self).forward is traceable_forward:
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), {})
        return forward(self, x)

    return cast(Forward, traceable_forward)


def create_shape_error(layer: nn.Module, x: Tensor, expected: str) -> InvalidInputError:
    name = type(layer).__name__
    return InvalidInputError(
        f"{name} expects {expected}, but its input has the shape {tuple(x.shape)}"
    )


def check_channels(layer: nn.Module, x: Tensor, channel_count: int, axis: int) -> None:
    shape = x.shape
    if len(shape) < 2 or shape[axis] != channel_count:
        layout = f"(N, {channel_count}, ...)" if axis == 1 else f"(N, ..., {channel_count})"
        raise create_shape_error(layer, x, layout)
    if not x.is_floating_point():
        raise create_shape_error(layer, x, f"floating-point values, not {x.dtype}")


class ChannelNorm(nn.Module):
    """A layer with a weight and a bias per channel, for (N, C, ...) or (N, ..., C) input."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        affine: bool,
        bias: bool,
        channels_last: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.num_features = channels
        self.affine = affine
        self.channels_last = channels_last
        for name, is_enabled in ("weight", affine), ("bias", affine and bias):
            values = torch.empty(channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if is_enabled else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def to_channels_first(self, x: Tensor) -> Tensor:
        """Check the input, and view it as (N, C, ...)."""
        check_channels(self, x, self.num_features, -1 if self.channels_last else 1)
        return x.movedim(-1, 1) if self.channels_last else x

    def to_feature_maps(self, x: Tensor) -> Tensor:
        """As `to_channels_first`, for layers that compute statistics over the positions."""
        maps = self.to_channels_first(x)
        _, _, *sizes = maps.shape  # Slicing a shape is slow.
        if prod(sizes) < 2:
            raise create_shape_error(self, x, "more than one position per channel")
        return maps

    def restore_layout(self, y: Tensor) -> Tensor:
        """Undo `to_channels_first`. Like LayerNorm's, an (N, ..., C) output is contiguous."""
        return y.movedim(1, -1).contiguous() if self.channels_last else y

    def extra_repr(self) -> str:
        return f"{self.num_features}, affine={self.affine}, channels_last={self.channels_last}"

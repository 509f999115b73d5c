"""Build a norm layer from its definition."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from torch import nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.plugin_names import NORM_GROUP, load_plugin
from jsnorm.core.registries.norms import NormDefinition, PluginNormOptions, get_norm
from jsnorm.layers.base import Layout, NormContext, UnsupportedLayerError
from jsnorm.layers.wrappers import set_input_layout

CONTEXT_OPTIONS = ("eps", "momentum", "groups")
"""The options that override the `NormContext` fields of the same names."""

type NormBuilder = Callable[..., nn.Module]


def resolve_norm(kind: str | NormBuilder) -> tuple[NormDefinition, NormBuilder]:
    """Return a norm's definition and builder. A class or factory is treated as a plugin."""
    if isinstance(kind, str):
        definition = get_norm(kind)
        if definition.builder is None:
            return definition, load_plugin(NORM_GROUP, kind)
        return definition, resolve_name(definition.builder)
    if isinstance(kind, nn.Module) or not callable(kind):
        raise InvalidInputError(
            "kind must be a norm's name, or a class or function that takes the number of channels, "
            f"not an instance of {type(kind).__name__}"
        )
    name = getattr(getattr(kind, "func", kind), "__name__", type(kind).__name__)
    return NormDefinition(name, name, None, PluginNormOptions), kind


def build_norm(
    definition: NormDefinition, builder: NormBuilder, context: NormContext, options: dict[str, Any]
) -> nn.Module:
    """Build the layer from resolved `options`, or raise `UnsupportedLayerError`."""
    if definition.is_plugin:
        return _build_user_norm(definition.name, builder, context, options)
    if definition.is_per_sample and context.position_count == 1:
        raise UnsupportedLayerError(
            f"its input {context.min_shape} has one position, so no per-sample statistics"
        )
    overrides = {name: options[name] for name in CONTEXT_OPTIONS if name in options}
    arguments = {name: value for name, value in options.items() if name not in overrides}
    return builder(replace(context, **overrides), **arguments)


def _build_user_norm(
    name: str, builder: NormBuilder, context: NormContext, options: dict[str, Any]
) -> nn.Module:
    try:
        inspect.signature(builder).bind(context.channel_count, **options)
    except TypeError as error:
        raise InvalidInputError(
            f"{name} must accept the number of channels and the options {sorted(options)}: {error}"
        ) from None
    norm: object = builder(context.channel_count, **options)
    if not isinstance(norm, nn.Module):
        raise InvalidInputError(f"{name} returned {type(norm).__name__}, not an nn.Module")
    # These normalize the last axis, whether or not that has the channels.
    if type(norm) in (nn.LayerNorm, nn.RMSNorm):
        if context.layout is Layout.CHANNELS_FIRST and context.ndim != 2:
            raise UnsupportedLayerError(
                f"its input has the channels first, and {type(norm).__name__} needs them last"
            )
        return norm
    return set_input_layout(norm, context.layout)


def make_norm(
    kind: str, channels: int, *, spatial_dims: int = 2, channels_last: bool = False, **options: Any
) -> nn.Module:
    """Build a norm layer by name.

    Args:
        kind: A registered norm, such as `js_batch`, or an installed `plugin/NAME`.
        channels: The number of channels, C.
        spatial_dims: 1 for (N, C, L) input, 2 for (N, C, H, W), or 3 for (N, C, D, H, W).
        channels_last: Whether C is the last axis of the input.
        **options: The norm's options, such as `eps` or `groups`.

    Returns:
        The layer, in training mode.

    Raises:
        InvalidInputError: If `kind`, `spatial_dims` or an option is invalid.
    """
    if spatial_dims not in (1, 2, 3):
        raise InvalidInputError(f"spatial_dims must be 1, 2 or 3, not {spatial_dims!r}")
    definition, builder = resolve_norm(kind)
    layout = Layout.CHANNELS_LAST if channels_last else Layout.CHANNELS_FIRST
    context = NormContext(channels, layout, spatial_dims + 2)
    try:
        return build_norm(definition, builder, context, definition.resolve_options(options))
    except UnsupportedLayerError as error:
        raise InvalidInputError(f"{kind} cannot be built: {error}") from None

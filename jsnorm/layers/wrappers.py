"""Give any norm layer another input layout, or the activation of the layer that it replaces."""

from functools import cache
from typing import Any, SupportsIndex, cast

from torch import Tensor, nn

from jsnorm.layers.base import Layout, mark_fx_leaf


class LayoutAdapterMixin(nn.Module):
    """Mixed into a layer's class, which unlike a wrapper module preserves state keys and type."""

    base_type: type[nn.Module]
    input_axes: tuple[int, int] | None = None
    """The input's batch axis and channel axis, if they must be moved to the front."""
    has_activation = False
    drop: nn.Module
    act: nn.Module

    @mark_fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        if self.input_axes is None:
            y = super().forward(x)
        else:
            y = super().forward(x.movedim(self.input_axes, (0, 1)))
            # Models call `view` on a LayerNorm's output, which is always contiguous.
            y = y.movedim((0, 1), self.input_axes).contiguous()
        return cast(Tensor, self.act(self.drop(y)) if self.has_activation else y)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot import a class that was created at run time.
        return allocate_adapted_layer, (self.base_type,), nn.Module.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "activated" in state:  # The attribute's name in pickles of earlier releases.
            state["has_activation"] = state.pop("activated")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


@cache
def _get_adapted_type(base_type: type) -> type[LayoutAdapterMixin]:
    return type(
        f"Adapted{base_type.__name__}", (LayoutAdapterMixin, base_type), {"base_type": base_type}
    )


def allocate_adapted_layer(base_type: type) -> LayoutAdapterMixin:
    """Return an uninitialized instance, for unpickling. Stored models name this function."""
    return object.__new__(_get_adapted_type(base_type))


def _add_mixin(norm: nn.Module) -> LayoutAdapterMixin:
    if not isinstance(norm, LayoutAdapterMixin):
        base_type: type = type(norm)
        norm.__class__ = _get_adapted_type(base_type)
    return cast(LayoutAdapterMixin, norm)


def set_input_layout(norm: nn.Module, layout: Layout) -> nn.Module:
    """Make a layer for (N, C, ...) accept input in `layout`."""
    if layout is Layout.CHANNELS_FIRST:
        return norm
    adapted = _add_mixin(norm)
    adapted.input_axes = layout.value
    return adapted


def attach_activation(norm: nn.Module, drop: nn.Module, act: nn.Module) -> nn.Module:
    if hasattr(norm, "act") or hasattr(norm, "drop"):
        norm = nn.Sequential(norm)  # Preserve a plugin's attributes of those names.
    adapted = _add_mixin(norm)
    adapted.drop, adapted.act, adapted.has_activation = drop, act, True
    return adapted


def set_base_type(module: nn.Module, new_type: type[nn.Module]) -> None:
    """Change a layer's class, keeping its input layout and its activation."""
    base_type: type = new_type
    module.__class__ = (
        _get_adapted_type(base_type) if isinstance(module, LayoutAdapterMixin) else new_type
    )


def get_base_type(module: nn.Module) -> type[nn.Module]:
    return module.base_type if isinstance(module, LayoutAdapterMixin) else type(module)

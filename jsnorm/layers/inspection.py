"""Identify the norm layers of any model."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import jit, nn

from jsnorm.kernels._compat import NormBase
from jsnorm.layers.base import ChannelNorm, Layout
from jsnorm.layers.behavior import (
    Arguments,
    RunningStatistics,
    get_own_tensors,
    infer_behavior,
    is_vector,
    probe_behavior,
)
from jsnorm.layers.state import is_library_module
from jsnorm.layers.wrappers import LayoutAdapterMixin, get_base_type

_FIRST, _LAST = Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST
PLUGIN_ATTRIBUTE = "jsnorm_plugin"
"""The attribute that names the builder of a plugin layer that `replace_norms` installed."""


class NormInfo(NamedTuple):
    """The semantics of a supported layer type."""

    kind: str
    layout: Layout = _FIRST
    ndim: int | None = None
    has_activation: bool = False
    """Whether it ends by calling its `drop` and `act` modules."""
    equivalent_kind: str | None = None
    """Another norm whose builder would return the same layer."""


# Types are matched exactly, since a subclass may do anything. They are named by package and
# class, so that timm need not be installed.
_NORM_INFO_BY_TYPE = {
    "torch.BatchNorm1d": NormInfo("batch", ndim=3),
    "torch.BatchNorm2d": NormInfo("batch", ndim=4),
    "torch.BatchNorm3d": NormInfo("batch", ndim=5),
    "torch.InstanceNorm1d": NormInfo("instance", ndim=3),
    "torch.InstanceNorm2d": NormInfo("instance", ndim=4),
    "torch.InstanceNorm3d": NormInfo("instance", ndim=5),
    "torch.GroupNorm": NormInfo("group"),
    "torch.LayerNorm": NormInfo("layer", _LAST),
    "torch.RMSNorm": NormInfo("rms", _LAST),
    "torchvision.LayerNorm2d": NormInfo("layer", ndim=4),
    "timm.BatchNormAct2d": NormInfo("batch", ndim=4, has_activation=True),
    "timm.GroupNorm": NormInfo("group"),
    "timm.GroupNorm1": NormInfo("group"),
    "timm.GroupNormAct": NormInfo("group", has_activation=True),
    "timm.GroupNorm1Act": NormInfo("group", has_activation=True),
    "timm.LayerNorm": NormInfo("layer", _LAST),
    "timm.LayerNorm2d": NormInfo("layer", ndim=4),
    "timm.LayerNormAct": NormInfo("layer", _LAST, has_activation=True),
    "timm.LayerNormAct2d": NormInfo("layer", ndim=4, has_activation=True),
    "jsnorm.JSBatchNorm1d": NormInfo("js_batch", ndim=3),
    "jsnorm.JSBatchNorm2d": NormInfo("js_batch", ndim=4),
    "jsnorm.JSBatchNorm3d": NormInfo("js_batch", ndim=5),
    "jsnorm.JSSyncBatchNorm": NormInfo("js_batch"),
    "jsnorm.JSLayerNorm": NormInfo("js_layer"),
    "jsnorm.RLayerNorm": NormInfo("r_layer"),
    "jsnorm.DynamicTanh": NormInfo("dyt"),
}
NORM_TYPES = (NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.LocalResponseNorm, ChannelNorm)
THIRD_PARTY_NORMS = {
    "timm.layers.evo_norm",
    "timm.layers.filter_response_norm",
    "timm.layers.grn",
    "timm.layers.norm",
    "timm.layers.norm_act",
    "torchvision.ops.misc.FrozenBatchNorm2d",
}
"""The norm types that derive from none of `NORM_TYPES`, or the Python modules that define them."""


def get_norm_info(module: nn.Module) -> NormInfo | None:
    """Return None unless the exact type of `module` is supported."""
    base_type = get_base_type(module)
    info = _NORM_INFO_BY_TYPE.get(f"{base_type.__module__.partition('.')[0]}.{base_type.__name__}")
    if info is None:
        return None
    if isinstance(module, ChannelNorm) and module.channels_last:
        info = info._replace(layout=_LAST)
    if isinstance(module, nn.GroupNorm) and module.num_groups == 1:
        info = info._replace(equivalent_kind="layer")
    if spatial_dims := getattr(module, "spatial_dims", None):
        info = info._replace(ndim=spatial_dims + 2)
    if isinstance(module, LayoutAdapterMixin):
        layout = Layout(module.input_axes or info.layout)
        info = info._replace(has_activation=module.has_activation, layout=layout)
    return info


def is_norm(module: nn.Module) -> bool:
    """Return whether a module is a norm layer, by its type or else by its behavior.

    A block that contains a norm layer or a convolution is not one.
    """
    if isinstance(module, NORM_TYPES) or hasattr(module, PLUGIN_ATTRIBUTE):
        return True
    if any(
        {base.__module__, f"{base.__module__}.{base.__name__}"} & THIRD_PARTY_NORMS
        for base in type(module).__mro__
    ):
        return True
    return (
        not (is_library_module(module) or isinstance(module, jit.ScriptModule))
        and all(map(is_vector, get_own_tensors(module).values()))
        and not any(any(True for _ in c.parameters()) or is_norm(c) for c in module.children())
        and infer_behavior(module).normalizes
    )


def uses_batch_statistics(layer: nn.Module, arguments: Arguments | None = None) -> bool:
    """Return whether training mode makes a norm layer replace its stored statistics.

    `arguments` are those of a call in the model; only their shapes matter.
    """
    if get_norm_info(layer) and "forward" not in vars(layer):
        return getattr(layer, "running_mean", None) is not None
    behavior = arguments and probe_behavior(layer, arguments)
    if not behavior and isinstance(layer, NormBase):
        return layer.running_mean is not None
    return (behavior or infer_behavior(layer)).uses_batch_statistics


def get_running_statistics(layer: nn.Module) -> RunningStatistics | None:
    """Return where a norm layer stores the means and variances of its input, if it does."""
    if not isinstance(layer, NormBase):
        return None if get_norm_info(layer) else infer_behavior(layer).running_statistics
    if layer.running_mean is None:
        return None
    info = get_norm_info(layer)
    return RunningStatistics(channel_axis=info.layout.value[1] if info else 1)


def iter_norm_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and the module of each norm layer; a shared layer is yielded once."""
    return ((name, module) for name, module in model.named_modules() if is_norm(module))

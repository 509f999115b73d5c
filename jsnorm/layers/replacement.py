"""Replace the norm layers of any model."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.norms import NormDefinition
from jsnorm.kernels._compat import BatchNormBase, InstanceNormBase, get_child_modules
from jsnorm.layers.base import Layout, NormContext, UnsupportedLayerError, count_positions
from jsnorm.layers.factory import NormBuilder, build_norm, resolve_norm
from jsnorm.layers.inspection import (
    PLUGIN_ATTRIBUTE,
    NormInfo,
    get_norm_info,
    get_running_statistics,
    is_norm,
    iter_norm_layers,
    uses_batch_statistics,
)
from jsnorm.layers.js_batch import JSSyncBatchNorm
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.layers.state import call_model, probe_model
from jsnorm.layers.wrappers import attach_activation

type Shapes = set[tuple[int, ...]]

UNORDERED_ATTRIBUTE = "unordered_positions"
"""The attribute by which a model or a layer declares that its positions are a set."""

_TRANSFERRED_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_HOOK_ATTRIBUTE_PREFIXES = ("_forward_", "_backward_", "_is_full_backward_hook")


@dataclass
class SwapReport:
    """The outcome of `replace_norms` for each norm layer, by its name in the model.

    Attributes:
        swapped: The layers that were replaced.
        left: The layers that could not be replaced, each with the reason.
        already: The layers that had the requested kind and options.
    """

    swapped: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    already: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = f"{len(self.swapped)} swapped, {len(self.left)} left"
        if self.already:
            counts += f", {len(self.already)} already of that kind"
        return "\n".join([counts, *(f"  {name}: {reason}" for name, reason in self.left.items())])


class NothingSwapped(InvalidInputError):
    """`replace_norms` replaced no layer, so the model is unchanged.

    Attributes:
        report: The reason for each layer.
    """

    report: SwapReport


def replace_norms(
    model: nn.Module, kind: str | NormBuilder, example_input: Any = None, **options: Any
) -> SwapReport:
    """Replace the model's norm layers, in place.

    Each new layer inherits the old one's parameters, running statistics, eps, momentum,
    activation, hooks, device, dtype and training mode.

    Args:
        model: The module whose descendants are replaced. If its `unordered_positions` is true,
            as a point-cloud network's should be, no new layer depends on the order of positions.
        kind: A registered norm, such as `js_batch`, or `plugin/NAME`. Or a class or function
            that takes the number of channels and `options`, and returns a layer for (N, C, ...).
        example_input: A tensor, a tuple of positional arguments or a dict of keyword arguments,
            from which each layer's input shape is recorded. Without it, a layer is skipped if its
            type does not determine the layout, and 1x1 feature maps are not detected.
        **options: The norm's options. They override inherited values.

    Returns:
        The names of the replaced and the skipped layers.

    Raises:
        NothingSwapped: If no layer was replaced.
        InvalidInputError: If `kind` or an option is invalid.
    """
    definition, builder = resolve_norm(kind)
    options = definition.resolve_options(options)
    layers = {name: layer for name, layer in iter_norm_layers(model) if name}
    shapes = None if example_input is None else _record_input_shapes(model, layers, example_input)
    sequence_first_norms = _find_sequence_first_norms(model)
    report, replacements = SwapReport(), {}
    for name, old in layers.items():
        try:
            info = _require_replaceable(old)
            if not definition.is_plugin and _matches_request(old, info, definition.name, options):
                report.already.append(name)
                continue
            if old in sequence_first_norms and info.layout is Layout.CHANNELS_LAST:
                info = info._replace(layout=Layout.SEQUENCE_FIRST)
            context = _infer_context(old, info, definition, None if shapes is None else shapes[old])
            if any(getattr(module, UNORDERED_ATTRIBUTE, False) for module in (model, old)):
                context = replace(context, is_unordered=True)
            # A plugin's random initialization must not advance the caller's generator.
            with torch.random.fork_rng(devices=[]):
                new = build_norm(definition, builder, context, options)
        except UnsupportedLayerError as error:
            report.left[name] = str(error)
            continue
        if definition.is_plugin:
            setattr(new, PLUGIN_ATTRIBUTE, definition.name)
        replacements[old] = _transfer_state(old, info, new, model)
        report.swapped.append(name)
    if not replacements:
        raise _create_unchanged_error(model, definition.name, report)
    _install_replacements(model, replacements)
    return report


def _create_unchanged_error(model: nn.Module, kind: str, report: SwapReport) -> NothingSwapped:
    reason = str(report) if report.left or report.already else "the model has no norm layer"
    if is_norm(model):
        reason = "the model is itself a norm layer; use make_norm, or put it in an nn.Sequential"
    error = NothingSwapped(f"no layer was replaced by {kind}: {reason}")
    error.report = report
    return error


def _record_input_shapes(
    model: nn.Module, layers: dict[str, nn.Module], example_input: Any
) -> dict[nn.Module, Shapes]:
    shapes: dict[nn.Module, Shapes] = defaultdict(set)
    supported_layers = [layer for layer in layers.values() if get_norm_info(layer)]
    with probe_model(model, supported_layers, lambda layer, x: shapes[layer].add(tuple(x.shape))):
        call_model(model.eval(), example_input)
        if len(shapes) < len(supported_layers):
            # Auxiliary heads run only in training mode. The norms stay in evaluation mode, which
            # accepts a batch of one.
            model.train()
            for layer in layers.values():
                layer.eval()
            with suppress(Exception):  # A model may require targets in training mode.
                call_model(model, example_input)
    return shapes


def _find_sequence_first_norms(model: nn.Module) -> set[nn.Module | None]:
    """Find the norms of PyTorch's transformers whose input is (L, N, C), which is the default."""
    norms: set[nn.Module | None] = set()
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            block, children = module.layers[0], [module.norm]
        else:
            block, children = module, list(module.children())
        is_block = isinstance(block, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        if is_block and not getattr(block.self_attn, "batch_first", True):
            norms.update(children)
    return norms


def _require_replaceable(layer: nn.Module) -> NormInfo:
    name = type(layer).__name__
    if isinstance(layer, nn.SyncBatchNorm | JSSyncBatchNorm):
        raise UnsupportedLayerError(f"replacing this {name} would drop its process group")
    info = get_norm_info(layer)
    if info is None and get_running_statistics(layer) and not uses_batch_statistics(layer):
        raise UnsupportedLayerError(f"replacing this {name} would unfreeze its statistics")
    if info is None or "forward" in vars(layer):
        raise UnsupportedLayerError(f"the forward method of this {name} is not a supported one")
    if any(isinstance(vars(layer).get(key), torch.Tensor) for key in ("weight", "bias")):
        raise UnsupportedLayerError(
            "its weight or bias is a computed tensor, as after pruning, and not a parameter"
        )
    return info


def _matches_request(layer: nn.Module, info: NormInfo, kind: str, options: dict[str, Any]) -> bool:
    return kind in (info.kind, info.equivalent_kind) and all(
        getattr(layer, "num_groups" if name == "groups" else name) == value
        for name, value in options.items()
    )


def _infer_context(
    layer: Any, info: NormInfo, definition: NormDefinition, shapes: Shapes | None
) -> NormContext:
    """`shapes` is None without an example input, and empty if that never reaches `layer`."""
    normalized_shape = getattr(layer, "normalized_shape", None) or (
        getattr(layer, "num_channels", None) or layer.num_features,
    )
    if len(normalized_shape) != 1:
        raise UnsupportedLayerError(
            f"it normalizes over several axes, {tuple(normalized_shape)}, not the channels"
        )
    ndim, min_shape, layout = info.ndim, None, info.layout
    if shapes:
        ndims = {len(shape) for shape in shapes}
        if min(ndims) < 2 or (isinstance(layer, InstanceNormBase) and ndims != {info.ndim}):
            raise UnsupportedLayerError("its input has no batch axis")
        ndim = max(ndims) if len(ndims) == 1 or ndims == {2, 3} else None
        min_shape = min(sorted(shapes), key=lambda shape: count_positions(shape, info.layout))
    elif definition.is_per_sample and shapes is not None:
        raise UnsupportedLayerError(
            "example_input never reaches it, so its number of positions is unknown"
        )
    elif definition.is_per_sample and ndim not in (4, 5):
        raise UnsupportedLayerError(
            "its input may have no positions; pass example_input to determine its shape"
        )
    if isinstance(layer, RLayerNorm) and layer.spatial_dims is None and ndim in (2, 3):
        layout = Layout.CHANNELS_LAST
    return NormContext(normalized_shape[0], layout, ndim, min_shape, **_get_settings(layer))


def _get_settings(layer: Any) -> dict[str, Any]:
    """Return the `NormContext` fields that a replacement inherits from `layer`."""
    settings = {} if getattr(layer, "eps", None) is None else {"eps": layer.eps}
    if isinstance(layer, BatchNormBase):
        settings |= {"momentum": layer.momentum, "track_running_stats": layer.track_running_stats}
    if isinstance(layer, nn.GroupNorm):
        settings["groups"] = layer.num_groups
    return settings


def _transfer_state(old: Any, info: NormInfo, new: Any, model: nn.Module) -> nn.Module:
    """Give `new` everything of `old` except the normalization itself."""
    tensors = chain(old.parameters(), old.buffers(), model.parameters(), model.buffers())
    if (template := next((t for t in tensors if t.is_floating_point()), None)) is not None:
        new.to(template.device, template.dtype)
    old_parameters = list(old.parameters(recurse=False))
    if old_parameters and not any(parameter.requires_grad for parameter in old_parameters):
        new.requires_grad_(False)
    new.train(old.training)

    # Share the tensor objects, so that tied weights stay tied and optimizer state stays valid.
    is_plugin = hasattr(new, PLUGIN_ATTRIBUTE)
    for name, tensor in [*new.named_parameters(recurse=False), *new.named_buffers(recurse=False)]:
        old_tensor = getattr(old, name, None)
        if old_tensor is None:
            if name in ("weight", "bias") and not is_plugin:
                setattr(new, name, None)
        elif name in _TRANSFERRED_TENSORS and old_tensor.shape == tensor.shape:
            setattr(new, name, old_tensor)
    for flag in "affine", "elementwise_affine":
        if not is_plugin and hasattr(new, flag):
            setattr(new, flag, new.weight is not None)

    if info.has_activation:
        new = attach_activation(new, old.drop, old.act)
        new.training = old.training
    if not is_plugin:
        hooks = {k: v for k, v in vars(old).items() if k.startswith(_HOOK_ATTRIBUTE_PREFIXES)}
        vars(new).update(hooks)
    replacement: nn.Module = new
    return replacement


def _install_replacements(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        # In evaluation mode, their fused path computes LayerNorm without calling the layer.
        if any(module in replacements for module in parent.modules()):
            if isinstance(parent, nn.TransformerEncoderLayer):
                parent.activation_relu_or_gelu = 0
            if isinstance(parent, nn.TransformerEncoder):
                parent.use_nested_tensor = False
    for parent in list(model.modules()):
        for name, child in get_child_modules(parent).items():
            if child in replacements:
                setattr(parent, name, replacements[child])

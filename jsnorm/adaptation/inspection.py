"""Find the layers of a model that an adapter may change."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jsnorm.adaptation.exported import has_fixed_graph
from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels._compat import get_child_modules
from jsnorm.layers.behavior import Arguments, get_own_tensors, is_vector, probe_behavior
from jsnorm.layers.inspection import get_norm_info, is_norm, uses_batch_statistics
from jsnorm.layers.state import is_library_module, probe_model
from jsnorm.models.base import TaskModel


class AdaptableLayer(NamedTuple):
    name: str
    """The name in the network."""
    uses_batch_statistics: bool
    is_called: bool
    parameter_names: list[str]
    """The scales and shifts, which an adapter may optimize."""
    includes_children: bool
    """Whether its children go into training mode with it."""
    has_one_position: bool
    """Whether its input has one value for each sample and channel."""

    def get_module(self, model: TaskModel) -> nn.Module:
        return model.network.get_submodule(self.name)

    def get_parameters(self, model: TaskModel) -> list[Tensor]:
        return [self.get_module(model).get_parameter(name) for name in self.parameter_names]


PROBE_BATCH_SIZE = 4


def create_probe_input(model: TaskModel) -> Tensor:
    """Return fixed noise samples, so that no probe consumes a sample of the dataset."""
    shape, generator = (PROBE_BATCH_SIZE, *model.sample_shape), torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator, device="cpu").to(model.device)


def find_adaptable_layers(model: TaskModel) -> list[AdaptableLayer]:
    """Find the norm layers, and the other modules that normalize with batch statistics."""
    if has_fixed_graph(model):
        raise InvalidInputError(
            "adaptation needs the norm layers as modules, and a graph from torch.export "
            "or TorchScript has none; pass the original nn.Module, or use adapt='none'"
        )
    modules = dict(model.network.named_modules())
    norms = {module for module in modules.values() if is_norm(module)}
    user_modules = {
        module
        for module in modules.values()
        if not is_library_module(module)
        and (get_own_tensors(module) or not get_child_modules(module))
    }
    calls = _record_calls(model, norms | user_modules)
    layers = []
    for name, module in modules.items():
        has_one_position = module in calls and _has_one_position(module, calls[module])
        if module in norms:
            # For a registered type, its own training flag suffices; timm's dropout must stay off.
            has_norm_info = get_norm_info(module) is not None
            parameter_names = [
                n
                for n, _ in module.named_parameters()
                if n in ("weight", "bias") or not has_norm_info
            ]
            has_statistics = uses_batch_statistics(module, calls.get(module))
            layers.append(
                AdaptableLayer(
                    name,
                    has_statistics,
                    module in calls,
                    parameter_names,
                    not has_norm_info,
                    has_one_position,
                )
            )
        elif module in calls and _has_inline_batch_norm(name, module, calls[module]):
            parameter_names = [n for n, p in module.named_parameters(recurse=False) if is_vector(p)]
            layers.append(
                AdaptableLayer(name, True, True, parameter_names, False, has_one_position)
            )
    return layers


def _record_calls(model: TaskModel, modules: set[nn.Module]) -> dict[nn.Module, Arguments]:
    calls: dict[nn.Module, Arguments] = {}

    def record_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, (args, kwargs) if args else (tuple(kwargs.values()), {}))

    with probe_model(model, [], lambda *_: None), ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(record_call, with_kwargs=True))
        model(create_probe_input(model))
    return calls


def _has_one_position(module: nn.Module, arguments: Arguments) -> bool:
    x = next(iter(arguments[0]), None)
    channel_counts = {t.numel() for t in get_own_tensors(module).values() if t.ndim}
    return isinstance(x, Tensor) and x.numel() == PROBE_BATCH_SIZE * max(channel_counts, default=0)


def _has_inline_batch_norm(name: str, module: nn.Module, arguments: Arguments) -> bool:
    behavior = probe_behavior(module, arguments, recurse=False)
    if behavior is None or not behavior.uses_batch_statistics:
        return False
    if behavior.is_random and behavior.updates_buffers:
        raise InvalidInputError(
            f"module {name or type(module).__name__!r} switches both batch statistics and a random "
            "operation such as dropout with its training flag, so it cannot be adapted; move one "
            "of them into a submodule"
        )
    return not behavior.is_random

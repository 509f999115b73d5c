"""Snapshot and restore a model's mutable state, and run a model without changing it."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from jsnorm.kernels._compat import has_forward_hooks

LIBRARY_PREFIXES = ("torch.nn.", "torchvision.", "timm.", "jsnorm.")
"""Modules defined here do not learn from their input in evaluation mode."""
SCALAR_TYPES = {bool, int, float, str, type(None)}
MUTABLE_CONTAINER_TYPES = (dict, list, set, deque)
CONTAINER_TYPES = (*MUTABLE_CONTAINER_TYPES, tuple, frozenset)
MAX_OBJECT_DEPTH = 2
"""A snapshot includes a model's optimizer, but not the dataset behind its trainer."""


def is_library_module(module: nn.Module) -> bool:
    """Return whether only library code runs in `module`, not counting its children and hooks."""
    module_type = getattr(type(module), "base_type", type(module))
    return module_type.__module__.startswith(LIBRARY_PREFIXES) and "forward" not in vars(module)


def has_user_code(model: nn.Module) -> bool:
    return any(
        not is_library_module(module) or has_forward_hooks(module) for module in model.modules()
    )


def get_members(value: Any) -> Iterable[Any]:
    """Return a container's items or an object's attribute dict; runtime objects have none."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, CONTAINER_TYPES):
        return value
    if isinstance(value, nn.Module | SimpleNamespace):
        return [vars(value)]
    type_module = type(value).__module__
    if (
        isinstance(value, type | ModuleType | FunctionType | Tensor)
        or type_module.partition(".")[0] in sys.stdlib_module_names
        or type_module.startswith(("torch._", "torch.fx.", "sympy."))
    ):
        return []
    return [vars(value)] if hasattr(value, "__dict__") else []


class StateSnapshot:
    """The values of a model's tensors, arrays, attributes and containers at one moment."""

    def __init__(self, model: nn.Module, *, includes_tensors: bool = True) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._empty_containers: list[Any] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._arrays: list[tuple[Any, Any]] = []
        visited, pending = {id(model)}, deque[tuple[Any, int]]([(model, 0)])
        while pending:
            value, depth = pending.popleft()
            if isinstance(value, MUTABLE_CONTAINER_TYPES):
                self._containers.append((value, _list_items(value)))
            elif isinstance(value, Tensor | np.ndarray):
                if includes_tensors:
                    self._save_values(value)
                continue
            elif not isinstance(value, nn.Module | tuple):
                depth += 1
            for member in get_members(value) if depth <= MAX_OBJECT_DEPTH else ():
                if type(member) in SCALAR_TYPES:
                    continue
                if isinstance(member, MUTABLE_CONTAINER_TYPES) and not member:
                    self._empty_containers.append(member)  # Mostly hook dicts; kept cheap.
                elif id(member) not in visited:
                    visited.add(id(member))
                    pending.append((member, depth))

    def _save_values(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._arrays.append((value, value.copy()))
        elif _is_dense(value):
            gradient = value.grad if value.is_leaf else None
            self._tensors.append((value, value.detach().clone(), gradient))

    def has_changed(self) -> bool:
        return any(self._empty_containers) or not (
            all(
                _has_same_items(current, saved) or _is_equal(_list_items(current), saved)
                for current, saved in self._containers
            )
            and all(_is_equal(current, saved) for current, saved, _ in self._tensors)
            and all(_is_equal(current, saved) for current, saved in self._arrays)
        )

    def restore(self) -> None:
        for container in filter(None, self._empty_containers):
            container.clear()
        for container, items in self._containers:
            if not _has_same_items(container, items):
                _replace_items(container, items)
        for tensor, values, gradient in self._tensors:
            if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
                tensor.data = values.clone()
            elif not _is_equal(tensor, values):
                tensor.data.copy_(values)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
        for array, saved_array in self._arrays:
            if not _is_equal(array, saved_array):
                array[...] = saved_array


def _is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and not (is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and tensor.layout is torch.strided
    )


def _list_items(container: Any) -> list[Any]:
    """Return the items, or a dict's keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_same_items(container: Any, saved: list[Any]) -> bool:
    items = _list_items(container)
    return len(items) == len(saved) and all(map(operator.is_, items, saved, strict=True))


def _replace_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        size = len(items) // 2
        for key, value in zip(items[:size], items[size:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_equal(current: Any, saved: Any) -> bool:
    if current is saved:
        return True
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        return (current.shape, current.device) == (saved.shape, saved.device) and (
            torch.equal(current, saved)
            or bool(((current == saved) | (current.isnan() & saved.isnan())).all())
        )
    if type(current) is not type(saved):
        return False
    if isinstance(current, list | tuple):
        return len(current) == len(saved) and all(map(_is_equal, current, saved, strict=True))
    if isinstance(current, np.ndarray):
        return bool(current.tobytes() == saved.tobytes())
    return isinstance(current, int | float | str | torch.device) and current == saved


def register_input_hook(
    layer: nn.Module, callback: Callable[[nn.Module, Tensor], None]
) -> RemovableHandle:
    """Call `callback` with each input of `layer`, whether positional or keyword."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        callback(module, (*args, *kwargs.values())[0])

    return layer.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def _preserve_training_modes(model: nn.Module) -> Iterator[None]:
    """Restore each module's training flag on exit, since submodules may differ."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def isolate_global_state(devices: Iterable[torch.device]) -> Iterator[None]:
    """Disable gradients and the fused transformer path, and restore the random state on exit."""
    gpus = {device for device in devices if device.type == "cuda"}
    with torch.random.fork_rng(devices=gpus), torch.no_grad(), ExitStack() as stack:
        # PyTorch's fused transformer path would pass nested tensors to the layers.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextmanager
def probe_model(
    model: nn.Module, layers: Iterable[nn.Module], callback: Callable[[nn.Module, Tensor], None]
) -> Iterator[None]:
    """Pass the inputs of `layers` to `callback`; restore the model and random state on exit."""
    with ExitStack() as stack:
        # User code may change anything. A lazy module must keep its initialization.
        if has_user_code(model) and not any(map(is_lazy, model.parameters())):
            stack.callback(StateSnapshot(model).restore)
        stack.enter_context(_preserve_training_modes(model))
        stack.enter_context(isolate_global_state(p.device for p in model.parameters()))
        # Use copies of the buffers, so that a pending backward pass stays valid.
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not is_lazy(buffer):
                    stack.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        for layer in layers:
            stack.enter_context(register_input_hook(layer, callback))
        yield


def call_model(model: nn.Module, inputs: Any) -> None:
    """Unpack a tuple as positional arguments, and a mapping as keyword arguments."""
    if isinstance(inputs, Mapping):
        model(**inputs)
    elif isinstance(inputs, tuple):
        model(*inputs)
    else:
        model(inputs)

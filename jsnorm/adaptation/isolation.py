"""Copy all of a user's model, and verify that running the copy leaves the original unchanged."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels._compat import DropoutBase, get_storage_id, tree_leaves
from jsnorm.layers.copying import copy_model, get_references
from jsnorm.layers.inspection import is_norm
from jsnorm.layers.state import (
    CONTAINER_TYPES,
    SCALAR_TYPES,
    StateSnapshot,
    has_user_code,
    is_library_module,
)

MAX_REFERENCE_DEPTH = 3
"""Enough for a function, its closure cell and a bound method in that cell."""


class DependentCopyError(InvalidInputError):
    """The operation needs an independent copy of the model, and none can be made."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"adaptation, a change of device and a model that updates itself need an independent "
            f"copy of the model, but {cause}. Make forward reach its layers and tensors through "
            "self, not through a global variable, a class attribute or a cache"
        )


class _ModelWithUnregistered(nn.Module):
    def __init__(self, model: nn.Module, unregistered: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.unregistered = model, nn.ModuleList(unregistered)

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


def register_captured_modules(model: nn.Module) -> nn.Module:
    """Wrap `model` together with the networks that it holds in a list, a closure or a global.

    `eval()` and `modules()` miss those, so their norms would keep training and never be adapted.
    """
    if not has_user_code(model):
        return model
    modules = list(model.modules())
    visited, unregistered = set(map(id, modules)), []
    pending: deque[tuple[Any, int]] = deque((vars(module), 0) for module in modules)
    pending.extend((type(m).forward, 0) for m in modules if _has_user_forward(m))
    while pending:
        value, depth = pending.popleft()
        if isinstance(value, nn.Module):
            if any(is_norm(m) or isinstance(m, DropoutBase) for m in value.modules()):
                unregistered.append(value)
        elif (depth := depth + (not isinstance(value, CONTAINER_TYPES))) <= MAX_REFERENCE_DEPTH:
            references = [
                item
                for item in get_references(value)
                if type(item) not in SCALAR_TYPES
                and id(item) not in visited
                and not (isinstance(item, dict) and not item)
            ]
            visited.update(map(id, references))
            pending.extend((item, depth) for item in references)
    return _ModelWithUnregistered(model, unregistered) if unregistered else model


def _has_user_forward(module: nn.Module) -> bool:
    return not (is_library_module(module) or isinstance(module, torch.jit.ScriptModule))


def list_read_only_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return large parameters that no forward pass changes. User code may change any."""
    layers = [] if has_user_code(model) else model.modules()
    return [
        weight
        for layer in layers
        if type(layer) in (nn.Linear, nn.Conv2d)
        if type(weight := layer.weight) is nn.Parameter and not weight.is_inference()
    ]


def create_copy[Model: nn.Module](model: Model, shared: Sequence[nn.Parameter] = ()) -> Model:
    try:
        return copy_model(model, shared)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise DependentCopyError(f"copying it raises {error!r}") from error


@contextmanager
def forbid_access(original: nn.Module) -> Iterator[None]:
    """Raise `DependentCopyError` before the enclosed code calls or computes with `original`."""

    def reject_call(name: str, *_: Any) -> None:
        raise DependentCopyError(f"the copy calls the original's module {name!r}")

    snapshot = StateSnapshot(original)
    try:
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # The compiler would trace the guard itself.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in original.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(reject_call, name.removeprefix("network."))
                    stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            stack.enter_context(_TensorGuard(original))
            yield
        if snapshot.has_changed():
            raise DependentCopyError("running the copy changes the original's attributes")
    except BaseException:
        snapshot.restore()
        raise


class _TensorGuard(TorchFunctionMode):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        tensors = chain(original.named_parameters(), original.named_buffers())
        self._names = {_get_storage_key(t): name.removeprefix("network.") for name, t in tensors}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and (name := self._names.get(_get_storage_key(value))):
                raise DependentCopyError(f"the copy uses the original's tensor {name!r}")
        return func(*args, **(kwargs or {}))


def _get_storage_key(tensor: Tensor) -> int:
    """Aliases such as `weight.data` have the key of their base."""
    return id(tensor) if is_lazy(tensor) else get_storage_id(tensor)

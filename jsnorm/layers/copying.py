"""Copy a model, including the functions that refer back to it.

`copy.deepcopy` treats functions and weak references as immutable. A copy whose `forward` is
compiled, wrapped or hooked by a closure would therefore still run the original's layers.
"""

import dis
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, cast

from torch import Tensor, fx, nn

from jsnorm.kernels._compat import get_uncompiled_function
from jsnorm.kernels.self_check import record_fallback
from jsnorm.layers.state import CONTAINER_TYPES, get_members

GRAPH_ATTRIBUTES = ("meta", "range_constraints", "shape_env", "_in_spec", "_out_spec")
"""A `GraphModule`'s graph metadata, which a copy shares."""


def copy_model[Model: nn.Module](model: Model, shared: Iterable[nn.Parameter] = ()) -> Model:
    """Return a deep copy that runs eagerly, with closures and weak references bound to the copy.

    The copies of the `shared` parameters use the same memory.
    """
    memo = {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in shared}
    try:
        return cast(Model, _ModelCopier(model, memo, shares_unpicklable=False).copy())
    except Exception as error:  # The slower copy shares what `deepcopy` rejects, such as a lock.
        record_fallback("deepcopy", error)
    return cast(Model, _ModelCopier(model, memo, shares_unpicklable=True).copy())


class _ModelCopier:
    def __init__(self, model: nn.Module, memo: dict[int, Any], shares_unpicklable: bool) -> None:
        self._model, self._shares_unpicklable = model, shares_unpicklable
        self._memo = dict(memo)
        self._functions: dict[FunctionType, FunctionType] = {}

    def copy(self) -> nn.Module:
        modules = list(self._model.modules())
        instances = {m: object.__new__(type(m)) for m in modules if self._copies_attributes(m)}
        self._memo |= {id(module): instance for module, instance in instances.items()}
        for module in modules:
            self._seed_memo(module)
        states = [dict(vars(module), _compiled_call_impl=None) for module in instances]
        for instance, state in zip(instances.values(), states, strict=True):
            vars(instance).update(self._copy_value(state))
        copy: nn.Module = self._copy_value(self._model)
        # Rebinding a function copies what it captures, which extends the memo.
        visited = {id(self._memo)}
        while keys := [key for key in self._memo if key not in visited]:
            visited.update(keys)
            for key in keys:
                if key != id(self._memo[key]):
                    self._rebind_members(self._memo[key])
        return copy

    def _copies_attributes(self, module: nn.Module) -> bool:
        """Bypass a custom `__deepcopy__`, which may share tensors or drop hooks."""
        if type(module).__module__.startswith(("torch.ao.", "torch.jit.")):
            return False  # Their state is in C++ objects.
        return self._shares_unpicklable or hasattr(type(module), "__deepcopy__")

    def _seed_memo(self, module: nn.Module) -> None:
        is_graph = isinstance(module, fx.GraphModule)
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_leaf:
                # Pruning and weight norm leave computed weights, which `deepcopy` rejects.
                self._memo[id(value)] = value.detach().clone()
            elif isinstance(value, fx.Graph) or (is_graph and name in GRAPH_ATTRIBUTES):
                self._memo[id(value)] = value
            elif "_hooks" in name and isinstance(value, dict) and not value:
                self._memo[id(value)] = value.copy()  # Most of the time of a generic deep copy.

    def _copy_value(self, value: Any) -> Any:
        if self._shares_unpicklable:
            self._share_unpicklable(value, set())
        return deepcopy(value, self._memo)

    def _share_unpicklable(self, value: Any, visited: set[int]) -> None:
        if id(value) in visited or id(value) in self._memo:
            return
        visited.add(id(value))
        if isinstance(value, Tensor) and not value.is_leaf:
            self._memo[id(value)] = value.detach().clone()
        elif members := get_members(value):
            for member in members:
                self._share_unpicklable(member, visited)
        elif not isinstance(value, (Tensor, MethodType, partial, *CONTAINER_TYPES)):
            try:
                deepcopy(value)
            except Exception:
                self._memo[id(value)] = value

    def _rebind_members(self, copied: Any) -> None:
        if isinstance(copied, dict | list):
            if not copied:
                return
            for key, value in list(
                copied.items() if isinstance(copied, dict) else enumerate(copied)
            ):
                if (callable(value) or type(value) is tuple) and (
                    rebound := self._rebind(value)
                ) is not value:
                    copied[key] = rebound
        elif not isinstance(copied, CONTAINER_TYPES):
            for attributes in get_members(copied):
                self._rebind_members(attributes)

    def _rebind(self, value: Any) -> Any:
        """Return the equivalent of a value that `deepcopy` passed through, for the copy."""
        if isinstance(value, FunctionType):
            return self._rebind_function(value)
        if isinstance(value, MethodType):
            return MethodType(self._rebind(value.__func__), value.__self__)
        if isinstance(value, BuiltinMethodType) and self._is_copied(value.__self__):
            return getattr(self._memo[id(value.__self__)], value.__name__)
        if type(value) is weakref.ref and self._is_copied(value()):
            return weakref.ref(self._memo[id(value())])
        if type(value) is partial:
            keywords = {name: self._rebind(item) for name, item in value.keywords.items()}
            rebound = partial(self._rebind(value.func), *self._rebind(value.args), **keywords)
            vars(rebound).update(vars(value))
            return rebound
        return tuple(map(self._rebind, value)) if type(value) is tuple else value

    def _rebind_function(self, function: FunctionType) -> Any:
        if function in self._functions:
            return self._functions[function]
        if (uncompiled := get_uncompiled_function(function)) is not None:
            # A `torch.compile` wrapper would compile again for every copy.
            return self._copy_captured(uncompiled)
        if not self._refers_to_model(function):
            return function
        global_values = {
            name: value
            for name, value in _get_global_values(function).items()
            if self._refers_to_model(value)
        }
        namespace = dict(function.__globals__) if global_values else function.__globals__
        cells = tuple(
            CellType() if self._refers_to_model(cell) else cell
            for cell in function.__closure__ or ()
        )
        rebound = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._functions[function] = self._functions[rebound] = rebound
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if cell is not original:
                cell.cell_contents = self._copy_captured(original.cell_contents)
        namespace |= {name: self._copy_captured(value) for name, value in global_values.items()}
        rebound.__defaults__ = tuple(map(self._copy_captured, function.__defaults__ or ()))
        rebound.__kwdefaults__ = self._copy_captured(function.__kwdefaults__)
        vars(rebound).update({k: self._copy_captured(v) for k, v in vars(function).items()})
        return rebound

    def _copy_captured(self, value: Any) -> Any:
        return self._rebind(self._copy_value(value)) if self._refers_to_model(value) else value

    def _is_copied(self, value: Any) -> bool:
        return self._memo.get(id(value), value) is not value

    def _refers_to_model(self, root: Any) -> bool:
        visited, pending = {id(root)}, [root]
        while pending:
            if self._is_copied(value := pending.pop()):
                return True
            references = [item for item in get_references(value) if id(item) not in visited]
            visited.update(map(id, references))
            pending += references
        return False


def get_references(value: Any) -> Iterable[Any]:
    """Return the members of `value` or, if it is callable, the objects that it captures."""
    if isinstance(value, FunctionType):
        return [
            *(value.__closure__ or ()),
            *(value.__defaults__ or ()),
            *(value.__kwdefaults__ or {}).values(),
            *vars(value).values(),
            *_get_global_values(value).values(),
        ]
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable is unbound.
            return [value.cell_contents]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [value()] if isinstance(value, weakref.ref) else get_members(value)


def _get_global_values(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function reads; in a script, they include the model."""
    namespace = function.__globals__
    if str(namespace.get("__name__")).startswith("torch."):
        return {}
    names = _get_global_names(function.__code__)
    return {name: namespace[name] for name in names if name in namespace}


@lru_cache(maxsize=1024)
def _get_global_names(code: CodeType) -> frozenset[str]:
    def iter_names() -> Iterator[str]:
        yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _get_global_names(constant)

    return frozenset(iter_names())

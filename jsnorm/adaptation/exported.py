"""Evaluate modules from `torch.export` and TorchScript, whose graphs are fixed."""

import sys
from typing import Any

import torch
from torch import Tensor, fx, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels._compat import get_child_modules, get_operator_arguments, tree_map


def is_exported(module: nn.Module) -> bool:
    return isinstance(vars(module).get("_graph", vars(module).get("graph")), fx.Graph) and any(
        base.__module__.startswith("torch.export.") for base in type(module).__mro__
    )


def has_fixed_graph(model: nn.Module) -> bool:
    """Return whether any part is a graph in which the norm layers are no longer modules."""
    return any(is_exported(m) or isinstance(m, torch.jit.ScriptModule) for m in model.modules())


def wrap_exported_modules(model: nn.Module) -> nn.Module:
    """Wrap `model`, or else its exported descendants in place."""
    if is_exported(model):
        return ExportedModule(model)
    if not isinstance(model, torch.jit.ScriptModule):
        for name, child in get_child_modules(model).items():
            if (wrapped := wrap_exported_modules(child)) is not child:
                model.register_module(name, wrapped)
    return model


class ExportedModule(nn.Module):
    """Accepts `eval()` and any batch size, both of which an exported module may reject."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        _check_evaluation_mode(module)
        self.module = module
        example = module.graph.find_nodes(op="placeholder")[0].meta["val"]
        self._bounds = [_get_size_bounds(module, size) for size in example.shape]

    def train(self, mode: bool = True) -> ExportedModule:
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Any:
        sizes = zip(x.shape[1:], self._bounds[1:], strict=False)
        if x.ndim != len(self._bounds) or any(not low <= n <= high for n, (low, high) in sizes):
            expected = [low if low == high else f"{low}..{high}" for low, high in self._bounds[1:]]
            raise InvalidInputError(
                f"the module was exported for samples of shape {expected}, but receives "
                f"{list(x.shape[1:])}; export it with an example of that shape"
            )
        outputs = [self._run_padded(batch) for batch in x.split(min(len(x), self._bounds[0][1]))]
        return tree_map(lambda *y: torch.cat(y) if isinstance(y[0], Tensor) else y[0], *outputs)

    def _run_padded(self, x: Tensor) -> Any:
        indices = torch.arange(max(len(x), self._bounds[0][0]), device=x.device) % len(x)
        output = self.module(x[indices].contiguous())
        return tree_map(lambda y: y[: len(x)] if isinstance(y, Tensor) else y, output)


def _get_size_bounds(module: Any, size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    if isinstance(getattr(module, "range_constraints", None), dict):
        bounds = module.range_constraints.get(size.node.expr, bounds)
    return int(bounds.lower), int(min(bounds.upper, sys.maxsize))


def _check_evaluation_mode(module: Any) -> None:
    graphs = (m.graph for m in module.modules() if isinstance(getattr(m, "graph", None), fx.Graph))
    for node in (node for graph in graphs for node in graph.nodes):
        arguments = get_operator_arguments(node)
        updates_statistics = arguments.get("training") and arguments.get("running_mean") is not None
        if updates_statistics or (arguments.get("train") and arguments.get("p")):
            raise InvalidInputError(
                f"the module was exported in training mode, which its {node.target} keeps; "
                "call model.eval() before torch.export.export"
            )

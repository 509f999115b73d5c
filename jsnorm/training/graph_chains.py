"""Find and replace chains of nodes in a traced model. Each node of a chain feeds only the next."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from jsnorm.kernels._compat import has_forward_hooks

ADD_TARGETS = (operator.add, operator.iadd, torch.add, "add")
RELU_TARGETS = (functional.relu, torch.relu, torch.relu_, "relu", "relu_")


def get_only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node and len(node.users) == 1 else None


def is_call(node: fx.Node, *targets: Any) -> bool:
    """Return whether `node` calls one of `targets`, which are functions or names of methods."""
    return node.op in ("call_function", "call_method") and node.target in targets


def find_module(traced: fx.GraphModule, node: fx.Node | None, *types: type) -> Any:
    """Return the module that `node` calls, if it has an exact type in `types` and no hooks."""
    if node is None or node.op != "call_module":
        return None
    module = traced.get_submodule(str(node.target))
    return module if type(module) in types and not has_forward_hooks(module) else None


def find_following_relu(traced: fx.GraphModule, node: fx.Node) -> list[fx.Node]:
    user = get_only_user(node)
    if user is None:
        return []
    is_relu = is_call(user, *RELU_TARGETS) or find_module(traced, user, nn.ReLU)
    return [user] if is_relu else []


class ResidualSum(NamedTuple):
    node: fx.Node
    residual: fx.Node


def find_following_sum(node: fx.Node) -> ResidualSum | None:
    """Find the addition of a tensor, which has the shape of `node` if shapes were recorded."""
    user = get_only_user(node)
    if not (user and is_call(user, *ADD_TARGETS)) or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    [residual] = [term for term in user.all_input_nodes if term is not node]
    is_broadcast = residual.meta.get("shape") != node.meta.get("shape")
    return None if is_broadcast else ResidualSum(user, residual)


def replace_chain(
    traced: fx.GraphModule, chain: Sequence[fx.Node], inputs: Sequence[fx.Node], layer: nn.Module
) -> fx.Node:
    name, graph = f"fused_{chain[0].name}", traced.graph
    traced.add_submodule(name, layer)
    with graph.inserting_after(chain[-1]):
        fused = graph.call_module(name, tuple(inputs))
    fused.meta = chain[-1].meta
    chain[-1].replace_all_uses_with(fused)
    for replaced in reversed(chain):
        graph.erase_node(replaced)
    return fused


def find_constant_sources(output: fx.Node) -> set[fx.Node]:
    """Return `output` and all that it depends on, or nothing if that includes the model's input."""
    sources = {output}
    for node in reversed(output.graph.nodes):
        if node in sources:
            sources.update(node.all_input_nodes)
    return set() if any(node.op == "placeholder" for node in sources) else sources

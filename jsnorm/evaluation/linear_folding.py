"""Rewrite a traced model so that each linear layer absorbs the batch norm or scale that follows."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_linear_bn_weights

from jsnorm.layers.js_batch import JSBatchNorm1d
from jsnorm.training.graph_chains import find_module, get_only_user, is_call, replace_chain


def fold_linear_layers(traced: fx.GraphModule, values: Mapping[fx.Node, Any]) -> None:
    """`values` holds each node's result for an example input."""
    for node in list(traced.graph.nodes):
        if norm := find_module(traced, node, nn.BatchNorm1d, JSBatchNorm1d):
            _fold_norm(traced, node, norm)
        elif is_call(node, operator.mul) and len(terms := node.all_input_nodes) == 2:
            source, scale = sorted(terms, key=lambda term: term.op == "get_attr")
            if scale.op == "get_attr":
                _fold_scale(traced, [source, node], values[scale])


def create_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """The layer shares the memory of `weight` and `bias`."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta").eval()
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def _fold_norm(traced: fx.GraphModule, node: fx.Node, norm: Any) -> None:
    chain = _find_norm_chain(node)
    linear = _find_linear(traced, chain)
    is_affine = not (norm.training or norm.running_mean is None or norm.bias is None)
    if linear and is_affine and node.meta["shape"][1:] == (linear.out_features,):
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        parameters = fuse_linear_bn_weights(linear.weight, linear.bias, *statistics)
        _replace_linear(traced, chain, *parameters)


def _fold_scale(traced: fx.GraphModule, chain: list[fx.Node], scale: Tensor) -> None:
    linear = _find_linear(traced, chain)
    if linear and (scale.shape, scale.dtype) == ((linear.out_features,), linear.weight.dtype):
        bias = None if linear.bias is None else linear.bias * scale
        _replace_linear(traced, chain, linear.weight * scale[:, None], bias)


def _find_norm_chain(norm: fx.Node) -> list[fx.Node]:
    """Return the nodes from `x` to `norm(x.flatten(...)).reshape_as(x)`, or else to `norm(x)`."""
    source, user = norm.all_input_nodes[0], get_only_user(norm)
    if user and is_call(source, "flatten") and is_call(user, "reshape_as", "view_as"):
        x = source.all_input_nodes[0]
        if user.args == (norm, x):
            return [x, source, norm, user]
    return [source, norm]


def _find_linear(traced: fx.GraphModule, chain: list[fx.Node]) -> nn.Linear | None:
    is_exclusive = all(link.users.keys() <= set(chain) for link in chain[:-1])
    return find_module(traced, chain[0], nn.Linear) if is_exclusive else None


def _replace_linear(
    traced: fx.GraphModule, chain: list[fx.Node], weight: Tensor, bias: Tensor | None
) -> None:
    replace_chain(traced, chain, chain[0].all_input_nodes, create_linear(weight, bias))

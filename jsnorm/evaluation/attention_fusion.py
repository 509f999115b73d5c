"""Replace attention in a traced model, whether it is one call or written out, by the CPU kernel."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from jsnorm.training.graph_chains import (
    ADD_TARGETS,
    find_constant_sources,
    find_module,
    is_call,
    replace_chain,
)
lazy from jsnorm.kernels.cpu import attention

_MATMUL_TARGETS = operator.matmul, torch.matmul, "matmul"
_SOFTMAX_TARGETS = functional.softmax, torch.softmax, "softmax"
_SCALE_EXPONENTS = {operator.mul: 1, operator.truediv: -1}


class FusedAttention(nn.Module):
    def __init__(self, scale: float, has_transposed_keys: bool, bias: Tensor | None) -> None:
        super().__init__()
        self.scale, self.has_transposed_keys, self.bias = scale, has_transposed_keys, bias

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        k = k.mT if self.has_transposed_keys else k
        return attention.forward(q, k, v, self.bias if bias is None else bias, self.scale)


class _Match(NamedTuple):
    chain: list[fx.Node]
    operands: tuple[Any, Any, Any]
    bias: Any
    scale: float
    has_transposed_keys: bool


def fuse_attention(traced: fx.GraphModule, values: Mapping[fx.Node, Any]) -> None:
    """`values` holds each node's result for an example input."""
    values, constants = dict(values), set[fx.Node]()
    for node in list(traced.graph.nodes):
        match = _match_call(node) or _match_products(traced, node)
        if not (match and _is_supported(match, values)):
            continue
        inputs, constant_bias = list(match.operands), None
        if match.bias and (sources := find_constant_sources(match.bias)):
            constants |= sources
            constant_bias = values[match.bias].detach().contiguous()
        elif match.bias:
            inputs.append(match.bias)
        layer = FusedAttention(match.scale, match.has_transposed_keys, constant_bias)
        values[replace_chain(traced, match.chain, inputs, layer)] = values[node]
    for node in reversed(traced.graph.nodes):
        if node in constants and not node.users:
            traced.graph.erase_node(node)


def _match_call(node: fx.Node) -> _Match | None:
    if node.target is not functional.scaled_dot_product_attention:
        return None
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    arguments: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    if arguments.get("dropout_p") or arguments.get("is_causal"):
        return None
    q, k, v, bias, scale = map(arguments.get, (*names[:4], "scale"))
    scale = arguments["query"].meta["shape"][-1] ** -0.5 if scale is None else scale
    return _Match([node], (q, k, v), bias, scale, False) if isinstance(scale, int | float) else None


def _match_products(traced: fx.GraphModule, node: fx.Node) -> _Match | None:
    """Match `softmax(q @ k * scale + bias) @ v`, in which the scale and the bias are optional."""
    if not (_is_binary(node, *_MATMUL_TARGETS) and _is_softmax(traced, node.all_input_nodes[0])):
        return None
    chain, bias, scale = [node.all_input_nodes[0], node], None, 1.0
    chain.insert(0, chain[0].all_input_nodes[0])
    if _is_binary(chain[0], *ADD_TARGETS):
        scores, bias = chain[0].all_input_nodes
        chain.insert(0, scores)
    match chain[0].args:
        case fx.Node() as scores, int() | float() as factor if is_call(chain[0], *_SCALE_EXPONENTS):
            scale = float(factor) ** _SCALE_EXPONENTS[chain[0].target]  # type: ignore[index]
            chain.insert(0, scores)
    if not _is_binary(chain[0], *_MATMUL_TARGETS) or any(len(n.users) > 1 for n in chain[:-1]):
        return None
    q, k = chain[0].args
    return _Match(chain, (q, k, node.args[1]), bias, scale, True)


def _is_binary(node: fx.Node, *targets: Any) -> bool:
    return is_call(node, *targets) and len(node.all_input_nodes) == 2 and not node.kwargs


def _is_softmax(traced: fx.GraphModule, node: fx.Node) -> bool:
    if layer := find_module(traced, node, nn.Softmax):
        return layer.dim in (-1, 3)
    dim = node.args[1] if len(node.args) == 2 else node.kwargs.get("dim")
    return is_call(node, *_SOFTMAX_TARGETS) and dim in (-1, 3) and not node.kwargs.get("dtype")


def _is_supported(match: _Match, values: Mapping[fx.Node, Any]) -> bool:
    q, k, v, *bias = tensors = [values[n] for n in (*match.operands, match.bias) if n is not None]
    return (
        all(isinstance(x, Tensor) and x.dtype is torch.float32 and x.numel() for x in tensors)
        and all(x.ndim == 4 and x.shape[:2] == q.shape[:2] for x in (q, k, v))
        and values[match.chain[-1]].shape == (*q.shape[:3], v.shape[3])
        and k.shape[3 if match.has_transposed_keys else 2] == v.shape[2]
        # A row without a finite score is NaN in the kernel, but zero in PyTorch's function.
        and all(x.isfinite().any(-1).all() for x in bias)
    )

"""Expand each `nn.MultiheadAttention` of a traced model into layers that can be fused."""

import operator
from inspect import signature
from typing import Any

from torch import fx, nn
from torch.nn import functional

from jsnorm.evaluation.linear_folding import create_linear
from jsnorm.training.graph_chains import find_module

_OPERAND_NAMES = "query", "key", "value"


def expand_attention_layers(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.find_nodes(op="call_module")):
        if layer := find_module(traced, node, nn.MultiheadAttention):
            arguments = signature(layer.forward).bind(*node.args, **node.kwargs).arguments
            if _is_plain_attention(layer, arguments) and _has_unused_weights(node):
                with traced.graph.inserting_before(node):
                    output = _emit_attention(traced, node.name, layer, arguments)
                for selection in list(node.users):
                    selection.replace_all_uses_with(output)
                    traced.graph.erase_node(selection)
                traced.graph.erase_node(node)


def _is_plain_attention(layer: nn.MultiheadAttention, arguments: dict[str, Any]) -> bool:
    masks = map(arguments.get, ("key_padding_mask", "attn_mask", "is_causal"))
    has_extra_keys = layer.bias_k is not None or layer.add_zero_attn
    return layer.in_proj_weight is not None and not (layer.training or has_extra_keys or any(masks))


def _has_unused_weights(node: fx.Node) -> bool:
    """The layer returns its output and its attention weights."""
    return all(
        user.target is operator.getitem and (user.args[1] == 0 or not user.users)
        for user in node.users
    )


def _emit_attention(
    traced: fx.GraphModule, name: str, layer: nn.MultiheadAttention, arguments: dict[str, Any]
) -> fx.Node:
    graph, token_dim = traced.graph, -3 if layer.batch_first else 0

    def emit_linear(part: str, x: fx.Node, weight: Any, bias: Any) -> fx.Node:
        traced.add_submodule(f"{name}_{part}", create_linear(weight, bias))
        return graph.call_module(f"{name}_{part}", (x,))

    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    operands = []
    for part, *parameters in zip(
        _OPERAND_NAMES, layer.in_proj_weight.chunk(3), biases, strict=True
    ):
        projection = emit_linear(part, arguments[part], *parameters)
        heads = graph.call_method("unflatten", (projection, -1, (layer.num_heads, -1)))
        operands.append(graph.call_method("movedim", (heads, token_dim, -2)))
    heads = graph.call_function(functional.scaled_dot_product_attention, tuple(operands))
    heads = graph.call_method("movedim", (heads, -2, token_dim))
    tokens = graph.call_method("flatten", (heads, -2))
    return emit_linear("output", tokens, layer.out_proj.weight, layer.out_proj.bias)

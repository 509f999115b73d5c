"""Select a transformer's class token before the last layers, which then skip the other tokens."""

import operator

from torch import fx, nn
from torch.nn import functional

from jsnorm.training.graph_chains import find_module

_ELEMENTWISE_FUNCTIONS = operator.add, operator.mul, functional.gelu


def select_tokens_early(traced: fx.GraphModule) -> None:
    """Move each `x[:, index]` before the layers that treat tokens separately. Needs shapes."""
    for node in list(traced.graph.find_nodes(op="call_function", target=operator.getitem)):
        match node.args:
            case fx.Node() as source, (samples, int(), *features) if (
                len(source.meta["shape"]) == 3
                and samples == slice(None)
                and features in ([], [slice(None)], [...])
            ):
                _move_selection(traced, node, source)


def _move_selection(traced: fx.GraphModule, selection: fx.Node, source: fx.Node) -> None:
    reduced = {selection: None}
    for node in reversed(traced.graph.nodes):
        has_all_tokens = node.meta["shape"][:-1] == source.meta["shape"][:-1]
        is_exclusive = node.users and node.users.keys() <= reduced.keys()
        if has_all_tokens and is_exclusive and _is_tokenwise(traced, node):
            reduced[node] = None
    if source not in reduced:
        return
    for node in list(reduced)[1:]:
        for term in node.all_input_nodes:
            if term not in reduced and len(shape := term.meta["shape"]) == 3:
                with traced.graph.inserting_before(node):
                    token = traced.graph.call_function(operator.getitem, (term, selection.args[1]))
                token.meta["shape"] = shape[::2]
                node.replace_input_with(term, token)
        node.meta["shape"] = node.meta["shape"][::2]
    selection.replace_all_uses_with(source)
    traced.graph.erase_node(selection)


def _is_tokenwise(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_function" and node.target in _ELEMENTWISE_FUNCTIONS:
        shapes = [term.meta["shape"] for term in node.all_input_nodes]
        return all(len(shape) <= 1 or shape == node.meta["shape"] for shape in shapes)
    if norm := find_module(traced, node, nn.LayerNorm):
        return len(norm.normalized_shape) == 1
    return find_module(traced, node, nn.Linear, nn.GELU) is not None

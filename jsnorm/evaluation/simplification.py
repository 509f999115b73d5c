"""Rewrite the nodes of a traced model that would keep its layers from being fused."""

from typing import Any

from torch import fx, nn

from jsnorm.kernels._compat import has_forward_hooks
from jsnorm.training.graph_chains import find_module, replace_chain

_TIMM_NORM_WITH_ACTIVATION = "timm.layers.norm_act.BatchNormAct2d"
_TIMM_LAYER_NORM = "timm.layers.norm.LayerNorm"


def simplify_graph(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.find_nodes(op="call_module")):
        layer = traced.get_submodule(str(node.target))
        type_name = f"{type(layer).__module__}.{type(layer).__name__}"
        if layer.training or has_forward_hooks(layer):
            continue
        if type_name == _TIMM_NORM_WITH_ACTIVATION:
            _split_norm_and_activation(traced, node, layer)
        elif type_name == _TIMM_LAYER_NORM:
            _use_plain_layer_norm(traced, node, layer)
    for node in list(traced.graph.find_nodes(op="call_module")):
        layer = find_module(traced, node, nn.Identity, nn.Dropout)
        if layer is not None and not layer.training and len(node.args) == 1:
            node.replace_all_uses_with(node.all_input_nodes[0])
            traced.graph.erase_node(node)


def _use_plain_layer_norm(traced: fx.GraphModule, node: fx.Node, layer: Any) -> None:
    norm = nn.LayerNorm(layer.normalized_shape, layer.eps)
    norm.weight, norm.bias = layer.weight, layer.bias
    replace_chain(traced, [node], node.all_input_nodes, norm.eval())


def _split_norm_and_activation(traced: fx.GraphModule, node: fx.Node, layer: Any) -> None:
    norm = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
    for name in "weight", "bias", "running_mean", "running_var":
        setattr(norm, name, getattr(layer, name))
    output = node.all_input_nodes[0]
    with traced.graph.inserting_before(node):
        for index, part in enumerate([norm, *layer.children()]):
            traced.add_submodule(f"{node.name}_part_{index}", part)
            output = traced.graph.call_module(f"{node.name}_part_{index}", (output,))
    node.replace_all_uses_with(output)
    traced.graph.erase_node(node)

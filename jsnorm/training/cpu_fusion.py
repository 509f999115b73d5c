"""Rewrite a traced model so that its norms make fewer passes over memory on a CPU."""

from torch import fx, nn

from jsnorm.kernels._compat import has_cpu_kernels
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.models.pooling import pool_neighbors
from jsnorm.training.graph_chains import (
    find_following_relu,
    find_following_sum,
    find_module,
    get_only_user,
    replace_chain,
)
from jsnorm.training.moment_norms import NORM_TYPES, NormReLU, PooledConvNorm, has_moment_form


def fuse_cpu_layers(traced: fx.GraphModule) -> fx.GraphModule:
    """Rewrite `traced` in place and return it. The fused layers share the originals' state."""
    fuse_pooled_convolutions(traced)
    fuse_norm_activations(traced)
    traced.recompile()
    return traced


def fuse_pooled_convolutions(traced: fx.GraphModule) -> None:
    for pool in traced.graph.find_nodes(op="call_function", target=pool_neighbors):
        [norm_node] = pool.all_input_nodes
        if not (norm := find_module(traced, norm_node, *NORM_TYPES)):
            continue
        [conv_node] = norm_node.all_input_nodes
        conv = find_module(traced, conv_node, nn.Conv2d)
        is_chain = get_only_user(get_only_user(conv_node)) is pool
        if conv and is_chain and PooledConvNorm.supports_layers(conv, norm) and has_cpu_kernels():
            chain, layer = [conv_node, norm_node, pool], PooledConvNorm(conv, norm)
            replace_chain(traced, chain, conv_node.all_input_nodes, layer)


def fuse_norm_activations(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.nodes):
        norm = find_module(traced, node, *NORM_TYPES)
        if not (norm and (type(norm) is RLayerNorm or has_moment_form(norm)) and has_cpu_kernels()):
            continue
        chain, inputs = [node], node.all_input_nodes
        if total := find_following_sum(node):
            chain, inputs = [node, total.node], [*inputs, total.residual]
        if relu := find_following_relu(traced, chain[-1]):
            replace_chain(traced, chain + relu, inputs, NormReLU(norm))

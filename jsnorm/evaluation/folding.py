"""Rewrite a model for inference: each convolution absorbs the norm, sum and ReLU that follow."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from jsnorm.evaluation.attention_expansion import expand_attention_layers
from jsnorm.evaluation.attention_fusion import fuse_attention
from jsnorm.evaluation.discontinuities import DiscontinuityDetector
from jsnorm.evaluation.fusion import FastActivation, FusedConv, FusedGroupNorm, LargeLinear
from jsnorm.evaluation.linear_folding import fold_linear_layers
from jsnorm.evaluation.simplification import simplify_graph
from jsnorm.evaluation.token_selection import select_tokens_early
from jsnorm.evaluation.tracing import trace_for_inference
from jsnorm.kernels._compat import has_cpu_kernels
from jsnorm.layers.js_batch import JSBatchNorm2d
from jsnorm.layers.state import StateSnapshot
from jsnorm.training.cpu_fusion import fuse_norm_activations, fuse_pooled_convolutions
from jsnorm.training.graph_chains import (
    find_following_relu,
    find_following_sum,
    find_module,
    get_only_user,
    replace_chain,
)

ACTIVATION_FUNCTIONS: dict[type, Any] = {
    nn.GELU: functional.gelu,
    nn.SiLU: functional.silu,
    nn.Hardswish: functional.hardswish,
}


def fold_model(model: nn.Module, example: Tensor, dtype: torch.dtype) -> fx.GraphModule:
    """Trace and fuse a model in evaluation mode. Tracing can miss behavior: verify the result.

    The result shares the layers that were not fused with `model`, which stays unchanged.
    """
    # Tracing leaves proxies in whatever `forward` stores, such as timm's attention bias caches.
    snapshot = StateSnapshot(model, includes_tensors=False)
    try:
        # With another batch size, so that a graph that is limited to one fails here.
        traced = trace_for_inference(nn.Sequential(model), example[:1])
        expand_attention_layers(traced)
        simplify_graph(traced)
        values = _run_example(traced, example)
    finally:
        snapshot.restore()
    fuser = _GraphFuser(traced, dtype, len(example))
    uses_cpu_kernels = example.is_cpu and has_cpu_kernels()
    if uses_cpu_kernels:
        fuse_attention(traced, values)
    fold_linear_layers(traced, values)
    select_tokens_early(traced)
    fuse_pooled_convolutions(traced)
    for node in list(traced.graph.nodes):
        fuser.fuse_convolution(node)
    for node in list(traced.graph.nodes):
        fuser.fuse_group_norm(node)
    for node in list(traced.graph.nodes):
        fuser.replace_large_linear(node)
    if uses_cpu_kernels:
        fuse_norm_activations(traced)
        for node in list(traced.graph.nodes):
            fuser.replace_activation(node)
    for node in traced.graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"  # `view` rejects channels-last feature maps.
    traced.recompile()
    return traced


def _run_example(traced: fx.GraphModule, example: Tensor) -> dict[fx.Node, Any]:
    """Set `meta` of the graph and of each node, and return the nodes' results."""
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    detector = DiscontinuityDetector()
    with detector:
        interpreter.run(example)
    traced.meta["has_discontinuity"] = detector.has_discontinuity
    for node, value in interpreter.env.items():
        node.meta["shape"] = getattr(value, "shape", ())
    return interpreter.env


class _GraphFuser:
    """Replaces chains of nodes, each of which feeds only the next, by single layers."""

    def __init__(self, traced: fx.GraphModule, dtype: torch.dtype, example_size: int) -> None:
        self._traced, self._dtype, self._batch_shape = traced, dtype, (example_size,)

    def fuse_convolution(self, start: fx.Node) -> None:
        conv = find_module(self._traced, start, nn.Conv2d)
        if conv is None or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return
        chain, inputs = [start], start.all_input_nodes
        norm = find_module(self._traced, get_only_user(start), nn.BatchNorm2d, JSBatchNorm2d)
        if norm is None or norm.running_mean is None or norm.training:
            norm = None
        else:
            chain += start.users
        if total := find_following_sum(chain[-1]):
            chain, inputs = [*chain, total.node], [*inputs, total.residual]
        relu = find_following_relu(self._traced, chain[-1])
        replace_chain(
            self._traced, chain + relu, inputs, FusedConv(conv, norm, bool(relu), self._dtype)
        )

    def replace_activation(self, node: fx.Node) -> None:
        module = find_module(self._traced, node, *ACTIVATION_FUNCTIONS)
        function: Any = ACTIVATION_FUNCTIONS[type(module)] if module else node.target
        if function not in ACTIVATION_FUNCTIONS.values() or len(node.args) != 1:
            return
        options = vars(module) if module else node.kwargs
        if options.get("approximate", "none") == "none":
            layer = FastActivation(function, bool(options.get("inplace")))
            replace_chain(self._traced, [node], node.all_input_nodes, layer)

    def replace_large_linear(self, node: fx.Node) -> None:
        layer = find_module(self._traced, node, nn.Linear)
        has_one_row_per_sample = node.meta["shape"][:-1] == self._batch_shape
        if layer and has_one_row_per_sample and LargeLinear.supports_layer(layer):
            replace_chain(self._traced, [node], node.all_input_nodes, LargeLinear(layer))

    def fuse_group_norm(self, node: fx.Node) -> None:
        norm = find_module(self._traced, node, nn.GroupNorm, nn.InstanceNorm2d)
        if (
            norm is not None
            and len(node.meta["shape"]) == 4
            and FusedGroupNorm.supports_layer(norm)
        ):
            relu = find_following_relu(self._traced, node)
            fused = FusedGroupNorm(norm, bool(relu), self._dtype)
            replace_chain(self._traced, [node, *relu], node.all_input_nodes, fused)

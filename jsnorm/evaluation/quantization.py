"""Rewrite a model so that its linear layers and 1x1 convolutions use 16-bit integers."""

from collections import Counter
from copy import deepcopy
from math import prod
from typing import Any

import torch
from torch import Tensor, fx, nn

from jsnorm.evaluation.discontinuities import DiscontinuityDetector
from jsnorm.evaluation.fusion import FastActivation, FusedConv
from jsnorm.evaluation.interception import CostCounter, InterceptedModel
from jsnorm.evaluation.lazy_graph import LazyGraphModule
from jsnorm.kernels._compat import has_cpu_kernels
from jsnorm.training.graph_chains import (
    find_following_sum,
    find_module,
    get_only_user,
    replace_chain,
)
lazy from jsnorm.kernels.cpu import activations, int16_linear

MIN_ROWS_PER_SAMPLE = 16
"""A layer with fewer rows, such as a classifier's head, is limited by memory and stays float32."""
MIN_CHANNELS = 64
"""A narrower convolution is limited by memory too."""
MIN_MULTIPLICATIONS_PER_SAMPLE = 50_000_000
MIN_COST_RATIO = 2
"""Of 16-bit multiplications to the others. Below it, recomputing near ties costs the gain."""


class Int16Linear(nn.Module):
    """Computes one or two layers of one type, each with the activation before it, if any."""

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        self._is_convolution = isinstance(layers[-1], FusedConv)
        self._weights = [
            int16_linear.QuantizedWeight(
                layer.weight.flatten(1),
                layer.bias,
                previous.kind if isinstance(previous, FastActivation) else activations.IDENTITY,
                self._is_convolution and layer.relu,
            )
            for previous, layer in zip((None, *layers), layers, strict=False)
            if not isinstance(layer, FastActivation)
        ]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not self._is_convolution:
            return int16_linear.forward(x, self._weights, residual)
        residual = None if residual is None else residual.movedim(1, -1)
        return int16_linear.forward(x.movedim(1, -1), self._weights, residual).movedim(-1, 1)


def quantize_model(model: nn.Module, example: Tensor) -> nn.Module | None:
    """Return a 16-bit version of a float32 model on the CPU, or None unless it is clearly faster.

    `model` is a result of `fold_model` for `example`, or a model that cannot be traced.
    """
    if not (has_cpu_kernels() and int16_linear.is_faster_than_float32()):
        return None
    costs, graph_weights, detector = Counter[bool](), set[Tensor](), DiscontinuityDetector()
    if isinstance(model, fx.GraphModule):
        if model.meta["has_discontinuity"]:
            return None
        for node in model.graph.nodes:
            if layer := find_module(model, node, nn.Linear, FusedConv):
                cost = prod(node.meta["shape"]) * layer.weight[0].numel()
                costs[_is_supported(model, node, len(example))] += cost
                graph_weights.add(layer.weight)
    counter = CostCounter(MIN_ROWS_PER_SAMPLE * len(example), graph_weights)
    if _may_have_untraced_layers(model):
        with detector, counter:
            model(example)
    for parameters, cost in counter.costs.items():
        costs[parameters is not None] += cost
    min_cost = max(MIN_COST_RATIO * costs[False], MIN_MULTIPLICATIONS_PER_SAMPLE * len(example))
    if costs[True] <= min_cost or detector.has_discontinuity:
        return None
    if isinstance(model, fx.GraphModule):
        model = _quantize_graph(model, len(example))
    untraced_layers = [parameters for parameters in counter.costs if parameters]
    return InterceptedModel(model, untraced_layers) if untraced_layers else model


def _may_have_untraced_layers(model: nn.Module) -> bool:
    if not isinstance(model, fx.GraphModule):
        return True
    layers = (model.get_submodule(node.target) for node in model.graph.find_nodes(op="call_module"))
    return any(
        isinstance(part, nn.MultiheadAttention) for layer in layers for part in layer.modules()
    ) or any(len(node.meta["shape"]) == 2 for node in model.graph.find_nodes(op="get_attr"))


def _quantize_graph(folded: fx.GraphModule, example_size: int) -> fx.GraphModule:
    quantized, replaced = LazyGraphModule(folded, deepcopy(folded.graph)), set[fx.Node]()
    for node in list(quantized.graph.nodes):
        if node not in replaced and (chain := _find_chain(quantized, node, example_size)):
            replaced.update(chain)
            layers = [quantized.get_submodule(str(link.target)) for link in chain]
            inputs: list[Any] = [node.all_input_nodes[0], *chain[-1].args[1:]]
            if isinstance(layers[-1], nn.Linear) and (total := find_following_sum(chain[-1])):
                chain, inputs = [*chain, total.node], [*inputs, total.residual]
            replace_chain(quantized, chain, inputs, Int16Linear(*layers))
    quantized.recompile()
    return quantized


def _find_chain(folded: fx.GraphModule, start: fx.Node, example_size: int) -> list[fx.Node]:
    first = _find_stage(folded, start, example_size)
    user = get_only_user(first[-1]) if first and len(first[-1].args) == 1 else None
    second = _find_stage(folded, user, example_size) if user else []
    if second and first[-1] not in second[-1].args[1:]:
        types = {type(folded.get_submodule(str(stage[-1].target))) for stage in (first, second)}
        return first + second if len(types) == 1 else first
    return first


def _find_stage(folded: fx.GraphModule, start: fx.Node, example_size: int) -> list[fx.Node]:
    """Return the nodes of a layer, or of an activation and a layer, at `start`."""
    chain, activation = [start], find_module(folded, start, FastActivation)
    has_side_effect = (
        activation and activation.inplace and not get_only_user(start.all_input_nodes[0])
    )
    user = get_only_user(start)
    if activation and not has_side_effect and user and start not in user.args[1:]:
        chain.append(user)
    return chain if _is_supported(folded, chain[-1], example_size) else []


def _is_supported(folded: fx.GraphModule, node: fx.Node, example_size: int) -> bool:
    layer = find_module(folded, node, nn.Linear, FusedConv)
    return (
        layer is not None
        and (
            isinstance(layer, nn.Linear)
            or (layer.is_pointwise and min(layer.weight.shape[:2]) >= MIN_CHANNELS)
        )
        and layer.weight.dtype is torch.float32
        and prod(node.meta["shape"]) >= len(layer.weight) * MIN_ROWS_PER_SAMPLE * example_size
    )

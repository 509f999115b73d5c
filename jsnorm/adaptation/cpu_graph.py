"""Rewrite an adapter's working copy for a CPU, given that its convolutions never change."""

from collections.abc import Collection

import torch
from torch import Tensor, fx, nn

from jsnorm.adaptation.cpu_segments import fuse_segments
from jsnorm.kernels._compat import has_cpu_kernels
from jsnorm.layers.state import StateSnapshot
from jsnorm.tasks.base import Task
from jsnorm.training.cpu_fusion import fuse_norm_activations
from jsnorm.training.cpu_layers import supports_winograd

TOLERANCES = {"logits": 1e-4, "gradients": 1e-2}
"""Rounding can switch a ReLU, which changes a gradient far more than a logit."""


def has_winograd_layers(model: nn.Module) -> bool:
    return any(
        type(module) is nn.Conv2d and supports_winograd(module) for module in model.modules()
    )


def build_cpu_graph(model: nn.Module, norms: Collection[nn.Module]) -> fx.GraphModule:
    """The result shares the layers of `model`. Tracing can miss behavior: verify the result."""
    root, snapshot = nn.Sequential(model), StateSnapshot(model, includes_tensors=False)
    try:
        traced = fx.GraphModule(root, _NormTracer(norms).trace(root))
    finally:
        snapshot.restore()
    # A fused norm differentiates all its parameters, or must run without gradients.
    gradient_flags = {parameter.requires_grad for norm in norms for parameter in norm.parameters()}
    if len(gradient_flags) == 1 and has_cpu_kernels():
        fuse_norm_activations(traced)
    fuse_segments(traced)
    for node in traced.graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"  # `view` rejects channels-last feature maps.
    traced.recompile()
    return traced


def verify_cpu_graph(graph: nn.Module, model: nn.Module, inputs: Tensor, task: Task) -> None:
    """Raise `ArithmeticError` unless the logits and the gradients are those of `model`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def compute_outputs(forward: nn.Module) -> list[Tensor]:
        with torch.set_grad_enabled(bool(parameters)):
            logits = task.extract_logits(forward(inputs), len(inputs))
            if not parameters:
                return [logits]
            loss = logits.square().sum()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return [logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    outputs = zip(compute_outputs(graph), compute_outputs(model), TOLERANCES.items(), strict=False)
    for actual, expected, (name, tolerance) in outputs:
        if not (error := torch.dist(actual, expected) / expected.norm()) <= tolerance:
            raise ArithmeticError(f"the {name} have relative error {error:.2g}, above {tolerance}")


class _NormTracer(fx.Tracer):
    def __init__(self, norms: Collection[nn.Module]) -> None:
        super().__init__()
        self._norms = norms

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m in self._norms or super().is_leaf_module(m, module_qualified_name)
